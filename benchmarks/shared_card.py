"""Succeeds if three ranks on one card can talk over NCCL. NVIDIA doesn't support that, so give it a time limit."""

import torch

from benchmarks.processes import run_on_processes
from hf_flashpipe.pipeline.profiling.links import measure_links


def _talk() -> float:
    return min(link.bandwidth for link in measure_links(2**20, torch.device("cuda", 0)))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU.")
    print(f"NCCL shares the card, at {run_on_processes(3, _talk, shared_card='nccl') / 1e6:.0f} MB/s.")
