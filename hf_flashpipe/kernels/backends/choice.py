"""Chooses between the Triton kernels and the torch path, as the device allows and the user asks."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import warnings
from pathlib import Path

import torch

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.tiles import MAX_HEAD_DIM

_NAMES = ("auto", "triton", "torch")
_BACKWARDS = ("auto", "atomic", "split")


@torch.compiler.assume_constant_result
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, head_dim: int = 0) -> str:
    _forced_backward()  # so that a wrong value is refused at the start, and not in a backward
    source = "backend"
    if requested == "auto":
        source, requested = "FLASHPIPE_BACKEND", os.environ.get("FLASHPIPE_BACKEND") or "auto"
    if requested not in _NAMES:
        raise FlashPipeError(f"{source} is {requested!r}. Use one of: {', '.join(_NAMES)}.")
    if requested == "torch" or (requested == "auto" and device.type != "cuda"):
        return "torch"

    obstacle = _obstacle_to_triton(device, dtype, head_dim)
    if obstacle is None:
        if not triton_is_interpreted():
            require_triton_launcher()
        return "triton"
    if requested == "triton":
        raise FlashPipeError(f"{source} is 'triton', but {obstacle}. Use 'torch' instead.")
    warnings.warn(f"flashpipe is using its slower torch path, because {obstacle}.", stacklevel=1)
    return "torch"


@torch.compiler.assume_constant_result
def takes_the_fastest(requested: str) -> bool:
    """Whether timing decides among the kernels on a card. That varies from run to run, as do their sums' orders."""
    is_open = requested == "auto" and os.environ.get("FLASHPIPE_BACKEND", "") in ("", "auto")
    return is_open and _forced_backward() is None and not torch.are_deterministic_algorithms_enabled()


def untimed_backward() -> str:
    """Which of ours runs where nothing is timed."""
    forced = _forced_backward()
    if forced == "atomic" and torch.are_deterministic_algorithms_enabled():
        warnings.warn("torch is to be deterministic, so FLASHPIPE_BACKWARD=atomic gives way to split.", stacklevel=1)
        return "split"
    return forced or "split"


def _forced_backward() -> str | None:
    forced = os.environ.get("FLASHPIPE_BACKWARD") or "auto"
    if forced not in _BACKWARDS:
        raise FlashPipeError(f"FLASHPIPE_BACKWARD is {forced!r}. Use one of: {', '.join(_BACKWARDS)}.")
    return None if forced == "auto" else forced


@functools.cache
def require_triton_launcher() -> None:
    """Triton builds it from C at first use, and slim images have no compiler."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        cause, fix = str(error).rstrip("."), "Mend that"
        if not any(map(shutil.which, compilers)):
            cause = f"there is no C compiler ({' or '.join(compilers)})"
            fix = "Install one, as with `apt-get install gcc`, or name one in CC"
        elif not Path(sysconfig.get_path("include"), "Python.h").exists():
            cause, fix = "Python's headers are missing", "Install them, as with `apt-get install python3-dev`"
        raise FlashPipeError(
            f"Triton can't build its launcher: {cause}. {fix}. FLASHPIPE_BACKEND=torch needs neither, but is slower."
        ) from error


@torch.compiler.assume_constant_result
def triton_is_interpreted() -> bool:
    from hf_flashpipe.kernels.triton.backend import INTERPRETED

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
