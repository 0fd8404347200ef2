# Llama-3-8B with LoRA on 4-bit weights, on two 12 GB cards, such as the RTX 3060.
# flashpipe train configs/llama-3-8b-qlora-2x12gb.yaml
model: meta-llama/Meta-Llama-3-8B  # gated: accept its licence on the hub, then run `hf auth login`
quantization: nf4  # pip install 'hf_flashpipe[quantization]'
data:
  train: HuggingFaceH4/ultrachat_200k
  train_split: train_sft
  eval: HuggingFaceH4/ultrachat_200k
  eval_split: test_sft[:512]
  max_length: 4096
lora:
  r: 16
  lora_alpha: 32
  target_modules: all-linear
flashpipe:
  num_stages: 2
training:
  output_dir: outputs/llama-3-8b-qlora-2x12gb
  bf16: true
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 32
  num_train_epochs: 1
  learning_rate: 2e-4
  optim: adamw_torch_fused
  lr_scheduler_type: cosine
  warmup_steps: 100
  logging_steps: 10
  eval_steps: 500
  save_steps: 500
  save_total_limit: 2
