"""`flashpipe tune`: sweeps the tiles of our kernels on this card, and keeps the fastest for every later run."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from hf_flashpipe.distributed.gpus import refuse_unusable_gpu
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.choice import choose_backend
from hf_flashpipe.kernels.choices import choices_for
from hf_flashpipe.kernels.tiles import MAX_HEAD_DIM
from hf_flashpipe.kernels.tuning.cases import Case
from hf_flashpipe.kernels.tuning.timing import DEVICE

_TOKENS, _TOY_TOKENS = (2048, 8192), (32,)
_TOY: dict[str, Any] = {"document": 16, "window": 9, "heads": 2, "key_heads": 1}


def run_tune(head_dims: Sequence[int], tokens: Sequence[int] | None, rounds: int) -> int:
    """Each head size is saved as soon as it is done."""
    refuse_unusable_gpu()
    if DEVICE.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise FlashPipeError("There is no GPU to tune for. To rehearse at toy sizes, set TRITON_INTERPRET=1.")
    if max(head_dims) > MAX_HEAD_DIM:
        raise FlashPipeError(f"--head_dim is {max(head_dims)}, but the kernels take up to {MAX_HEAD_DIM}.")
    if os.environ.get("FLASHPIPE_TILES"):
        raise FlashPipeError("FLASHPIPE_TILES is set, and would override the tiles that are found. Unset it.")
    choose_backend("triton", DEVICE, torch.bfloat16)
    choices = choices_for(DEVICE)
    if choices.folder is None:
        raise FlashPipeError("FLASHPIPE_CACHE is empty, so nothing could be kept. Unset it, or name a folder.")
    choices.save_tuning()  # finds a folder that can't be written before the wait, not after it

    from hf_flashpipe.kernels.tuning.tile_sweep import sweep_tiles  # needs triton

    for dim in head_dims:
        cases = _cases(dim, tokens)
        print(f"Head size {dim}", flush=True)
        for architecture, found in sweep_tiles(cases, rounds).items():
            choices.tiles.setdefault(architecture, {}).update(found)
        choices.save_tuning()
        for case in cases:
            _rank_kernels(case, rounds)
    print(f"Kept in {choices.folder}. Every run on such a card now uses it; `flashpipe doctor` shows it.")
    return 0


def _rank_kernels(case: Case, rounds: int) -> None:
    """With the new tiles. A run with other heads or lengths ranks them for its own."""
    from hf_flashpipe.kernels.selection import Problem, describe, sample  # needs triton
    from hf_flashpipe.kernels.tuning.trial import Heads, try_candidates

    if case.lengths is None:
        return
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter lacks the first
    heads = Heads(DEVICE, dtype, case.heads, case.key_heads, case.dim)
    for direction in ("forward", "backward"):
        problem = Problem.of(direction, heads, case.lengths)
        outcome = try_candidates(direction, heads, sample(problem, case.lengths), rounds)
        choices_for(DEVICE).remember_ranking(problem.key, list(outcome.seconds))
        print(f"{problem}: {describe(outcome)}", flush=True)


def _cases(dim: int, tokens: Sequence[int] | None) -> list[Case]:
    on_gpu = DEVICE.type == "cuda"
    lengths = sorted(tokens or (_TOKENS if on_gpu else _TOY_TOKENS))
    kinds = [*(("dense", length) for length in lengths), ("packed", lengths[-1]), ("decode", lengths[-1])]
    return [Case(kind, length, dim=dim, **({} if on_gpu else _TOY)) for kind, length in kinds]
