"""From a schedule and a placement to a verified program."""

import functools

from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.orders import deferring_at_most
from hf_flashpipe.schedules.placement import Placement
from hf_flashpipe.schedules.program import Program, Window
from hf_flashpipe.schedules.transfers import add_transfers
from hf_flashpipe.schedules.verifier import verify

Deferrals = tuple[int | None, ...]  # by stage, the most weight gradients that may wait. None or () is no limit


def build_program(schedule: Schedule, placement: Placement, window: Window, deferrals: Deferrals = ()) -> Program:
    limits = deferrals or (None,) * placement.stages
    workers = (placement.worker(rank, window.forwards[0].stop) for rank in range(placement.workers))
    orders = [
        [action for action in deferring_at_most(schedule.actions(worker), limits[worker.stage]) if action in window]
        for worker in workers
    ]
    splitting = (chunk for chunk, stage in enumerate(placement.stage_of) if limits[stage] != 0)
    split = frozenset(splitting if schedule.splits_backward else ())
    return Program(placement, window, split, add_transfers(orders, placement, split, sync=window.updates))


@functools.lru_cache(maxsize=256)
def verified_program(schedule: Schedule, placement: Placement, window: Window, deferrals: Deferrals = ()) -> Program:
    program = build_program(schedule, placement, window, deferrals)
    verify(program)
    return program
