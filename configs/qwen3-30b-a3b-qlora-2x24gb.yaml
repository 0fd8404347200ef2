# Qwen3-30B-A3B with LoRA on 4-bit weights, its experts included, on two 24 GB cards, such as the RTX 4090.
# flashpipe train configs/qwen3-30b-a3b-qlora-2x24gb.yaml
model: Qwen/Qwen3-30B-A3B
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
  target_modules: [q_proj, k_proj, v_proj, o_proj]
  target_parameters: [experts.gate_up_proj, experts.down_proj]
flashpipe:
  num_stages: 2
training:
  output_dir: outputs/qwen3-30b-a3b-qlora-2x24gb
  bf16: true
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 16
  num_train_epochs: 1
  learning_rate: 1e-4
  optim: adamw_torch_fused
  lr_scheduler_type: cosine
  warmup_steps: 100
  logging_steps: 10
  eval_steps: 500
  save_steps: 500
  save_total_limit: 2
