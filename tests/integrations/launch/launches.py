"""Runs a function as a script would run: under DDP, or under `flashpipe launch`."""

import contextlib
import functools
import gc
import os
from unittest import mock

import torch

from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.integrations.launch.takeover import take_over
from hf_flashpipe.integrations.setup import launch_cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.whole import alone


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


@contextlib.contextmanager
def never_alone():
    """So that a call which gives the right result through handles, slowly, doesn't pass for a pipeline's."""

    def fail(notice="the model was not cut"):
        raise AssertionError(notice)

    with mock.patch.multiple(alone, say_once=fail, keeping_what_is_read=fail):
        yield


def launched(function, *args, **plugin):
    """The ranks must be of their own, as a launch changes a process for good. Only the first call's plugin counts."""
    if launch_cutter() is None:
        take_over(FlashPipePlugin(**{"partition": "even", "num_microbatches": 3, "timeout_seconds": 30} | plugin))
    _load_onto_numbered_cpus()
    gc.collect()  # the models of earlier scripts
    try:
        return function(*args)
    finally:
        stand_by()
