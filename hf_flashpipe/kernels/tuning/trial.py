"""Checks the candidates for one pass of attention against float64, and times those that are exact."""

import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends import blockwise
from hf_flashpipe.kernels.backends.interface import LOG2_E, Scoring
from hf_flashpipe.kernels.candidates import CANDIDATES, DEFAULTS, Direction, names_for
from hf_flashpipe.kernels.mask import Mask, boundaries_of, build_mask
from hf_flashpipe.kernels.tuning.timing import LEAST_GAIN, median_seconds

_CHECKED_HEADS = 2  # float64 is slow on most cards
_FLOAT32_TOLERANCE = 1e-5


class Heads(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    of_queries: int
    of_keys: int
    dim: int


class Outcome(NamedTuple):
    seconds: dict[str, float]  # of the exact candidates, the one to prefer first
    faults: dict[str, str]  # of the others
    is_complete: bool  # whether there was time for all


def try_candidates(
    direction: Direction, heads: Heads, lengths: Sequence[int], rounds: int = 3, deadline: float = math.inf
) -> Outcome:
    """On causal documents of these lengths. No candidate is started after `deadline`, by `time.monotonic`."""
    inputs, mask, scoring = _random_call(direction, heads, lengths)
    exact, default = _in_float64(direction, inputs, mask, scoring), DEFAULTS[direction]
    names, works, faults = names_for(direction, inputs[0], mask, scoring), {}, {}
    for name in names:
        if name != default and time.monotonic() > deadline:
            break
        work = functools.partial(CANDIDATES[direction][name].run, inputs, mask, scoring)
        try:
            fault = _inexactness(work(), exact, heads.dtype)
        except Exception as error:  # each library, and each of Triton's passes, has errors of its own
            if name == default or isinstance(error, torch.OutOfMemoryError):
                raise
            fault = f"can't run ({(str(error).strip() or repr(error)).splitlines()[0][:80]})"
        if fault is None:
            works[name] = work
        elif name == default:  # which takes all the calls that no other does
            raise FlashPipeError(
                f"On this card, the {direction} of flashpipe's attention {fault}. Set FLASHPIPE_BACKEND=torch, and "
                "report the output of `flashpipe doctor`."
            )
        else:
            faults[name] = fault
    seconds = median_seconds(works, rounds, heads.device)
    ranked = sorted(seconds, key=lambda name: seconds[name] * (LEAST_GAIN if name == default else 1))
    return Outcome({name: seconds[name] for name in ranked}, faults, len(works) + len(faults) == len(names))


def _random_call(direction: Direction, heads: Heads, lengths: Sequence[int]) -> tuple[list[Tensor], Mask, Scoring]:
    """Of the heads that read the last key head, only the checked ones are given a gradient."""
    device, tokens, scoring = heads.device, sum(lengths), Scoring(heads.dim**-0.5)
    documents = torch.repeat_interleave(torch.tensor(lengths))[None].to(device)
    mask = build_mask(torch.arange(tokens, device=device)[None], tokens, causal=True, documents=documents)
    mask = mask._replace(boundaries=boundaries_of(lengths))
    with private_randomness(0, device):
        output_grad, *inputs = (
            torch.randn(1, tokens, count, heads.dim, device=device, dtype=heads.dtype).transpose(1, 2)
            for count in (heads.of_queries, heads.of_queries, heads.of_keys, heads.of_keys)
        )
    if direction == "forward":
        return inputs, mask, scoring
    output_grad[:, -heads.of_queries // heads.of_keys : -_CHECKED_HEADS] = 0
    results = CANDIDATES["forward"][DEFAULTS["forward"]].run(inputs, mask, scoring)
    return [output_grad, *inputs, *results], mask, scoring


def _in_float64(direction: Direction, inputs: Sequence[Tensor], mask: Mask, scoring: Scoring) -> Sequence[Tensor]:
    """The results of the last key head, and of the last of the heads that read it."""
    query, key, value = inputs[:3] if direction == "forward" else inputs[1:4]
    checked = min(_CHECKED_HEADS, query.shape[1] // key.shape[1])
    wide = [query[:, -checked:].double(), key[:, -1:].double(), value[:, -1:].double()]
    output, log_sum_exp = blockwise.forward(wide[0], wide[1], wide[2], mask, scoring)
    if direction == "forward":
        return output, log_sum_exp * LOG2_E
    return blockwise.backward([inputs[0][:, -checked:].double(), *wide, output, log_sum_exp], mask, scoring)


def _inexactness(results: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    """In half precision a sound kernel errs by a third of the type's epsilon or so, and is allowed a whole one."""
    allowed = max(torch.finfo(dtype).eps, _FLOAT32_TOLERANCE)
    for result, truth in zip(results, exact, strict=True):
        error = float((result[:, -truth.shape[1] :] - truth).norm() / truth.norm())
        if not error <= allowed or not result.isfinite().all():
            return f"is not exact (it errs by {error:.2g}, where {allowed:.2g} is allowed)"
    return None
