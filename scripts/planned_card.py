"""Writes the model card of a Llama-3 recipe that has not been run, with the planner's figures.

python scripts/planned_card.py configs/llama-3-8b-lora-2x24gb.yaml model_cards/llama-3-8b-lora --device rtx-4090
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hf_flashpipe.commands.launch import default_processes
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.recipes.cards import publishable, quantization_fields, trained_weights
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.model_card import Run, write_model_card

_CONFIGS = Path(__file__).parents[1] / "configs"  # the hub's are gated


def plan_recipe(recipe: Recipe, hardware: Sequence[str]) -> Plan:
    """For the worst case, in which every row is full and every token is labelled. Raises if it doesn't fit."""
    flags = {
        "workers": default_processes(recipe.flashpipe),
        "num_stages": recipe.flashpipe.num_stages,
        "schedule": recipe.flashpipe.schedule,
        "recompute": recipe.flashpipe.recompute,
        "max_length": recipe.data.max_length,
        "batch_size": recipe.training["per_device_train_batch_size"],
        "lora": recipe.lora.config().r if recipe.lora else None,
        "quantization": quantization_fields(recipe, bf16=True).get("bnb_4bit_quant_type"),
        "dtype": recipe.flashpipe.dtype,
        "optim": recipe.training["optim"],
        "precision": "bf16" if recipe.training["bf16"] else "float32",
    }
    config = _CONFIGS / f"{Path(recipe.model).name.lower().removeprefix('meta-')}.json"
    with contextlib.redirect_stdout(io.StringIO()) as printed, tempfile.TemporaryDirectory() as folder:
        run_plan([str(config), "--json", *hardware, *(f"--{flag}={value}" for flag, value in flags.items() if value)])
        Path(folder, "plan.json").write_text(printed.getvalue(), "utf-8")
        return Plan.load(Path(folder, "plan.json"))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to flashpipe plan.")
    parser.add_argument("recipe")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", required=True)
    arguments, hardware = parser.parse_known_args(argv)

    recipe = Recipe.from_file(arguments.recipe)
    plan, processes = (
        plan_recipe(recipe, ["--device", arguments.device, *hardware]),
        default_processes(recipe.flashpipe),
    )
    rows, length = recipe.training["per_device_train_batch_size"], recipe.data.max_length
    assert length is not None, "the plan is for full rows"
    run = Run(
        base_model=recipe.model,
        is_on_hub=True,
        kind=recipe.kind,
        data=[f"To be trained on `{recipe.data.train}`, in rows of up to {length:,} tokens."],
        settings={
            "trained weights": trained_weights(recipe),
            "rows per step": rows,
            "learning rate": f"{recipe.training['learning_rate']:g}",
            "schedule": plan.schedule,
            "devices": f"{processes} x {arguments.device}",
            "planned time per step": f"{plan.step_seconds:.1f} s for {rows * length:,} tokens",
        },
        plan=plan,
        recipe=publishable(recipe.content),
        command=f"flashpipe train recipe.yaml --num_processes {processes}",
        hub_datasets=[source.path for source in recipe.data.sources["train"]],
        quantization=quantization_fields(recipe, bf16=True),
        notice="**This run has not taken place, so there are no weights and no loss.** All figures are planned: "
        "`flashpipe plan` estimated them from the model's dimensions and the device's peak rates, for full rows.",
    )
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_model_card(arguments.folder, run)


if __name__ == "__main__":
    main()
