"""Trains two short LoRA steps of a Llama-3-8B of random weights on two CPU processes, and checks their peak memory.

It needs Linux, 23 GB of memory, or 12 GB in 4 bits, and 16 GB in the scratch folder, which is emptied afterwards.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks.measure import print_row
from benchmarks.random_llama import CONFIGS, LLAMA_3_8B, LORA_RECIPE, write_checkpoint
from hf_flashpipe.models.weights.quantization import bitsandbytes_config, bytes_per_weight
from hf_flashpipe.planner.plan import Plan

_ROOT = Path(__file__).parents[1]
_QLORA_RECIPE = CONFIGS / "llama-3-8b-qlora-2x12gb.yaml"
_SCRIPT = Path(__file__).with_name("plain_script.py")
_ALLOWANCE = 2.5e9  # bytes per rank, beyond its own weights
_STEPS, _ROWS, _TOKENS = 2, 2, 8
_COLUMNS = ("rank", "weights GB", "peak GB", "beyond the weights GB", "within 2.5 GB")


def train(folder: Path, recipe: Path | None, vocabulary: int) -> dict[int, int]:
    """Run the recipe, or else the script, and return each rank's peak resident memory, mapped files included."""
    rows = np.random.default_rng(0).integers(vocabulary, size=(_STEPS * _ROWS, _TOKENS)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
    launcher = ["-m", "accelerate.commands.launch", "--config_file", _ROOT / "configs/accelerate.yaml"]
    launcher += ["--num_processes", "2", "--main_process_port", "0"]
    training = f"output_dir: out, use_cpu: true, max_steps: {_STEPS}, per_device_train_batch_size: {_ROWS}"
    overrides = ["model=model", "data={train: rows.jsonl}", f"training={{{training}}}"]
    program = [_ROOT / "scripts/finetune.py", recipe, *overrides] if recipe else ["-m", "hf_flashpipe.run", _SCRIPT]
    command: list[Any] = [sys.executable, *launcher, *program]

    peaks: dict[int, int] = {}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_DATASETS_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, cwd=folder, env=environment) as launch:
        while launch.poll() is None:
            for child in psutil.Process(launch.pid).children():
                with contextlib.suppress(psutil.Error, OSError, KeyError):  # it has just ended, or is no rank
                    # The kernel keeps this peak, so none is missed between two looks.
                    if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{child.pid}/status").read_text()):
                        peaks[int(child.environ()["RANK"])] = int(peak[1]) * 1024
            time.sleep(0.05)
    if launch.returncode:
        raise SystemExit(f"Training failed with status {launch.returncode}.")
    return peaks


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default=LLAMA_3_8B, help="the model's config.json, or its folder")
    parser.add_argument("--scratch", help="where to write the checkpoint; by default the system's temporary folder")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--script", action="store_true", help="launch an unchanged script in place of the recipe")
    kind.add_argument("--quantized", action="store_true", help="run the recipe with 4-bit weights")
    arguments = parser.parse_args(argv)

    config = AutoConfig.from_pretrained(arguments.config)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        folder = Path(name).resolve()
        (folder / "model").mkdir()
        sizes = write_checkpoint(config, folder / "model")
        print(f"Wrote {sum(sizes.values()) // 2:,} random parameters.", flush=True)
        recipe = None if arguments.script else _QLORA_RECIPE if arguments.quantized else LORA_RECIPE
        peaks = train(folder, recipe, config.vocab_size)
        plan, adapter = Plan.load(folder / "out/plan.json"), load_file(folder / "out/adapter_model.safetensors")

    # lora_B starts at zero.
    trained = {name.split(".")[4] for name, tensor in adapter.items() if "lora_B" in name and tensor.any()}
    print(f"The adapter holds trained weights for {len(trained)} of {config.num_hidden_layers} layers.")
    if arguments.quantized:  # the embedding and the head stay in bf16
        share = (bytes_per_weight(bitsandbytes_config("nf4", torch.bfloat16).to_dict()) or 0) / torch.bfloat16.itemsize
        sizes |= {module: round(size * share) for module, size in sizes.items() if ".layers." in module}
    weights = [sum(sizes[module] for module in stage.modules) for stage in plan.stages]
    fits = [peaks[rank] <= own + _ALLOWANCE for rank, own in enumerate(weights)]
    widths = list(map(len, _COLUMNS))
    print_row(_COLUMNS, widths)
    for rank, own in enumerate(weights):
        gigabytes = (f"{size / 1e9:.2f}" for size in (own, peaks[rank], peaks[rank] - own))
        print_row((rank, *gigabytes, "yes" if fits[rank] else "NO"), widths)
    return 0 if all(fits) and len(trained) == config.num_hidden_layers else 1


if __name__ == "__main__":
    sys.exit(main())
