"""Three stages that share one GPU. Without one the same calls run on the CPU.

They are joined by gloo through the host, or by NCCL if ONE_CARD_BACKEND says so, as `make gpu-check` does where it can.
"""

import os
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.processes import share_card
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.pipelines import accelerator_for, assert_same_step, with_lora
from tests.ranks import Ranks
from tests.runtime.test_pipedream import OPTIMIZERS, VARIANTS, replay_delays
from tests.tiny import assert_same_weights, ragged_batch, relative_error, tiny_model

FLUSHING = [name for name, schedule in SCHEDULES.items() if schedule.flushes]
CONFIG = {"num_hidden_layers": 6, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def card():
    with Ranks(3, gpus=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]) as ranks:
        yield ranks


def accelerator_on_the_card(**plugin):
    if not torch.distributed.is_initialized():
        share_card(int(os.environ["RANK"]))
        if os.environ.get("ONE_CARD_BACKEND") != "nccl":  # which accelerate starts by itself
            torch.distributed.init_process_group("gloo")
    accelerator = accelerator_for(**{"num_microbatches": 4, **plugin})
    assert accelerator.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert torch.distributed.get_backend() == os.environ.get("ONE_CARD_BACKEND", "gloo")
    return accelerator


def batch_on(accelerator, seed=0):
    return {name: values.to(accelerator.device) for name, values in ragged_batch(seed=seed).items()}


def step_with_a_flush(**plugin):
    accelerator = accelerator_on_the_card(**plugin)
    stage, whole = accelerator.prepare(tiny_model(**CONFIG)), tiny_model(**CONFIG).to(accelerator.device)
    assert_same_step(stage, whole, batch_on(accelerator))
    norm = accelerator.clip_grad_norm_(stage.parameters(), 1.0)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0))


@pytest.mark.parametrize(
    "plugin",
    [
        *({"schedule": name} for name in FLUSHING),
        *({"recompute": mode} for mode in ("selective", "layer", "stage")),
        {"replicas": [2, 1]},
        {"slice_tokens": 7, "recompute": "stage"},
        {"slice_tokens": 20, "schedule": "zero_bubble_v"},
        {"partition": "profile"},
    ],
    ids=str,
)
@pytest.mark.sample(6)
def test_a_schedule_that_flushes_matches_the_unsplit_model(plugin, card):
    card.run(step_with_a_flush, **plugin)


def steps_without_a_flush(variant):
    accelerator, model = accelerator_on_the_card(**VARIANTS[variant]), tiny_model(**CONFIG)
    model, optimizer = accelerator.prepare(model, OPTIMIZERS["sgd"](model.parameters()))
    batches, whole = [batch_on(accelerator, seed) for seed in range(4)], tiny_model(**CONFIG).to(accelerator.device)
    for batch in batches:
        update(accelerator, model, optimizer, batch)
    accelerator.drain()
    replay_delays(whole, OPTIMIZERS["sgd"](whole.parameters()), batches, variant, Pipeline.of(model).plan)
    assert_same_weights(model, whole)


def update(accelerator, model, optimizer, batch):
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_that_does_not_matches_a_replay_of_its_delays(variant, card):
    card.run(steps_without_a_flush, variant)


def step_in_bfloat16(lora):
    def model():
        return with_lora(target_modules="all-linear") if lora else tiny_model(**CONFIG)

    accelerator = accelerator_on_the_card(recompute="selective")
    stage, stock, exact = accelerator.prepare(model()), *(model().to(accelerator.device) for _ in range(2))
    for one in (stage, stock, exact):
        with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=one is not exact):
            loss = one(**batch_on(accelerator)).loss
        loss.backward()
    names = [name for name, parameter in stage.named_parameters() if parameter.requires_grad]
    ours, theirs, truth = (torch.cat([m.get_parameter(n).grad.flatten() for n in names]) for m in (stage, stock, exact))
    assert 0 < relative_error(ours, truth) <= 2 * relative_error(theirs, truth)


@pytest.mark.parametrize("lora", [False, True])
def test_in_bfloat16_gradients_err_no_more_than_twice_as_much_as_the_unsplit_model_s(lora, card):
    card.run(step_in_bfloat16, lora)


@mock.patch.dict(os.environ, FLASHPIPE_BACKWARD="split")  # the others sum in no fixed order
def save_and_resume(source, folder):
    def start():
        accelerator = accelerator_on_the_card()
        model = accelerator.load_model(source)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"] if torch.cuda.is_available() else 0

    accelerator, model, _ = run = start()
    update(*run, batch_on(accelerator))
    before = allocations()
    accelerator.save_state(folder)
    accelerator.save_model(model, folder)
    assert allocations() == before
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder).to(accelerator.device), tolerance=0)

    resumed = start()
    resumed[0].load_state(folder)
    for one in (run, resumed):
        update(*one, batch_on(accelerator, seed=1))
    assert_same_weights(resumed[1], model, tolerance=0)


def test_a_save_allocates_nothing_on_the_card_and_the_run_resumes_bit_for_bit(card, checkpoints, tmp_path):
    card.run(save_and_resume, checkpoints[True], tmp_path)
