"""What each further token of one document adds to a stage's peak, whole and in slices, beside the planner's figure.

The model has Llama-3-8B's proportions at a sixteenth of its width, with LoRA and eight layers on each of two stages.
"""

import argparse
import contextlib
import functools
import io
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import peak_bytes, print_row
from benchmarks.processes import run_on_processes
from benchmarks.random_llama import LLAMA_3_8B
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.pipeline.pipeline import Pipeline

_NARROWER, _TARGET = 16, 0.5
_WIDTHS = (36, 26, 26)
_WHOLE: dict[str, dict[str, Any]] = {
    f"whole, recompute {mode}": {"slice_tokens": "none", "recompute": mode} for mode in ("layer", "stage")
}
_SLICED: dict[str, dict[str, Any]] = {
    f"slices of 256, recompute {mode}": {"slice_tokens": 256, "recompute": mode} for mode in ("none", "layer", "stage")
}


def _model(dtype: torch.dtype) -> Any:
    real = AutoConfig.from_pretrained(LLAMA_3_8B)
    sizes = {name: getattr(real, name) // _NARROWER for name in ("hidden_size", "intermediate_size", "vocab_size")}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": sizes["hidden_size"] // 4}
    config = AutoConfig.from_pretrained(LLAMA_3_8B, num_hidden_layers=16, **sizes, **heads)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return get_peft_model(model, LoraConfig(r=1, target_modules="all-linear"))


def _growth(settings: dict[str, Any], lengths: Sequence[int], dtype: torch.dtype) -> list[tuple[float, float]]:
    """By rank: the measured and the planned bytes for each token."""
    with contextlib.redirect_stdout(io.StringIO()):
        model = FlashPipeAccelerator(FlashPipePlugin(partition="even", **settings)).prepare(_model(dtype)).train()
    pipeline, peaks = Pipeline.of(model), []
    assert pipeline is not None
    for length in lengths:
        row = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
        peaks.append((peak_bytes(functools.partial(model, input_ids=row, labels=row)), pipeline.expectation.peak_bytes))
    measured, planned = (
        ((more or 0) - (less or 0)) / (lengths[1] - lengths[0]) for less, more in zip(*peaks, strict=True)
    )
    return gather_objects((measured, planned))


def _compare(lengths: Sequence[int], dtype: torch.dtype) -> None:
    warnings.simplefilter("ignore")
    found = {}
    for name, settings in (_WHOLE | _SLICED).items():
        found[name], planned = zip(*_growth(settings, lengths, dtype), strict=True)
        if own_rank() == 0:
            print_row(
                [name, *(", ".join(f"{size / 1024:.1f}" for size in row) for row in (found[name], planned))], _WIDTHS
            )
    shares = [
        min(found[name][rank] for name in _SLICED) / min(found[name][rank] for name in _WHOLE) for rank in range(2)
    ]
    if own_rank() == 0:
        print(
            f"The least in slices is {shares[0]:.2f} and {shares[1]:.2f} of the least whole. The target is {_TARGET}."
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs=2, default=[4096, 8192], help="the two lengths that are compared")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    arguments = parser.parse_args(argv)
    print_row(("plan", "measured KiB, by stage", "planned KiB, by stage"), _WIDTHS)
    run_on_processes(2, _compare, arguments.tokens, getattr(torch, arguments.dtype))


if __name__ == "__main__":
    main()
