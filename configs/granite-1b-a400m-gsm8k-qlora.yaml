# Granite 3.1 1B-A400M with LoRA on 4-bit weights, its experts included, on GSM8K. Point data.train and data.eval at
# your copies.
model: ibm-granite/granite-3.1-1b-a400m-instruct
quantization: nf4
data:
  train: gsm8k-train.jsonl
  eval: gsm8k-test.jsonl
  instruction: question
  output: answer
  max_length: 512
lora:
  r: 8
  lora_alpha: 16
  target_modules: [q_proj, k_proj, v_proj, o_proj]
  target_parameters: [experts.gate_up_proj, experts.down_proj]
flashpipe:
  num_stages: 2
training:
  output_dir: outputs/granite-1b-a400m-gsm8k-qlora
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 20
  max_steps: 8
  learning_rate: 5e-4
  optim: adamw_torch_fused
