"""An ordinary LoRA script, which `true_size --script` launches unchanged."""

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("model", device_map="auto")
model.resize_token_embeddings(model.config.vocab_size + 8)
adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
rows = Dataset.from_json("rows.jsonl").map(lambda row: {"labels": row["input_ids"]})
args = TrainingArguments("out", per_device_train_batch_size=1, max_steps=2, save_strategy="no", bf16=True, use_cpu=True)
trainer = Trainer(adapted, args, train_dataset=rows)
trainer.train()
trainer.save_model()
