"""torchao's float8 linear layers, whose weights stay as they are and are scaled and cast for each product."""

import importlib.util

import torch
from torch import nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime.layers.quantized import is_quantized_linear

_ALIGNMENT = 16  # of a float8 product's sizes
_OLDEST = {"cuda": (8, 9), "rocm": (9, 4)}  # Ada and Hopper; MI300


def require_fp8(device: torch.device, *, emulate: bool) -> None:
    if importlib.util.find_spec("torchao") is None:
        raise FlashPipeError("flashpipe.fp8 needs torchao. Install it with: pip install 'hf_flashpipe[fp8]'")
    is_gpu, oldest = device.type == "cuda", _OLDEST["rocm" if torch.version.hip else "cuda"]
    if not (emulate or (is_gpu and torch.cuda.get_device_capability(device) >= oldest)):
        raise FlashPipeError(
            f"flashpipe.fp8 is set, but {torch.cuda.get_device_name(device) if is_gpu else 'a CPU'} has no float8 "
            'arithmetic, which came with the RTX 4090, L40S and H100. Leave it out, or set it to "emulate" to see its '
            "rounding without its speed."
        )


def use_fp8(layers: nn.Module, *, emulate: bool) -> None:
    """Adapters and routers are narrow, and sensitive to rounding, so they stay as they are."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if any(map(is_quantized_linear, layers.modules())):
        raise FlashPipeError("flashpipe.fp8 is set, but the weights are quantized. Leave one of the two out.")

    def suits(module: nn.Module, name: str) -> bool:
        is_narrow = "lora_" in name or name.rpartition(".")[2] in ("gate", "router")
        return type(module) is nn.Linear and not (is_narrow or any(size % _ALIGNMENT for size in module.weight.shape))

    if not any(suits(module, name) for name, module in layers.named_modules()):
        raise FlashPipeError(
            f"flashpipe.fp8 is set, but no linear layer has sizes that are multiples of {_ALIGNMENT}. Leave it out."
        )
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)  # a micro-batch has any number of tokens
    with torch.random.fork_rng(devices=[]):
        convert_to_float8_training(layers, module_filter_fn=suits, config=config)
