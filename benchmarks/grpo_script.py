"""An ordinary GRPO script, which `benchmarks.grpo` launches unchanged. The model learns to give a bare sum."""

import json
import random
import resource
import sys
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, steps, out = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
sums = [(first, second) for first in range(10) for second in range(10)]
random.Random(0).shuffle(sums)
system = {"role": "system", "content": "Answer with a number only."}
rows = [
    {"prompt": [system, {"role": "user", "content": f"What is {first} + {second}?"}], "answer": str(first + second)}
    for first, second in sums
]


def right_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half for an answer that ends with the right number, and all for that number alone."""
    words = [completion[0]["content"].rstrip(". \n").split() for completion in completions]
    return [(own[-1:] == [right]) / 2 + (own == [right]) / 2 for own, right in zip(words, answer, strict=True)]


on_gpus = torch.cuda.is_available()
args = GRPOConfig(
    str(out),
    max_steps=steps,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=12,
    learning_rate=1e-5,
    lr_scheduler_type="constant",
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    bf16=on_gpus,
    use_cpu=not on_gpus,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = GRPOTrainer(model, right_number, args, Dataset.from_list(rows))
trainer.train()
peaks = gather_object([torch.cuda.max_memory_allocated() if on_gpus else resource.getrusage(0).ru_maxrss * 1024])
trainer.save_model()
if trainer.is_world_process_zero():
    (out / "run.json").write_text(json.dumps({"log": trainer.state.log_history[:steps], "peak_bytes": max(peaks)}))
