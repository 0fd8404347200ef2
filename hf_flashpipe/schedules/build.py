"""From a schedule and a layout to a verified program."""

import functools

from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.layout import Layout
from hf_flashpipe.schedules.program import Program, Window
from hf_flashpipe.schedules.transfers import add_transfers
from hf_flashpipe.schedules.verifier import verify


def build_program(schedule: Schedule, layout: Layout, window: Window) -> Program:
    microbatches = window.forwards[0].stop
    orders = [
        [action for action in schedule.order(layout.worker(rank, microbatches)) if action in window]
        for rank in range(layout.workers)
    ]
    return Program(layout, window, schedule.splits_backward, add_transfers(orders, layout, sync=window.updates))


@functools.lru_cache(maxsize=256)
def verified_program(schedule: Schedule, layout: Layout, window: Window) -> Program:
    program = build_program(schedule, layout, window)
    verify(program)
    return program
