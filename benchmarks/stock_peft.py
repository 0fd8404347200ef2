"""Runs a LoRA recipe in a pipeline, then with the stock Trainer and PEFT in one process, and compares their logs.

Both get the same rows, the same base weights, quantized if the recipe says so, and the same initial adapters. Stock
transformers can't quantize fused experts, so there they are rounded to 4 bits and back.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import Trainer, set_seed

from hf_flashpipe.models.experts.four_bits import round_experts
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.recipes.padding import WithPictures, pad_rows
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.tables import format_table
from hf_flashpipe.runtime.layers.quantized import is_4bit_linear, keep_trainable

Log = list[dict[str, Any]]


def train_in_stages(path: str, overrides: Sequence[str]) -> Path:
    subprocess.run([Path(sys.executable).with_name("flashpipe"), "train", path, *overrides], check=True)
    return Path(Recipe.from_file(path, overrides).training["output_dir"])


def read_log(folder: Path) -> Log:
    files = (folder / "metrics.jsonl", folder / "eval_metrics.jsonl")
    return [json.loads(line) for file in files if file.exists() for line in file.read_text("utf-8").splitlines()]


def train_stock(recipe: Recipe, ours: Path) -> Log:
    """It trains the rows of the same tokens as the result in `ours`, which found them untrained."""
    assert recipe.lora is not None
    args = recipe.training_arguments()
    pretrained = Pretrained(recipe.model, **(options := recipe.loading_options(args.bf16)))
    corpus, lora = recipe.load_data(pretrained)[0], recipe.lora
    base, parts = pretrained.kind.from_pretrained(recipe.model, **options), corpus.parts
    if options["quantization_config"]:
        round_experts(base, options["quantization_config"].to_dict())
        for linear in filter(is_4bit_linear, base.modules()):
            keep_trainable(linear)
    collate: Any = pad_rows
    if corpus.has_pictures and corpus.encoder.processor:
        collate, args.remove_unused_columns = WithPictures(pad_rows, corpus.encoder.processor), False
        lora = lora if recipe.train_tower else lora.beside(pretrained.family.picture_modules)
    config = lora.config()
    config.trainable_token_indices = LoraConfig.from_pretrained(str(ours)).trainable_token_indices
    set_seed(args.seed)
    trainer = Trainer(
        get_peft_model(base, config),
        args,
        data_collator=collate,
        train_dataset=parts["train"].tokens,
        eval_dataset=parts["eval"].tokens if "eval" in parts else None,
    )
    trainer.train()
    if "eval" in parts:
        trainer.evaluate()
    return trainer.state.log_history


def compare(ours: Log, stock: Log) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for key in ("loss", "eval_loss"):
        values, expected = ({line["step"]: line[key] for line in log if key in line} for log in (ours, stock))
        rows += [
            (key, step, f"{values[step]:.4f}", f"{loss:.4f}", f"{values[step] / loss - 1:+.2%}")
            for step, loss in expected.items()
        ]
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe.from_file(arguments.recipe, [*arguments.overrides, f"training.output_dir={folder}"])
        if recipe.lora is None:
            parser.error("the recipe needs a lora section")
        start = time.perf_counter()
        ours, middle = train_in_stages(arguments.recipe, arguments.overrides), time.perf_counter()
        stock, end = train_stock(recipe, ours), time.perf_counter()
    print(format_table(("", "step", "pipeline", "stock", "difference"), compare(read_log(ours), stock)))
    print(f"From start to end, the pipeline took {middle - start:.0f} s and the stock Trainer {end - middle:.0f} s.")
    ours_gb, stock_gb = (
        resource.getrusage(who).ru_maxrss / 1e6 for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)
    )
    print(f"The pipeline's largest process held {ours_gb:.1f} GB of host memory at most, the stock one {stock_gb:.1f}.")


if __name__ == "__main__":
    main()
