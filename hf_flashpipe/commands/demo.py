"""The built-in demo: teach a small real model a made-up task, and show it before and after."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_flashpipe.commands.launch import default_processes, launch
from hf_flashpipe.commands.shipping_orders import shipping_orders
from hf_flashpipe.models.attention import NAME
from hf_flashpipe.recipes.output_folder import refuse_to_overwrite
from hf_flashpipe.recipes.recipe import Recipe, apply_overrides

_FOLDER = Path("outputs/demo")
_TRAIN_ROWS, _EVAL_ROWS, _SHOWN_ROWS = 480, 32, 2


def run_demo(overrides: list[str], processes: int | None) -> int:
    folder = Path(Recipe.from_mapping(apply_overrides(_recipe(_FOLDER), overrides)).training["output_dir"])
    content = apply_overrides(_recipe(folder), overrides)  # again, so that the data moves with an overridden folder
    recipe = Recipe.from_mapping(content)

    refuse_to_overwrite(folder, recipe)  # before the data is written beside that result
    orders = shipping_orders(_TRAIN_ROWS + _EVAL_ROWS)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", orders[:_TRAIN_ROWS]), ("eval", orders[_TRAIN_ROWS:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(content, sort_keys=False), "utf-8")
    print(f"Teaching {recipe.model} to turn requests into warehouse lines, with {folder / 'recipe.yaml'}", flush=True)
    if status := launch(folder / "recipe.yaml", [], processes or default_processes(recipe.flashpipe)):
        return status

    shown = orders[-_SHOWN_ROWS:]
    prompts = [row["prompt"] for row in shown]
    before, after = (_answer(name, prompts, recipe.data.separator) for name in (recipe.model, str(folder)))
    for row, old, new in zip(shown, before, after, strict=True):
        print(f"\nPrompt:   {row['prompt']}\nBefore:   {old!r}\nAfter:    {new!r}\nExpected: {row['completion']!r}")
    return 0


def _recipe(folder: Path) -> dict[str, Any]:
    return {
        "model": "HuggingFaceTB/SmolLM2-135M",
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "eval.jsonl")},
        "overwrite": folder == _FOLDER,  # the demo's own folder, so that it can be run again
        "training": {
            "output_dir": str(folder),
            "per_device_train_batch_size": 16,
            "per_device_eval_batch_size": _EVAL_ROWS,
            "max_steps": 24,
            "learning_rate": 2e-4,
            "logging_steps": 4,
        },
    }


def _answer(name: str, prompts: list[str], separator: str) -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=NAME)
    model.to(device)
    answers = []
    for ids in tokenizer([prompt + separator for prompt in prompts])["input_ids"]:
        prompt = torch.tensor([ids], device=device)
        generated = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=20,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        answers.append(str(tokenizer.decode(generated[0, len(ids) :], skip_special_tokens=True)))
    return answers
