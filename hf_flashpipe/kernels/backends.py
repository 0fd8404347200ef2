"""Chooses between the Triton kernels, cuDNN and the torch path."""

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
from hf_flashpipe.kernels.choices import choices_for
from hf_flashpipe.kernels.tiles import MAX_HEAD_DIM

Verdicts = tuple[tuple[int, bool], ...]  # whether cuDNN won, at rising lengths of a causal document

_NAMES = ("auto", "triton", "torch")
CUDNN_LENGTH_STEP = 256  # cuDNN builds a plan for each new shape, so it is given few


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
        if not triton_is_interpreted():
            require_triton_launcher()
        return "triton"
    if requested == "triton":
        raise FlashPipeError(f"{source} is 'triton', but {obstacle}. Use 'torch' instead.")
    warnings.warn(f"flashpipe is using its slower torch path, because {obstacle}.", stacklevel=1)
    return "torch"


@torch.compiler.assume_constant_result
def where_cudnn_wins(requested: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> Verdicts:
    """`flashpipe tune`'s verdicts. Empty if cuDNN is not to be used at all."""
    is_open = requested == "auto" and os.environ.get("FLASHPIPE_BACKEND", "") in ("", "auto")
    if not is_open or dtype != torch.bfloat16 or torch.are_deterministic_algorithms_enabled():
        return ()  # its backward adds in no fixed order
    wins = choices_for(device).cudnn_wins.get(head_dim, {})
    return tuple(sorted(wins.items())) if any(wins.values()) else ()


def suits_cudnn(causal_length: int | None, verdicts: Verdicts) -> bool:
    """The verdict at the longest length that was timed and is no longer, else at the shortest."""
    if causal_length is None or causal_length % CUDNN_LENGTH_STEP:
        return False
    return [verdicts[0][1], *(wins for length, wins in verdicts if length <= causal_length)][-1]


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
