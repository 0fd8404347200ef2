"""The job that every contender runs, and the clock that each reports its steps to."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.measure import peak_process_bytes
from hf_flashpipe.data.formats.readers import NO_LABEL
from hf_flashpipe.distributed.ranks import gather_objects, own_rank

Row = dict[str, list[int]]  # input_ids and labels
ADAMW: dict[str, Any] = {"lr": 1e-5, "weight_decay": 0.0}


@dataclass(frozen=True)
class Job:
    model: str
    batches: Sequence[Sequence[Row]]  # the first is a warm-up, and is not timed
    bf16: bool  # autocast over float32 weights
    rows_per_pass: int  # for the peers that accumulate gradients
    rows_per_microbatch: int  # for torch's pipelining
    checkpointing: bool  # for the peers whose best is otherwise without
    profiles: str  # the folder for flashpipe's: none is left from earlier, and all runs plan from the same

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def load_whole(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).train()
        model.config.use_cache = False
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        return model

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)


def count_tokens(rows: Sequence[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def count_labels(rows: Sequence[Row]) -> int:
    return sum(label != NO_LABEL for row in rows for label in row["labels"][1:])


@dataclass
class Result:
    """By timed step, apart from the memory."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    bytes_sent: list[int] = field(default_factory=list)
    peak_bytes: int = 0  # of the largest process: resident on a CPU, allocated on a GPU
    note: str = ""


class Clock:
    def __init__(self) -> None:
        self.result = Result()
        self._last: tuple[float, int] | None = None

    def step_done(self, loss: Tensor | float) -> None:
        """Collective."""
        on_gpu = torch.cuda.is_available()
        if on_gpu:
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()
        now = time.perf_counter()
        counters, peaks = zip(*gather_objects((_bytes_sent(), peak_process_bytes())), strict=True)
        if self._last is not None:
            self.result.seconds.append(now - self._last[0])
            self.result.bytes_sent.append(sum(counters) - self._last[1])
            self.result.losses.append(float(loss))
        self.result.peak_bytes, self._last = max(peaks), (time.perf_counter(), sum(counters))


def _bytes_sent() -> int:
    """Through sockets. A rank on a slow link has an interface of its own; otherwise all share the loopback."""
    lines = (line.replace(":", " ").split() for line in Path("/proc/thread-self/net/dev").read_text().splitlines()[2:])
    sent = {cells[0]: int(cells[9]) for cells in lines}
    return sent.get("slowlink", 0 if own_rank() else sent["lo"])
