"""Recipes that run on the test ranks, without a launcher."""

import json

from hf_flashpipe.recipes.finetune import finetune
from hf_flashpipe.recipes.recipe import Recipe, apply_overrides
from tests.data.marked import pair, write_jsonl


def recipe_in(folder, model, *overrides):
    """Trains on eight rows of 12 tokens, and evaluates on the same."""
    data = str(write_jsonl(folder, *(pair(f"say {digit}", "good") for digit in range(8))))
    training = {"per_device_train_batch_size": 4, "max_steps": 4, "learning_rate": 0.02, "disable_tqdm": True}
    content = {
        "model": str(model),
        "data": {"train": data, "eval": data},
        "flashpipe": {"partition": "even", "num_microbatches": 2},  # no timing may change a sum's order
        "training": {"output_dir": str(folder / "out"), **training},
    }
    return Recipe.from_mapping(apply_overrides(content, overrides))


def run_on(ranks, folder, model, *overrides):
    ranks.run(finetune, recipe_in(folder, model, *overrides))
    return folder / "out"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def loaded_as_the_card_says(folder):
    code, scope = (folder / "README.md").read_text().split("```python\n")[1].split("```")[0], {}
    exec(code.replace("path/to/this/folder", str(folder)), scope)
    return scope["model"]
