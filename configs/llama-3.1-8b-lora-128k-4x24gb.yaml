# Llama-3.1-8B with LoRA on rows of 131,072 tokens, on four 24 GB cards such as the RTX 4090.
# flashpipe train configs/llama-3.1-8b-lora-128k-4x24gb.yaml data.train=books/
model: meta-llama/Llama-3.1-8B  # gated: accept its licence on the hub, then run `hf auth login`
data:
  train: books/  # your own: a folder with a text file for each document. A longer one goes on in the next row
  row_per_line: false
  max_length: 131072
lora:
  r: 16
  lora_alpha: 32
  target_modules: all-linear
flashpipe:
  num_stages: 4
training:
  output_dir: outputs/llama-3.1-8b-lora-128k-4x24gb
  bf16: true
  per_device_train_batch_size: 4
  num_train_epochs: 1
  learning_rate: 1e-4
  optim: adamw_torch_fused
  lr_scheduler_type: cosine
  warmup_steps: 10
  logging_steps: 1
  save_steps: 10
  save_total_limit: 2
