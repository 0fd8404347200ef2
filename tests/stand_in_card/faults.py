"""What a real card would have refused, or paid for dearly."""

import contextlib
import traceback
from collections import Counter
from dataclasses import dataclass

import torch

from hf_flashpipe.runtime.executor import Executor

_found = Counter()


@dataclass
class _Executing:
    now: bool = False
    in_bfloat16: bool = False


executing = _Executing()


def note(fault):
    """With the innermost caller outside torch, and the innermost of our own."""
    frames = [frame for frame in traceback.extract_stack() if "/stand_in_card/" not in frame.filename]
    callers = [frame for frame in frames if "/torch/" not in frame.filename][-1:]
    callers += [frame for frame in frames if "/hf_flashpipe/" in frame.filename][-1:]
    places = dict.fromkeys(f"{'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno}" for frame in callers)
    _found[f"{fault} at {' from '.join(places)}"] += 1


def note_wait(cause):
    if executing.now:
        note(f"the executor waits for the card: {cause}")


@contextlib.contextmanager
def checked():
    """Faults are noted and not raised, as the code under test might catch them."""
    _found.clear()
    yield
    assert not _found, "\n".join(f"{count} x {fault}" for fault, count in _found.items())


def allow_waits(cause=""):
    """Those so far whose description has `cause`."""
    for fault in [fault for fault in _found if "waits for the card" in fault and cause in fault]:
        del _found[fault]


def watch_the_executor():
    stock = Executor.run

    def run(executor, program, states, *rest):
        executing.now = True
        executing.in_bfloat16 = any(state.batch.options.autocast_dtype == torch.bfloat16 for state in states.values())
        try:
            stock(executor, program, states, *rest)
        finally:
            executing.now = executing.in_bfloat16 = False

    Executor.run = run
