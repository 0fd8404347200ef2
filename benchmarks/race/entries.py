"""Who runs, on which job, and who is compared with whom."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.race import peers
from benchmarks.race.job import Clock, Job
from benchmarks.race.ours import SAVINGS, flashpipe
from benchmarks.race.torch_pipelining import torch_pipelining


@dataclass(frozen=True)
class Entry:
    name: str
    run: Callable[[Job, Clock], None]
    heat: str = "plain"  # the entries of one heat run the same job, and the first is ours
    target: float | None = None  # our speed over its own
    processes: str = "all"  # or "one" with one thread, or "one on a CPU" with all the threads
    same_loss: bool = True


SLOW_LINK, EQUAL_ROWS, UNTIED = "slow link", "equal rows", "untied"

PEERS = (
    Entry("flashpipe", flashpipe),
    Entry("TRL, defaults", peers.trl_default, target=2.5, processes="one on a CPU"),
    Entry("TRL, at its best", peers.trl_best, target=1.9, processes="one on a CPU"),
    Entry("DDP", peers.ddp, target=1.3),
    Entry("FSDP2", peers.fsdp2, target=1.3),
    Entry("torch 1F1B, padded", torch_pipelining, target=2),
    Entry("flashpipe, one process", flashpipe, target=1.8, processes="one"),
    Entry("flashpipe", flashpipe, SLOW_LINK),
    Entry("DDP", peers.ddp, SLOW_LINK, target=1.45),
    Entry("FSDP2", peers.fsdp2, SLOW_LINK, target=1.45),
    Entry("flashpipe", flashpipe, EQUAL_ROWS),
    Entry("torch 1F1B", torch_pipelining, EQUAL_ROWS, target=1.25),
    Entry("flashpipe", flashpipe, UNTIED),
    Entry("DDP", peers.ddp, UNTIED),
)
ABLATIONS = (
    PEERS[0],
    *(
        Entry(f"without {saving}", functools.partial(flashpipe, without=saving), same_loss="logits" not in saving)
        for saving in SAVINGS
    ),
)
