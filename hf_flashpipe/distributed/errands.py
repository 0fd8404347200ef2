"""Collective work that the first rank may ask for alone, as in `if is_main_process: save_model()` or `generate()`.

The others do it at the next place where they wait for the first. All goes through the store, so a rank that never
comes leaves nobody stuck in a collective.
"""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from hf_flashpipe.distributed.ranks import count_ranks, own_rank
from hf_flashpipe.distributed.watchdog import Watchdog, watchdog
from hf_flashpipe.errors import FlashPipeError

Errand = dict[str, Any]  # JSON, with the name that the user called under "method"
HANDLERS: dict[str, Callable[[Errand], None]] = {}  # by an errand's "kind": the part of a rank that didn't ask


class Errands:
    """The first rank counts the meetings that it has passed, and each errand says after which it was asked for."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._store = watchdog.own_store()
        self._meetings = self._errands = 0

    def agree(self, errand: Errand) -> Errand:
        """Returns the first rank's errand once every rank has come for it, here or in `meet`."""
        agreed = self._ask(errand) if own_rank() == 0 else self._await_first_rank()
        while agreed is not None and agreed["kind"] != errand["kind"]:
            HANDLERS[agreed["kind"]](agreed)
            agreed = self._await_first_rank()
        if agreed is None:
            raise FlashPipeError(
                f"{errand['method']} needs every stage, but was called on only some processes, and the others have "
                "gone on or did not come within flashpipe.timeout_seconds. Call it on every process, or follow it "
                "with accelerator.wait_for_everyone()."
            )
        return agreed

    def meet(self, seconds: float = float("inf")) -> None:
        """Run the first rank's errands until it has come here too. It doesn't wait itself."""
        self._meetings += 1
        with contextlib.suppress(dist.DistStoreError, dist.DistNetworkError):  # the store has gone with its process
            if own_rank() == 0:
                self._store.add("meetings", 1)
                return
            for _ in _polling(seconds):
                if self._store.add("meetings", 0) >= self._meetings:
                    return
                if (errand := self._posted()) and errand["after"] < self._meetings:
                    if self._come():
                        HANDLERS[errand["kind"]](errand)
                elif self._watchdog.has_gone_on(0):
                    return

    def _ask(self, errand: Errand) -> Errand | None:
        self._store.set(f"errand{self._errands}", json.dumps({**errand, "after": self._meetings}))
        others, have_come = range(1, count_ranks()), False
        for _ in _polling(self._watchdog.timeout_seconds):
            have_come = self._store.add(f"came{self._errands}", 0) == len(others)
            if have_come or any(map(self._watchdog.has_gone_on, others)):
                break
        self._store.set(f"verdict{self._errands}", json.dumps(have_come))
        self._errands += 1
        return errand if have_come else None

    def _await_first_rank(self) -> Errand | None:
        for _ in _polling(float("inf")):
            has_gone_on = self._store.add("meetings", 0) > self._meetings or self._watchdog.has_gone_on(0)
            if errand := self._posted():
                if self._come():
                    return errand
            elif has_gone_on:
                break
        return None

    def _posted(self) -> Errand | None:
        key = f"errand{self._errands}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _come(self) -> bool:
        """Whether the first rank is still asking."""
        number = self._errands
        self._errands = self._errands + 1
        self._store.add(f"came{number}", 1)
        next(None for _ in _polling(float("inf")) if self._store.check([f"verdict{number}"]))
        return bool(json.loads(self._store.get(f"verdict{number}")))


def errands() -> Errands:
    """The first call is collective."""
    return _errands(watchdog())


def serve_errands() -> None:
    """Collective. The ranks wait for the first, and take part in what it asks for until it comes."""
    if count_ranks() > 1:
        errands().meet()


_errands = functools.cache(Errands)


def _polling(seconds: float) -> Iterator[None]:
    """Often at first, as most waits are for a rank that is a moment behind."""
    deadline = time.monotonic() + seconds
    for turn in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(1)):
        yield
        time.sleep(min(0.1, turn / 5000))
