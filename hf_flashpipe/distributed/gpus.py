"""Makes sure that a machine's GPUs are used, and that their memory doesn't fragment."""

import os
import shutil
import subprocess
import warnings

import torch

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.torch_private import configure_allocator

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def refuse_unusable_gpu() -> None:
    """torch only warns of one, and the run would go on, a hundred times slower, on the CPU."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available() or not _has_gpu():
            return
        cause, fix = f"torch {torch.__version__} is built for CPUs only", "Install a CUDA build of torch"
        if torch.version.cuda or torch.version.hip:
            cause, fix = _why_cuda_fails(), "Update the driver, or install a torch that is built for an older CUDA"
            if visible is not None:
                fix += f", or correct CUDA_VISIBLE_DEVICES, which is {visible}"
    raise FlashPipeError(
        f"This machine has a GPU that torch can't use: {cause}. {fix}. To run on the CPU all the same, set "
        'use_cpu, or CUDA_VISIBLE_DEVICES="".'
    )


def refuse_unbuilt_gpu(device: torch.device) -> None:
    """torch calls a card available even if it was built without kernels for it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise FlashPipeError(
            f"torch can't run on {device}: {_first_line(error)}. If another program holds the card, end it. If not, "
            f"install a torch that is built for it; this one has {', '.join(torch.cuda.get_arch_list())}."
        ) from error


def cards_have_bfloat16() -> bool:
    """Natively, and all that this machine shows, so that its ranks agree."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return all(capability >= (8, 0) for capability in capabilities)


def use_expandable_segments() -> None:
    """Lengths that change with each micro-batch would strand gigabytes in fixed ones. The user's own choice stands.

    The variable may have been read already, so the allocator is told directly.
    """
    own = next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), "")
    if not torch.version.hip and "expandable_segments" not in own and "backend" not in own:
        configure_allocator(",".join(filter(None, (own, "expandable_segments:True"))))


def _has_gpu() -> bool:
    """Both ask the driver, which answers also where CUDA can't start."""
    if torch.cuda.device_count():
        return True
    if shutil.which("nvidia-smi") is None:
        return False
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _first_line(error)
    return "CUDA doesn't start"


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".")
