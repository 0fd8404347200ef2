# gpt-oss-120b with LoRA on 4-bit weights, its experts included, on four 24 GB cards, such as the RTX 4090.
# flashpipe train configs/gpt-oss-120b-qlora-4x24gb.yaml
model: openai/gpt-oss-120b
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
  num_stages: 4
training:
  output_dir: outputs/gpt-oss-120b-qlora-4x24gb
  bf16: true
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 32
  num_train_epochs: 1
  learning_rate: 1e-4
  optim: adamw_torch_fused
  lr_scheduler_type: cosine
  warmup_steps: 100
  logging_steps: 10
  eval_steps: 500
  save_steps: 500
  save_total_limit: 2
