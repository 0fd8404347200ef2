"""The shipped LoRA recipe on two ranks that share a card, each held to what a 24 GB card has: plan beside measurement.

Every row is full and every token labelled. The ranks take turns on the card, so its speed says nothing.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import peak_bytes, print_row
from benchmarks.processes import run_on_processes
from benchmarks.random_llama import LORA_RECIPE, random_rows
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.integrations.setup import load_stage, prepare_launch, step_workload, trainer_cutter
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.kernels.tuning.timing import DEVICE
from hf_flashpipe.planner.hardware import DEVICES, GIB
from hf_flashpipe.recipes.recipe import Recipe

_STEPS = 2  # the first makes the optimizer's state
_CARD_BYTES = DEVICES["rtx-4090"].memory_bytes - GIB  # less what the CUDA context and NCCL take
_LARGEST_ERROR = 0.1


def _train(model: Path, folder: str, overrides: Sequence[str]) -> list[dict[str, Any]]:
    fixed = [f"training.output_dir={folder}", f"training.max_steps={_STEPS}", f"flashpipe.device_memory={_CARD_BYTES}"]
    quiet = ["training.eval_on_start=false", "training.eval_strategy=no", "training.disable_tqdm=true"]
    recipe = Recipe.from_file(str(LORA_RECIPE), [*fixed, *quiet, *overrides])
    args, on_gpu = recipe.training_arguments(), DEVICE.type == "cuda"
    cutter = trainer_cutter(prepare_launch(recipe.flashpipe, use_cpu=args.use_cpu), args)
    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(_CARD_BYTES / torch.cuda.mem_get_info()[1])

    assert recipe.lora is not None and recipe.data.max_length is not None
    workload = cutter.workload = step_workload(args, recipe.data.max_length)
    stage = load_stage(cutter, str(model), recipe.lora.config(), args.seed, dtype=torch.bfloat16)
    rows = random_rows(model, _STEPS * workload.documents, workload.document_length)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = FlashPipeTrainer(stage, args, train_dataset=data, flashpipe=cutter)
    held = torch.cuda.memory_allocated() if on_gpu else sum(parameter.nbytes for parameter in stage.parameters())
    measured, pipeline = held + peak_bytes(trainer.train), trainer.pipeline
    assert pipeline.expectation.peak_bytes
    planned = pipeline.expectation.peak_bytes
    row = {
        "rank": own_rank(),
        "loss": round(trainer.state.log_history[-1]["train_loss"], 4),
        "slice_tokens": pipeline.plan.slice_tokens,
        "planned_gib": round(planned / GIB, 4),
        "measured_gib": round(measured / GIB, 4),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 4) if on_gpu else None,
        "error": round(planned / measured - 1, 3),
        "meets_target": abs(planned / measured - 1) <= _LARGEST_ERROR,
    }
    return gather_objects(row)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from benchmarks.random_llama")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="of the recipe")
    parser.add_argument("--backend", choices=("nccl", "gloo"), default="nccl" if DEVICE.type == "cuda" else "gloo")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    arguments = parser.parse_intermixed_args(argv)
    if DEVICE.type == "cuda" and torch.cuda.get_device_properties(0).total_memory < 2 * (_CARD_BYTES + GIB):
        parser.error("the card must hold what two of 24 GB would")

    with tempfile.TemporaryDirectory() as folder:
        rows = run_on_processes(2, _train, arguments.model, folder, arguments.overrides, shared_card=arguments.backend)
    for cells in (rows[0], *(row.values() for row in rows)):
        print_row(list(cells), list(map(len, rows[0])))
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1), "utf-8")
    if not all(math.isfinite(row["loss"]) and row["loss"] > 0 for row in rows):
        raise SystemExit("The loss is not a positive number.")


if __name__ == "__main__":
    main()
