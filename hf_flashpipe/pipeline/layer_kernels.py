"""Settles what replaces a model's layers, before they are profiled and for as long as it trains."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from hf_flashpipe.console import report
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.models.exactness.layer_kernels import exact_kernels, fault_in_slices
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.models.layer_kernels.hub import fix_hub_kernels
from hf_flashpipe.models.placeholders import whole_again

_SETTLED_FOR = "flashpipe_kernels_settled_for"


def settle_layer_kernels(
    model: PreTrainedModel, device: torch.device, liger: Mapping[str, bool] | None, *, mixed: bool, compiles: bool
) -> None:
    """Collective. `liger` are its options, if it is to be used, and `mixed` is whether the run has mixed precision."""
    earlier = vars(model).get(_SETTLED_FOR)
    if liger is None and earlier:  # Liger's patches can't be taken back
        liger = earlier[0]
    if earlier == (request := (liger, mixed, compiles)):
        return
    with whole_again(model):
        wanted = LayerKernels.wanted_by(model, device, liger, compiles=compiles)
    if liger is not None and not wanted.liger and own_rank() == 0:
        warnings.warn(f"use_liger_kernel is set, but leaves no kernel for {model.config.model_type}.", stacklevel=1)

    half = mixed or any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in model.parameters())
    kept = exact_kernels(model, wanted, device, half=half)
    if kept.names and kept.names != LayerKernels.of(model).names and own_rank() == 0:
        report(f"flashpipe layer kernels, checked against the model's own: {', '.join(kept.names)}")
    replace(Family.of(model), slicing_fault=fault_in_slices(model, kept, device, half=half)).attach_to(model)
    kept.apply_to(model, device)
    fix_hub_kernels(model)
    vars(model)[_SETTLED_FOR] = request
