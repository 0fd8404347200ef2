"""The kernels that transformers takes from the hub, such as fla's for Qwen3.5 and mamba-ssm's for the Mamba hybrids.

transformers chooses them anew at each `train` and `eval`. Here they are chosen once, and those for training serve both.
"""

import logging
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import is_kernels_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.transformers_private import default_hub_kernels, hub_layer_names, stop_kernelizing

_WISH = "flashpipe_wants_hub_kernels"


def ask_for_hub_kernels(model: PreTrainedModel, wanted: bool) -> None:
    """As `from_pretrained`'s `use_kernels` does."""
    if wanted and not is_kernels_available():
        raise FlashPipeError("use_kernels is set, but the package is missing. Run: pip install 'transformers[kernels]'")
    vars(model)[_WISH] = wanted


def wanted_hub_kernels(model: PreTrainedModel, device: torch.device) -> dict[str, Any]:
    """Those that there are for its layers on this kind of device, in the form that `kernels` takes."""
    if not vars(model).get(_WISH, model.use_kernels):
        return {}
    own, mapping = getattr(model, "kernel_config", None), default_hub_kernels()
    if own is not None:
        mapping = (mapping if own.inherit_mapping and not own.use_local_kernel else {}) | own.kernel_mapping
    names = sorted(hub_layer_names(model) & set(mapping))
    return {name: mapping[name] for name in names if any(_serves(one, device) for one in mapping[name])}


def use_hub_kernels(model: nn.Module, mapping: dict[str, Any], device: torch.device, *, compiles: bool) -> None:
    """Any other layer that a hub kernel may replace gets its own forward back."""
    import kernels

    mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE if compiles else kernels.Mode.TRAINING
    logger = logging.getLogger("kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it would warn of each layer that has none
    try:
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(model, mode=mode, device=_kind_of(device))
    finally:
        logger.setLevel(level)


def fix_hub_kernels(model: PreTrainedModel) -> None:
    """From now on, nothing replaces what has been checked and timed."""
    wanted = vars(model).setdefault(_WISH, model.use_kernels)
    stop_kernelizing(model)

    def set_use_kernels(use_kernels: bool, *_: Any, **options: Any) -> None:
        if bool(use_kernels) != wanted or options.get("kernel_config"):
            raise FlashPipeError(
                "A cut model keeps the kernels that it was checked and planned with. Pass use_kernels or "
                "kernel_config where the model is loaded."
            )

    vars(model)["set_use_kernels"] = set_use_kernels


def _serves(place: Any, device: torch.device) -> bool:
    """`place` is a kind of device, perhaps with the range of cards that the kernel is for."""
    if getattr(place, "type", place) != _kind_of(device):
        return False
    if (cards := getattr(place, "properties", None)) is None:
        return True
    major, minor = torch.cuda.get_device_capability(device)
    return bool(cards.min_capability <= 10 * major + minor <= cards.max_capability)


def _kind_of(device: torch.device) -> str:
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type
