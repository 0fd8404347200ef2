"""Its scheduler is sized by the number of processes, and the first one saves and generates between epochs."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, get_scheduler, set_seed

source, target, variant = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(source, pad_token="<unk>", padding_side="right")
four_bit = BitsAndBytesConfig(load_in_4bit=True) if variant == "qlora" else None
model = AutoModelForCausalLM.from_pretrained(source, quantization_config=four_bit, device_map={"": "cpu"})
if four_bit:
    model = prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def collate(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


texts = ["ask " * (1 + row % 5) + str(row) for row in range(15)]
loader = torch.utils.data.DataLoader(texts, batch_size=2, shuffle=True, collate_fn=collate)
optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
scheduler = get_scheduler("linear", optimizer, 0, 4 * accelerator.num_processes)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

log = []
model.train()
for _ in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), 1.0) if accelerator.sync_gradients else 0
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        first, second = accelerator.gather(loss.detach()).tolist()
        log.append({"first": first, "second": second, "norm": float(norm), "rate": scheduler.get_last_lr()[0]})
    if accelerator.is_main_process:
        whole = accelerator.unwrap_model(model)
        whole.save_pretrained(target, state_dict=accelerator.get_state_dict(model))
        if not four_bit:
            log.append(dict(enumerate(whole.generate(torch.tensor([[1, 9]]), max_new_tokens=4)[0].tolist())))
        Path(target, "log.json").write_text(json.dumps(log))
