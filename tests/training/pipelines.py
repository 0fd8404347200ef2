"""Set-up that the functions which run on each rank share."""

from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from tests.tiny import tiny_model


def accelerator_for(*, accelerate=None, **plugin):
    return FlashPipeAccelerator(FlashPipePlugin(**{"partition": "even", **plugin}), **accelerate or {})


def stage_and_whole(accelerator, family="llama", **config):
    """This rank's stage, and the same model unsplit with eager attention."""
    return accelerator.prepare(tiny_model(family, **config)), tiny_model(family, **config)
