"""The forward of fused experts whose weights are frozen: in 4 bits, or under LoRA adapters, or both."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hf_flashpipe.models.transformers_private import activate_experts, normalise_experts_outputs
from hf_flashpipe.runtime.layers.grouped import Groups, frozen_product, grouped_product
from hf_flashpipe.runtime.layers.quantized import is_4bit
from hf_flashpipe.runtime.layers.slow_bfloat16 import cpu_lacks_bfloat16

NAME = "flashpipe"  # in transformers' `ExpertsInterface`
ADAPTERS = "flashpipe_adapters"  # set on the experts for one call

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class Factors(NamedTuple):
    """Of one adapter on one stack."""

    down: Tensor  # (experts, in, rank)
    up: Tensor  # (experts, rank, out)
    scaling: float


def is_fused(module: nn.Module) -> bool:
    """Whether it is experts that go through transformers' interface for them, and so have the usual weights."""
    return "is_transposed" in vars(module) and "config" in vars(module)


def stacks_of(experts: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name in _WEIGHTS if (weight := getattr(experts, name, None)) is not None}


def needs_our_forward(experts: nn.Module) -> bool:
    return bool(vars(experts).get(ADAPTERS)) or any(map(is_4bit, experts.parameters(recurse=False)))


def experts_forward(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Our entry in `ExpertsInterface`. That is set for a whole model, of which some layers may not be quantized."""
    forward = _frozen_forward if needs_our_forward(experts) else ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    return forward(experts, *args, **kwargs)


@torch.compiler.disable
def _frozen_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device, (tokens, per_token) = hidden_states.device, top_k_index.shape
    dtype = _arithmetic_dtype(hidden_states)
    adapters: Mapping[str, Sequence[Factors]] = vars(experts).get(ADAPTERS) or {}
    chosen, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(experts.num_experts, device=device), right=True, out_int32=True)
    groups = Groups(ends)

    def project(name: str, rows: Tensor) -> Tensor:
        onto = getattr(experts, f"{name}_bias")[chosen].to(dtype) if experts.has_bias else None
        for down, up, scaling in adapters.get(name, ()):
            low_rank = grouped_product(rows, down.to(dtype), ends) * scaling
            update = grouped_product(low_rank, up.to(dtype), ends).contiguous()
            onto = update if onto is None else onto.add_(update)
        return frozen_product(rows, getattr(experts, name), groups, transposes=not experts.is_transposed, onto=onto)

    with torch.autocast(device.type, enabled=False):
        rows = project("gate_up_proj" if experts.has_gate else "up_proj", hidden_states.to(dtype)[order // per_token])
        rows = project("down_proj", activate_experts(experts, rows).to(dtype).contiguous())
        rows = normalise_experts_outputs(experts, rows, chosen).index_select(0, order.argsort())
        mixed = top_k_weights.to(rows.dtype)[:, None] @ rows.view(tokens, per_token, -1)
    return mixed[:, 0].to(hidden_states.dtype)


def _arithmetic_dtype(hidden: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return torch.float32 if hidden.dtype == torch.bfloat16 and hidden.is_cpu and cpu_lacks_bfloat16() else hidden.dtype


ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
