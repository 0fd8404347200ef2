"""How float32 products are rounded. A card may take TF32's ten bits, and a CPU bfloat16's seven.

torch's older getters raise once its newer setters have been used, as the Trainer's `tf32` and `torch_compile` do.
These answer after either.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_EXACT = ("ieee", "none")


def float32_precisions() -> list[str]:
    return [setting.fp32_precision for setting in _settings()]


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    rounded = [(setting, setting.fp32_precision) for setting in _settings() if setting.fp32_precision not in _EXACT]
    for setting, _ in rounded:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in rounded:
            setting.fp32_precision = "none"  # if it only followed the global setting, it should go on doing so
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision


def _settings() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
