# SmolLM2-360M-Instruct with LoRA on 4-bit weights, on GSM8K. Point data.train and data.eval at your copies.
model: HuggingFaceTB/SmolLM2-360M-Instruct
quantization: nf4
data:
  train: gsm8k-train.jsonl
  eval: gsm8k-test.jsonl
  prompt: question
  completion: answer
  max_length: 512
lora:
  r: 16
  lora_alpha: 32
  target_modules: all-linear
flashpipe:
  num_stages: 2
training:
  output_dir: outputs/smollm2-360m-gsm8k-qlora
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 20
  max_steps: 20
  learning_rate: 5e-4
  optim: adamw_torch_fused
