import json
import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

source, target, variant = sys.argv[1:]
answers = ("completion",) if variant == "sft" else ("chosen", "rejected")
rows = Dataset.from_list(
    [{"prompt": "ask " * (1 + n % 4)} | {key: key[: 2 + n % 5] + str(n) for key in answers} for n in range(14)]
)
args = (SFTConfig if variant == "sft" else DPOConfig)(
    target,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=3,
    optim="sgd",
    learning_rate=0.3,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    bf16=False,
    use_cpu=True,
)
trainer = (SFTTrainer if variant == "sft" else DPOTrainer)(
    source,
    args=args,
    train_dataset=rows,
    eval_dataset=rows.take(8),
    peft_config=LoraConfig(r=4, target_modules="all-linear") if variant == "sft" else None,
)
trainer.train()
trainer.save_model()
if trainer.accelerator.is_main_process:
    Path(target, "log.json").write_text(json.dumps(trainer.state.log_history))
