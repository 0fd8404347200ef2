"""Turns SIGTERM, on any rank, into a checkpoint on all."""

import contextlib
import signal
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.reports.console import report


class StopOnSigterm(TrainerCallback):
    """The ranks vote after each step. A pipeline that doesn't flush counts the votes `lag` steps late, not to stall."""

    def __init__(self, lag: int) -> None:
        self.stopping = self._signalled = False
        self._lag, self._votes = lag, deque[tuple[Any, torch.Tensor]]()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.stopping = self._signalled = False
        with contextlib.ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
                handlers.callback(signal.signal, signal.SIGTERM, earlier)
            yield
        while self._votes:
            self._count_oldest()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        vote = torch.tensor(int(self._signalled), device=args.device)
        self._votes.append((dist.all_reduce(vote, async_op=True) if count_ranks() > 1 else None, vote))
        # A run that has just made its last step may as well finish.
        if len(self._votes) > self._lag and self._count_oldest() and not control.should_training_stop:
            self.stopping = control.should_save = True
            control.should_evaluate = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.stopping:
            if args.should_save:
                report(f"\nflashpipe: stopped by SIGTERM. Resume from checkpoint-{state.global_step}.")
            raise SystemExit(128 + signal.SIGTERM)

    def _count_oldest(self) -> bool:
        work, vote = self._votes.popleft()
        if work is not None:
            work.wait()
        return bool(vote)
