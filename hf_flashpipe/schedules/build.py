"""From a schedule and a placement to a verified program."""

import functools

from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.placement import Placement
from hf_flashpipe.schedules.program import Program, Window
from hf_flashpipe.schedules.transfers import add_transfers
from hf_flashpipe.schedules.verifier import verify


def build_program(schedule: Schedule, placement: Placement, window: Window) -> Program:
    microbatches = window.forwards[0].stop
    orders = [
        [action for action in schedule.order(placement.worker(rank, microbatches)) if action in window]
        for rank in range(placement.workers)
    ]
    return Program(placement, window, schedule.splits_backward, add_transfers(orders, placement, sync=window.updates))


@functools.lru_cache(maxsize=256)
def verified_program(schedule: Schedule, placement: Placement, window: Window) -> Program:
    program = build_program(schedule, placement, window)
    verify(program)
    return program
