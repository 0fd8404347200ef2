"""Live activations, counted in bytes as tensors are made and freed."""

import itertools
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.tiny import ragged_batch
from tests.training.pipelines import accelerator_for, stage_and_whole


class PeakBytes(TorchDispatchMode):
    """Of floating-point storage made inside. Token ids are left out: those of the whole batch are always held."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.ndim:
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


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


@pytest.mark.parametrize("recompute", ["none", "layer", "stage"])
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

    kept = [growth(recompute=recompute) for recompute in ("none", "layer", "stage")]
    assert all(less < more for more, less in itertools.pairwise(kept))
    assert growth(recompute="none", checkpointing=True) == kept[1]
