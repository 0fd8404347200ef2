"""Each stage's peak tensor memory under each schedule, in training steps of a small Llama with AdamW on the CPU."""

import argparse
import contextlib
import gc
import io
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import peak_bytes, print_row
from benchmarks.processes import run_on_processes
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects, own_rank

_SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
_CASES: dict[str, dict[str, Any]] = {
    "gpipe": {"schedule": "gpipe"},
    "gpipe, re-materialised": {"schedule": "gpipe", "recompute": "stage"},
    "1f1b": {},
    "1f1b, recompute layer": {"recompute": "layer"},
    "interleaved": {"schedule": "interleaved"},
    "zero_bubble": {"schedule": "zero_bubble"},
    "zero_bubble, recompute layer": {"schedule": "zero_bubble", "recompute": "layer"},
    "zero_bubble_v": {"schedule": "zero_bubble_v"},
    "zero_bubble_v_half": {"schedule": "zero_bubble_v_half"},
    "pipedream": {"schedule": "pipedream", "num_microbatches": 1},
    "pipedream, vertical sync": {"schedule": "pipedream", "num_microbatches": 1, "vertical_sync": True},
    "pipedream_2bw": {"schedule": "pipedream_2bw"},
}


def _peak_of_training(folder: str, plugin: FlashPipePlugin, tokens: int) -> int:
    accelerator = FlashPipeAccelerator(plugin)
    with contextlib.redirect_stdout(io.StringIO()):
        model = accelerator.load_model(folder)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    input_ids = torch.zeros(int(plugin.num_microbatches), tokens, dtype=torch.long)
    schedule = accelerator.cutter.settings.schedule

    def train() -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # only memory that is allocated here is counted
        for _ in range(2 + 2 * max(schedule.lags(count_ranks(), plugin.vertical_sync))):  # until every version exists
            accelerator.backward(model(input_ids=input_ids, labels=input_ids).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.drain()

    gc.collect()  # or an earlier case's memory would be freed during this one
    return peak_bytes(train)


def _print_peaks(folder: str, microbatches: int, tokens: int) -> None:
    for label, settings in _CASES.items():
        defaults: dict[str, Any] = {"partition": "even", "recompute": "none", "num_microbatches": microbatches}
        plugin = FlashPipePlugin(**defaults | settings)
        peaks = gather_objects(_peak_of_training(folder, plugin, tokens))
        if own_rank() == 0:
            print_row([label, *(f"{peak / 2**20:.0f}" for peak in peaks)], [28] + [6] * len(peaks))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--microbatches", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256, help="per micro-batch")
    arguments = parser.parse_args(argv)
    stages = arguments.stages

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=2 * stages, **_SIZES))
    layer_bytes = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    print(f"Peak MiB. A rank's two layers weigh {2 * layer_bytes / 2**20:.1f} MiB.")
    print_row(["schedule", *(f"rank {rank}" for rank in range(stages))], [28] + [6] * stages)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        run_on_processes(stages, _print_peaks, folder, arguments.microbatches, arguments.tokens)


if __name__ == "__main__":
    main()
