"""torch's cuDNN attention beside our kernels, forward plus backward, on the masks that it takes without a bias."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from hf_flashpipe.kernels.attention import attend
from hf_flashpipe.kernels.interface import Scoring
from hf_flashpipe.kernels.reference import deviations, output_and_gradients
from hf_flashpipe.kernels.tuning.cases import Case
from hf_flashpipe.kernels.tuning.timing import LEAST_GAIN, median_seconds

_MOST_CHECKED_TOKENS = 1024  # the reference holds every score, in float64


class Verdict(NamedTuple):
    length: int  # of each causal document
    wins: bool
    reason: str


def try_cudnn(cases: Sequence[Case], rounds: int) -> Iterator[Verdict]:
    for case in cases:
        if (length := case.mask().causal_length) is not None:
            try:
                yield Verdict(length, *_try(case, length, rounds))
            except RuntimeError as error:
                yield Verdict(length, False, f"it can't run: {str(error).strip().splitlines()[0][:80]}")


def _try(case: Case, length: int, rounds: int) -> tuple[bool, str]:
    def work(case: Case, inputs: Sequence[torch.Tensor], backend: str) -> functools.partial[list[torch.Tensor]]:
        attention = functools.partial(attend, mask=case.mask(), scoring=Scoring(case.dim**-0.5), backend=backend)
        return functools.partial(output_and_gradients, attention, inputs)

    short = replace(case, kind="dense", tokens=min(length, _MOST_CHECKED_TOKENS))
    inputs = short.inputs()
    for name, error, allowed in deviations(work(short, inputs, "cudnn")(), inputs, causal=True):
        if not error <= allowed:
            return False, f"it is not exact: in the {name} it errs by {error:.2g}, where {allowed:.2g} is allowed"

    inputs = case.inputs()
    works = {backend: work(case, inputs, backend) for backend in ("cudnn", "triton")}
    if not all(map(functools.partial(torch.allclose, rtol=0.03, atol=0.1), works["cudnn"](), works["triton"]())):
        return False, "it is not exact: at full length it differs from our kernels"
    seconds = median_seconds(works, rounds)
    share = seconds["cudnn"] / seconds["triton"]
    return share < LEAST_GAIN, f"it takes {share:.2f} of our kernels' time"
