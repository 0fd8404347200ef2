# SmolLM2-135M on GSM8K, small enough for two CPU cores. Point data.train and data.eval at your copies.
model: HuggingFaceTB/SmolLM2-135M
data:
  train: gsm8k-train.jsonl
  eval: gsm8k-test.jsonl
  prompt: question
  completion: answer
  max_length: 512
flashpipe:
  schedule: 1f1b
  partition: profile
training:
  output_dir: outputs/smollm2-135m-gsm8k
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 20
  max_steps: 20
  learning_rate: 1e-4
  optim: adamw_torch_fused
