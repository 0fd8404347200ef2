"""Ends every process soon after one fails, and names the one.

Left alone, the others would wait in a collective for half an hour and then name nobody. The watchdog works through
the process group's store, from threads, so it doesn't matter what the main thread is stuck in.
"""

import atexit
import contextlib
import functools
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import psutil
import torch.distributed as dist
from torch.distributed import destroy_process_group  # by name, as a launched script gets another

from hf_flashpipe.distributed.ranks import count_gathers, count_ranks, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.torch_private import count_collectives

_TICK_SECONDS = 0.5
_GRACE_TICKS = 6  # for a traceback to be printed, or a finished peer's last message to arrive
_FAILURE, _RESCUE, _DONE = "failure", "rescue", b"done"
_COLLECTIVES_FOLDER = str(Path(dist.__file__).parent)


class Watchdog:
    """Each rank watches the next one's heartbeat, and the processes on its own machine. Building one is collective.

    Time is counted in ticks, so a job that is suspended as a whole doesn't time out.
    """

    def __init__(self) -> None:
        self.timeout_seconds = float("inf")
        self.destroys_group = False
        self._rank = own_rank()
        self._next = (own_rank() + 1) % count_ranks()
        world: Any = dist.group.WORLD
        attempt = gather_objects(uuid.uuid4().hex)[0]  # a launcher that restarts the ranks may keep its store
        self._prefix = f"flashpipe {attempt}"
        self._shared_store = world.get_group_store()
        self._store = self.own_store()
        for counter in ("beat", "steps", "collectives"):
            self._store.set(f"{counter}{self._rank}", "0")
        self.steps = 0  # of any model, begun on this rank
        self._world = world
        self._suspicion: tuple[object, float] = None, 0.0  # the counts of collectives last seen, and since when
        self._siblings = _find_siblings()
        self._sections = self._ticks_unanswered = 0
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._watch_peers, self._watch_store)]
        for thread in self._threads:
            thread.start()
        sys.excepthook = functools.partial(self._on_uncaught, sys.excepthook)
        atexit.register(self._leave)

    def own_store(self) -> dist.Store:
        """A connection that no other thread waits on."""
        return dist.PrefixStore(self._prefix, self._shared_store.clone())

    def have_gone_on(self, ranks: Sequence[int]) -> bool:
        """Whether one of these ranks has finished, or has begun a step or a collective that this one has not."""
        if not ranks:
            return False
        beats, steps, collectives = (
            self._store.multi_get([f"{counter}{rank}" for rank in ranks])
            for counter in ("beat", "steps", "collectives")
        )
        if _DONE in beats or max(map(int, steps)) > self.steps:
            return True
        # gloo counts a script's own sends too, so a higher count means something only if that rank stays blocked.
        counts = max(map(int, collectives)), self._count_collectives()
        if counts != self._suspicion[0]:
            self._suspicion = counts, time.monotonic()
        return counts[0] > counts[1] and time.monotonic() - self._suspicion[1] > 2 * _TICK_SECONDS

    @contextlib.contextmanager
    def rescuing(self) -> Iterator[bool]:
        """Yield whether this rank is the first to come. The others stay alive until it leaves, to serve its reads."""
        is_first = True
        with contextlib.suppress(dist.DistError):
            is_first = self._store.compare_set(_RESCUE, "", str(self._rank)).decode() == str(self._rank)
        try:
            yield is_first
        finally:
            if is_first:
                with contextlib.suppress(dist.DistError):
                    self._store.set(_RESCUE, _DONE.decode())
            self.wait_for_rescue()

    def wait_for_rescue(self) -> None:
        with contextlib.suppress(dist.DistError):
            while self._store.check([_RESCUE]) and self._store.get(_RESCUE) != _DONE and not self._lost_sibling():
                self._ticks_unanswered = 0
                time.sleep(_TICK_SECONDS)

    def _count_collectives(self) -> int:
        return count_collectives(self._world) + count_gathers()

    def _may_be_blocked(self) -> bool:
        """NCCL's calls return at once, so a rank that waits for one may be anywhere. gloo's block."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        is_inside = frame is not None and frame.f_code.co_filename.startswith(_COLLECTIVES_FOLDER)
        return is_inside or dist.get_backend() == "nccl"

    @contextlib.contextmanager
    def needing_all_ranks(self) -> Iterator[None]:
        """Only in here is a peer that has gone a fault: elsewhere it may just have finished."""
        self._sections += 1
        try:
            yield
        finally:
            self._sections -= 1

    def explain(self, error: BaseException, *, fatal: bool) -> None:
        """Note on `error` the other rank's failure that caused it. With none, and if `fatal`, it is this run's end."""
        time.sleep(_TICK_SECONDS)  # if a peer's death broke our connection, let it finish dying
        own = f"rank {self._rank} raised {type(error).__name__}: {error}"
        cause = self._lost_sibling()
        with contextlib.suppress(dist.DistError):
            if cause or fatal or self._store.check([_FAILURE]):
                cause = self._publish(cause or own)
        if cause not in (None, own) and (note := self._message(cause)) not in getattr(error, "__notes__", ()):
            error.add_note(note)

    def _watch_peers(self) -> None:
        last_beat, silent, lost = b"", 0, 0
        with contextlib.suppress(dist.DistError):  # the store's own process has ended
            while not self._stopping.wait(_TICK_SECONDS) and dist.is_initialized():
                self._store.add(f"beat{self._rank}", 1)
                self._store.set(f"steps{self._rank}", str(self.steps))
                self._store.set(f"collectives{self._rank}", str(self._count_collectives() * self._may_be_blocked()))
                beat = self._store.get(f"beat{self._next}")
                silent = silent + 1 if self._sections and beat == last_beat != _DONE else 0
                last_beat = beat
                self._ticks_unanswered = 0
                death = self._lost_sibling() if self._sections else None
                lost = lost + 1 if death else 0
                if death and lost > _GRACE_TICKS:
                    self._publish(death)
                if silent * _TICK_SECONDS > self.timeout_seconds:
                    self._publish(self._silence(f"rank {self._next}"))
                    with contextlib.suppress(KeyError, psutil.Error):
                        self._siblings[self._next].kill()  # a stopped process can't end itself
                if self._store.check([_FAILURE]):
                    self._exit(json.loads(self._store.get(_FAILURE)))
            self._store.set(f"beat{self._rank}", _DONE.decode())
        self._stopping.set()

    def _watch_store(self) -> None:
        """The other thread blocks if the process that serves the store is the one that stopped."""
        while not self._stopping.wait(_TICK_SECONDS):
            self._ticks_unanswered += 1
            if self._sections and (self._ticks_unanswered - _GRACE_TICKS) * _TICK_SECONDS > self.timeout_seconds:
                self._exit(self._silence("rank 0 or its launcher"))

    def _silence(self, who: str) -> str:
        return f"{who} has not answered for {self.timeout_seconds:g} s, which is flashpipe.timeout_seconds"

    def _lost_sibling(self) -> str | None:
        for rank, process in self._siblings.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    continue
            with contextlib.suppress(dist.DistError):
                if self._store.get(f"beat{rank}") == _DONE:
                    continue
            return f"rank {rank} was killed or has crashed; if nothing else says why, it may have run out of memory"
        return None

    def _publish(self, cause: str) -> str:
        return str(json.loads(self._store.compare_set(_FAILURE, "", json.dumps(cause))))

    def _message(self, cause: object) -> str:
        return f"flashpipe: error: rank {self._rank} stops because {cause}"

    def _exit(self, cause: str) -> NoReturn:
        print(self._message(cause), file=sys.stderr, flush=True)
        time.sleep(_GRACE_TICKS * _TICK_SECONDS)
        if threading.current_thread() is self._threads[0]:  # the other one exits when the store doesn't answer
            self.wait_for_rescue()
        os._exit(1)  # the main thread may never return from its collective

    def _on_uncaught(
        self, stock: Any, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not self._stopping.is_set():
            self.explain(error, fatal=True)
        stock(kind, error, traceback)

    def _leave(self) -> None:
        self._stopping.set()
        self._threads[0].join(2 * _GRACE_TICKS * _TICK_SECONDS)
        if self.destroys_group and dist.is_initialized() and not hasattr(sys, "last_value"):
            destroy_process_group()


def _find_siblings() -> dict[int, psutil.Process]:
    """The other ranks whose processes this one can see. The start time tells containers' equal ids apart."""
    siblings, host = {}, socket.gethostname()
    for rank, (their_host, pid, started) in enumerate(
        gather_objects((host, os.getpid(), psutil.Process().create_time()))
    ):
        with contextlib.suppress(psutil.Error):
            if rank != own_rank() and their_host == host and psutil.Process(pid).create_time() == started:
                siblings[rank] = psutil.Process(pid)
    return siblings


def watchdog() -> Watchdog:
    """The first call is collective."""
    return _watchdog(dist.group.WORLD)


def destroy_group_at_exit() -> None:
    """A save needs every stage, and may come as late as that. A lone process has nobody to stay for."""
    if count_ranks() > 1:
        watchdog().destroys_group = True
    elif dist.is_initialized():
        destroy_process_group()


def count_step() -> None:
    if count_ranks() > 1:
        watchdog().steps += 1


@functools.cache
def _watchdog(world: object) -> Watchdog:
    return Watchdog()


@contextlib.contextmanager
def watched(timeout_seconds: float, *, fatal: bool = False) -> Iterator[None]:
    """Around work that needs all ranks. The first use is collective.

    With `fatal`, an exception ends the run even if the caller catches it, as the others are left mid-schedule.
    """
    if count_ranks() == 1:
        yield
        return
    watchdog().timeout_seconds = timeout_seconds
    with (watching := watchdog()).needing_all_ranks():
        try:
            yield
        except Exception as error:
            if not isinstance(error, FlashPipeError):  # which all ranks raise together
                watching.explain(error, fatal=fatal)
            raise
