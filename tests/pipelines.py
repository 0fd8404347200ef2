"""Set-up that the functions which run on each rank share."""

import torch
from peft import LoraConfig, get_peft_model

from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from tests.tiny import assert_same_gradients, tiny_model


def accelerator_for(*, accelerate=None, **plugin):
    return FlashPipeAccelerator(FlashPipePlugin(**{"partition": "even", **plugin}), **accelerate or {})


def stage_and_whole(accelerator, family="llama", **config):
    """This rank's stage, and the same model unsplit with eager attention."""
    return accelerator.prepare(tiny_model(family, **config)), tiny_model(family, **config)


def with_lora(**options):
    config = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **options)
    return get_peft_model(tiny_model(tie_word_embeddings=True), config)


def assert_same_step(stage, whole, batch):
    ours, expected = stage(**batch).loss, whole(**batch).loss
    ours.backward()
    expected.backward()
    torch.testing.assert_close(ours, expected)
    return assert_same_gradients(stage, whole)
