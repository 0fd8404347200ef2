"""Chooses between the Triton kernels and the torch path."""

import importlib.util
import os
import warnings

import torch

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.tiles import MAX_HEAD_DIM

_NAMES = ("auto", "triton", "torch")


@torch.compiler.assume_constant_result
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, head_dim: int = 0) -> str:
    source = "backend"
    if requested == "auto":
        source, requested = "FLASHPIPE_BACKEND", os.environ.get("FLASHPIPE_BACKEND") or "auto"
    if requested not in _NAMES:
        raise FlashPipeError(f"{source} is {requested!r}. Use one of: {', '.join(_NAMES)}.")
    if requested == "torch" or (requested == "auto" and device.type != "cuda"):
        return "torch"

    obstacle = _obstacle_to_triton(device, dtype, head_dim)
    if obstacle is None:
        return "triton"
    if requested == "triton":
        raise FlashPipeError(f"{source} is 'triton', but {obstacle}. Use 'torch' instead.")
    warnings.warn(f"flashpipe is using its slower torch path, because {obstacle}.", stacklevel=1)
    return "torch"


@torch.compiler.assume_constant_result
def triton_is_interpreted() -> bool:
    from hf_flashpipe.kernels.triton_backend import INTERPRETED

    return INTERPRETED


def _obstacle_to_triton(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if dtype == torch.float64:
        return "the kernels take float16, bfloat16 or float32, not float64"
    if head_dim > MAX_HEAD_DIM:
        return f"the kernels take head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
    if triton_is_interpreted():
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and TRITON_INTERPRET=1 was not set when the process started"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than Ampere"
    return None
