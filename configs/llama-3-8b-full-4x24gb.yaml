# All of Llama-3-8B on four 24 GB cards, such as the RTX 4090. It needs hf_flashpipe[quantization].
# flashpipe train configs/llama-3-8b-full-4x24gb.yaml
model: meta-llama/Meta-Llama-3-8B  # gated: accept its licence on the hub, then run `hf auth login`
data:
  train: HuggingFaceH4/ultrachat_200k
  train_split: train_sft
  eval: HuggingFaceH4/ultrachat_200k
  eval_split: test_sft[:512]
  max_length: 2048
flashpipe:
  num_stages: 4
  schedule: auto
  dtype: bfloat16  # updates are rounded stochastically, so small ones are not lost
training:
  output_dir: outputs/llama-3-8b-full-4x24gb
  bf16: true
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 32
  num_train_epochs: 1
  learning_rate: 1e-5
  optim: adamw_8bit
  lr_scheduler_type: cosine
  warmup_steps: 100
  logging_steps: 10
  eval_steps: 500
  save_steps: 500
  save_total_limit: 2
