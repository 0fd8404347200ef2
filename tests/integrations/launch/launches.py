"""Runs a function as a script would run: under DDP, or under `flashpipe launch`."""

import functools
import gc
import os

import torch

from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.integrations.launch.takeover import take_over
from hf_flashpipe.integrations.setup import launch_cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin


def under_ddp(function, *args):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    _load_onto_numbered_cpus()
    return function(*args)


@functools.cache
def _load_onto_numbered_cpus():
    """The oldest Trainer resumes with a map_location of "cpu:0", which torch refuses."""
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )


def launched(function, *args, **plugin):
    """The ranks must be of their own, as a launch changes a process for good. Only the first call's plugin counts."""
    if launch_cutter() is None:
        take_over(FlashPipePlugin(**{"partition": "even", "num_microbatches": 3, "timeout_seconds": 30} | plugin))
    gc.collect()  # the models of earlier scripts
    try:
        return function(*args)
    finally:
        stand_by()
