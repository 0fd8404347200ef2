"""The host memory that saving takes beyond the training state, for one model and for one of ten times its size.

Tensors are copied for writing on a CPU just as they are from a card, so this shows a GPU run's host memory too.
"""

import argparse
import ctypes
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import print_row
from benchmarks.processes import run_on_processes
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from hf_flashpipe.distributed.ranks import gather_objects

_HEADER = ("size", "state per rank, MiB", "peak beyond it, MiB")


def _resident_bytes(key: str) -> int:
    found = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def _save(scale: int, folder: Path) -> list[int]:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    config = AutoConfig.for_model("llama", num_hidden_layers=2 * scale, vocab_size=16_000 * scale, **sizes)
    accelerator = FlashPipeAccelerator(FlashPipePlugin(partition="even"))
    model = accelerator.prepare(AutoModelForCausalLM.from_config(config))
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), fused=True))
    tokens = torch.ones(2, 8, dtype=torch.long)
    accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
    optimizer.step()

    ctypes.CDLL(None).malloc_trim(0)  # or the save could hide in memory that the step has freed
    Path("/proc/self/clear_refs").write_text("5")  # starts the kernel's record of the peak anew
    before = _resident_bytes("VmRSS")
    accelerator.save_state(folder)
    accelerator.save_model(model, folder)
    own = 3 * sum(parameter.nbytes for parameter in model.parameters()), _resident_bytes("VmHWM") - before
    return list(map(max, zip(*gather_objects(own), strict=True)))


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__, epilog="It needs Linux, and 4 GB of disk.").parse_args(argv)
    widths = list(map(len, _HEADER))
    print_row(_HEADER, widths)
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            sizes = run_on_processes(2, _save, scale, Path(folder))
        print_row([f"{scale}x", *(f"{size / 2**20:,.0f}" for size in sizes)], widths)


if __name__ == "__main__":
    main()
