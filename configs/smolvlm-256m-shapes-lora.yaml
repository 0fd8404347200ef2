# SmolVLM-256M-Instruct with LoRA, on pictures of shapes. First draw them: python -m benchmarks.shape_pictures shapes
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: shapes/train.jsonl
  eval: shapes/test.jsonl
  image_options:
    do_image_splitting: false  # one tile of 64 tokens, in place of 17
lora:
  r: 16
  lora_alpha: 32
  target_modules: all-linear
flashpipe:
  num_stages: 2
prompts:
  - {text: "What is at the top left?", images: [shapes/test-0.png]}
  - {text: "What is at the bottom right?", images: [shapes/test-1.png]}
max_new_tokens: 16
training:
  output_dir: outputs/smolvlm-256m-shapes-lora
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 20
  max_steps: 30
  learning_rate: 1e-3
  optim: adamw_torch_fused
