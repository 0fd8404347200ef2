"""Live activations, counted in bytes as tensors are made and freed."""

import itertools

import pytest
import torch

from tests.observers import Operators, PeakBytes
from tests.pipelines import accelerator_for, stage_and_whole, with_lora
from tests.tiny import ragged_batch, tiny_model


def peak_bytes(microbatches, *, training=True, checkpointing=False, **plugin):
    accelerator = accelerator_for(num_microbatches=microbatches, **plugin)
    stage, _ = stage_and_whole(accelerator, num_hidden_layers=2 * accelerator.num_processes)
    if checkpointing:
        stage.gradient_checkpointing_enable()
    batch = ragged_batch([128] * microbatches, unlabelled=())
    batch["labels"] = batch["input_ids"]
    with torch.set_grad_enabled(training), PeakBytes() as memory:
        stage(**batch)
    return memory.peak


@pytest.mark.parametrize(
    "recompute", ["none", "selective", pytest.param("layer", marks=pytest.mark.exhaustive), "stage"]
)
@pytest.mark.sample(2)
def test_live_activations_stop_growing_with_the_number_of_micro_batches(recompute, ranks):
    few, many = (ranks(3).run(peak_bytes, count, recompute=recompute) for count in (6, 14))
    assert many == few


def test_they_stop_growing_in_evaluation_too(ranks):
    few, many = (ranks(3).run(peak_bytes, count, training=False) for count in (6, 14))
    assert many == few


def test_under_gpipe_they_do_grow(ranks):
    few, many = (ranks(2).run(peak_bytes, count, schedule="gpipe", recompute="none") for count in (4, 12))
    assert all(more > 2 * less for less, more in zip(few, many, strict=True))


def test_each_kind_of_recomputation_keeps_less_per_micro_batch(ranks):
    def growth(**settings):
        few, many = (ranks(2).run(peak_bytes, count, schedule="gpipe", **settings)[0] for count in (3, 5))
        return many - few

    kept = [growth(recompute=recompute) for recompute in ("none", "selective", "layer", "stage")]
    assert all(less < more for more, less in itertools.pairwise(kept))
    assert growth(recompute="none", checkpointing=True) == kept[2]


def peak_under_autocast(microbatches, kind):
    model = with_lora(target_modules="all-linear") if kind == "LoRA" else tiny_model()
    if kind == "a hooked head":  # which is left to torch's own linear layer, and so to autocast
        model.lm_head.weight.register_hook(lambda gradient: gradient)
    stage = accelerator_for(num_microbatches=microbatches).prepare(model)
    tokens = torch.ones(microbatches, 32, dtype=torch.long)
    with torch.autocast("cpu"), PeakBytes() as memory:
        stage(input_ids=tokens, labels=tokens)
    return memory.peak


@pytest.mark.parametrize("kind", ["all weights", "LoRA", "a hooked head"])
@pytest.mark.sample(1)
def test_nor_does_autocast_make_a_step_s_peak_grow(kind, ranks):
    few, many = (ranks(2).run(peak_under_autocast, count, kind) for count in (4, 12))
    assert many == few


def casts_and_gradient(**plugin):
    stage = accelerator_for(num_microbatches=3, recompute="none", **plugin).prepare(tiny_model(vocab_size=200))
    with torch.autocast("cpu"), Operators() as seen:
        loss = stage(**ragged_batch()).loss
    loss.backward()
    return seen.made.count(("_to_copy", stage.lm_head.weight.shape)), stage.model.embed_tokens.weight.grad.tolist()


@pytest.mark.filterwarnings("ignore:.*over its memory")
def test_a_weight_is_cast_once_a_step_where_memory_allows(ranks):
    [(roomy, gradient)], [(tight, same)] = (ranks(1).run(casts_and_gradient, device_memory=m) for m in (1e9, 1e5))
    assert (roomy, tight) == (1, 2 * 3) and gradient == same
