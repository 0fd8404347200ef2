"""`flashpipe doctor`: versions, the device, and the kernels checked against the reference on it."""

import platform
from importlib import metadata
from typing import Any

import torch

from hf_flashpipe.kernels.attention import flash_attention
from hf_flashpipe.kernels.backends import choose_backend
from hf_flashpipe.kernels.reference import deviations, output_and_gradients

_PACKAGES = ("hf_flashpipe", "torch", "triton", "transformers", "accelerate", "datasets")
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


def run_doctor() -> int:
    """Print the report and return the exit status."""
    for name, value in describe_environment().items():
        print(f"{name:<14}{value}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{'backend':<14}{choose_backend('auto', device, torch.bfloat16, _DIM)}")
    print("\nOutput and gradients against float64, as a share of the error allowed:")

    documents = torch.bucketize(torch.arange(_KEYS), torch.tensor([20, 150, 170]))[None] - 1
    cases: dict[str, tuple[int, dict[str, Any]]] = {
        "causal": (_KEYS, {}),
        "packed, padded": (_KEYS, {"document_ids": documents}),
        "window": (_KEYS, {"window": 100}),
        "decoding": (1, {}),
    }
    generator, failures = torch.Generator().manual_seed(0), 0
    for dtype in (torch.bfloat16, torch.float32):
        for name, (queries, options) in cases.items():
            shapes = [(1, 2, queries, _DIM), (1, 1, _KEYS, _DIM), (1, 1, _KEYS, _DIM), (1, 2, queries, _DIM)]
            inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
            results = output_and_gradients(flash_attention, inputs, causal=True, **options)
            shares = [error / allowed for _, error, allowed in deviations(results, inputs, causal=True, **options)]
            passed = all(share <= 1 for share in shares)
            failures += not passed
            print(f"  {dtype!s:<16}{name:<16}{max(shares):>5.0%}  {'ok' if passed else 'FAILED'}", flush=True)
    if failures:
        print("\nThe kernels are wrong on this setup. Set FLASHPIPE_BACKEND=torch, and report this output.")
    return 1 if failures else 0
