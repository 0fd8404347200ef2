"""`flashpipe doctor`: versions, the device, the kernels in use, and those checked against the reference on it."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from hf_flashpipe.distributed.gpus import refuse_unbuilt_gpu, refuse_unusable_gpu
from hf_flashpipe.kernels.attention import flash_attention
from hf_flashpipe.kernels.backends.choice import choose_backend
from hf_flashpipe.kernels.backends.cudnn import LENGTH_STEP
from hf_flashpipe.kernels.choices import choices_for
from hf_flashpipe.kernels.reference import deviations, output_and_gradients
from hf_flashpipe.kernels.tiles import active_table, read_table
from hf_flashpipe.models.layer_kernels.liger import liger_can_run

_PACKAGES = ("hf_flashpipe", "torch", "triton", "transformers", "accelerate", "datasets", "peft", "liger-kernel")
_KEYS, _DIM = 300, 128


def describe_environment() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {**versions, "device": ", ".join(gpus) or f"CPU ({torch.backends.cpu.get_cpu_capability()}), no GPU"}


def _describe_choices(device: torch.device) -> Iterator[tuple[str, str]]:
    from hf_flashpipe.kernels.triton.backend import describe_card, tiles_for

    choices, architecture = choices_for(device), describe_card(device).architecture
    own = read_table(Path(path)) if (path := os.environ.get("FLASHPIPE_TILES")) else {}
    for size in active_table()[architecture]:
        sources = {"from FLASHPIPE_TILES": own, "tuned": choices.tiles}
        source = next((name for name, table in sources.items() if size in table.get(architecture, {})), "built in")
        tiles = tiles_for(device, size, torch.bfloat16).by_kernel()
        yield f"tiles, {size}", f"{source}: {', '.join(f'{kernel} {tuple(tile)}' for kernel, tile in tiles.items())}"
    for launch, tile in choices.smaller.items():
        yield "smaller tile", f"{tuple(tile)}, in place of {launch}"
    for problem, names in sorted(choices.rankings.items()):
        yield "fastest first", f"{', '.join(names)}: {problem}"
    yield "tuning", f"in {choices.folder}" if choices.tiles else "none yet: run `flashpipe tune`"
    yield "Liger", "used by recipes" if liger_can_run(device) else "not used"


def run_doctor() -> int:
    """Print the report and return the exit status."""
    for name, value in describe_environment().items():
        print(f"{name:<14}{value}")
    refuse_unusable_gpu()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        refuse_unbuilt_gpu(device)
    backend = choose_backend("auto", device, torch.bfloat16, _DIM)
    print(f"{'backend':<14}{backend}")
    if backend == "triton":
        for name, value in _describe_choices(device):
            print(f"{name:<14}{value}")
    print("\nOutput and gradients against float64, as a share of the error allowed:")

    documents = torch.bucketize(torch.arange(_KEYS), torch.tensor([20, 150, 170]))[None] - 1
    cases: dict[str, tuple[int, dict[str, Any]]] = {
        "causal": (LENGTH_STEP, {}),  # which every candidate takes
        "packed, padded": (_KEYS, {"document_ids": documents}),
        "window": (_KEYS, {"window": 100}),
        "decoding": (1, {}),
    }
    generator, failures = torch.Generator().manual_seed(0), 0
    for dtype in (torch.bfloat16, torch.float32):
        for name, (queries, options) in cases.items():
            keys = _KEYS if name == "decoding" else queries
            shapes = [(1, 2, queries, _DIM), (1, 1, keys, _DIM), (1, 1, keys, _DIM), (1, 2, queries, _DIM)]
            inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
            results = output_and_gradients(flash_attention, inputs, causal=True, **options)
            shares = [error / allowed for _, error, allowed in deviations(results, inputs, causal=True, **options)]
            passed = all(share <= 1 for share in shares)
            failures += not passed
            print(f"  {dtype!s:<16}{name:<16}{max(shares):>5.0%}  {'ok' if passed else 'FAILED'}", flush=True)
    if failures:
        print("\nThe kernels are wrong on this setup. Set FLASHPIPE_BACKEND=torch, and report this output.")
    return 1 if failures else 0
