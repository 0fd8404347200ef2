"""Keeps the layer kernels with which a tiny copy, cut and on this rank's device, gives the stock gradients."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import gather_objects, own_rank, private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.exactness.check import find_family
from hf_flashpipe.models.exactness.isolation import isolated
from hf_flashpipe.models.exactness.other_heads import language_model_class
from hf_flashpipe.models.exactness.trial import Result, Trial, describe
from hf_flashpipe.models.experts.casting import cast_experts
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.patches.liger import without_liger
from hf_flashpipe.runtime.layers.products import WeightCasts

# What a gradient may err by. In bfloat16 that is beyond a multiple of the stock model's own error in it.
_IN_FLOAT32, _IN_BFLOAT16, _OVER_STOCK = 1e-3, 0.05, 3
_GROSS = 0.25


class _Fault(NamedTuple):
    description: str
    excess: float = 0.0  # of a gradient's error over what is allowed


def exact_kernels(model: PreTrainedModel, wanted: LayerKernels, device: torch.device, *, half: bool) -> LayerKernels:
    """Collective. What is inexact on any rank is left out on all, with a warning. `half` is the run's arithmetic."""
    own: dict[str, str] = {}
    refusal = None
    if wanted.names or device.type != "cpu":
        with isolated():
            own, refusal = _Comparison(model, wanted, device, half).find_faults()
    by_rank = gather_objects((own, refusal))
    if refusal := next(filter(None, (refusal for _, refusal in by_rank)), None):
        raise FlashPipeError(
            f"On this card, {type(model).__name__}'s own layers are wrong: {refusal}. Upgrade or remove the packages "
            "that they take kernels from, such as flash-linear-attention, mamba-ssm and causal-conv1d."
        )
    faults = {name: fault for found, _ in reversed(by_rank) for name, fault in found.items()}
    if own_rank() == 0:
        for fault in dict.fromkeys(faults.values()):
            names = ", ".join(name for name in faults if faults[name] == fault)
            warnings.warn(f"Training goes on without {names}, and so more slowly: {fault}.", stacklevel=1)
    return wanted.only([name for name in wanted.names if name not in faults])


def fault_in_slices(model: PreTrainedModel, kernels: LayerKernels, device: torch.device, *, half: bool) -> str | None:
    """Collective. The model's check ran its reference code, but a kernel may not continue from a recurrent state."""
    family, own = Family.of(model), None
    if not (family.packs or family.slicing_fault) and (kernels.names or device.type != "cpu"):
        with isolated():
            own = _Comparison(model, kernels, device, half).find_fault(kernels.names, in_slices=True)
    found = (f"with its kernels, {fault.description}" for fault in gather_objects(own) if fault)
    return next(found, family.slicing_fault)


class _Comparison:
    def __init__(self, model: PreTrainedModel, wanted: LayerKernels, device: torch.device, half: bool) -> None:
        self._config = model.config
        self._kind = language_model_class(type(model), model.config)
        self._family = Family.of(model) if self._kind is type(model) else find_family(self._kind, model.config)
        self._wanted = wanted
        self._device = device
        self._autocast_dtype = torch.bfloat16 if half else None
        self._fault = functools.cache(self.find_fault)

    def find_faults(self) -> tuple[dict[str, str], str | None]:
        """That of each kernel that has one, and that of the model with none of them, if it is gross."""
        names = tuple(self._wanted.names)
        if self._fault(names) is None:
            return {}, None
        faults = {name: fault.description for name in names if (fault := self._fault((name,)))}
        rest = tuple(name for name in names if name not in faults)
        if rest and (fault := self._fault(rest)):
            faults |= dict.fromkeys(rest, fault.description)
        # On a card, a model also calls the packages that it finds installed, which can't be switched off.
        bare = self._fault(()) if len(faults) == len(names) else None
        return faults, bare.description if bare and not bare.excess <= _GROSS else None

    def find_fault(self, names: Sequence[str], in_slices: bool = False) -> _Fault | None:
        try:
            trial, exact, allowed = self._reference
            cut = trial.copy_to_cut(self._family)
            with private_randomness(0, self._device), without_liger():
                nn.Module.to(cut, self._device)
                cast_experts(cut, WeightCasts())
                self._wanted.only(names).apply_to(cut, self._device)
                result = (trial.run_in_slices if in_slices else trial.run_cut)(cut, self._autocast_dtype)
        except Exception as error:  # a download, a compiler and a kernel may raise anything
            return _Fault(f"a small test model fails with that ({describe(error)})")
        errors = result.errors(exact)
        name = max(errors, key=lambda name: (math.isnan(errors[name]), errors[name] - allowed[name]))
        if errors[name] <= allowed[name]:
            return None
        return _Fault(
            f"a small test model's gradient of {name} errs by {errors[name]:.1%}", errors[name] - allowed[name]
        )

    @functools.cached_property
    def _reference(self) -> tuple[Trial, Result, dict[str, float]]:
        """The stock model's result in float32, and what each gradient may err by."""
        trial = Trial.start(self._kind, self._config, seed=0, for_kernels=True)
        exact = trial.run_whole()
        if self._autocast_dtype is None:
            return trial, exact, dict.fromkeys(exact.gradients, _IN_FLOAT32)
        stock_errors = trial.run_whole(self._autocast_dtype).errors(exact)
        return trial, exact, {name: _OVER_STOCK * error + _IN_BFLOAT16 for name, error in stock_errors.items()}
