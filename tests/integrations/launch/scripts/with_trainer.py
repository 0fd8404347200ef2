"""Each process splits the data in its own way, a subclass computes the loss, and the first process alone saves."""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

source, target, variant = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(source, pad_token="<unk>")
model = AutoModelForCausalLM.from_pretrained(source, use_cache=False)
if variant == "resized":
    tokenizer.add_tokens(["ask", "<a>", "<b>"])
    size = model.get_input_embeddings().weight.shape[0]
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    table = model.get_output_embeddings().weight.data  # which is tied to the embedding
    table[size:] = table[: len(table) - size]

ids = tokenizer(["ask " * (1 + row % 5) + str(row) for row in range(27)])["input_ids"]
# As without a seed, but the same in both runs.
rows = Dataset.from_dict({"input_ids": ids, "labels": ids}).train_test_split(7, seed=int(os.environ["RANK"]))


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss / 2, outputs) if return_outputs else outputs.loss / 2


def accuracy(prediction):
    labels = prediction.label_ids[:, 1:]
    return {"accuracy": (prediction.predictions[:, :-1] == labels)[labels != -100].mean()}


args = TrainingArguments(
    target,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    optim="sgd",
    learning_rate=0.1,
    warmup_steps=2,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="no",
    use_cpu=True,
    label_smoothing_factor=0.1 * (variant == "resized"),
)
trainer = (OwnLoss if variant == "subclass" else Trainer)(
    model,
    args,
    DataCollatorForSeq2Seq(tokenizer),
    rows["train"],
    rows["test"],
    compute_metrics=accuracy,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
)
trainer.train()
if trainer.is_world_process_zero():
    trainer.save_model()
    Path(target, "log.json").write_text(json.dumps(trainer.state.log_history))
torch.distributed.barrier()
