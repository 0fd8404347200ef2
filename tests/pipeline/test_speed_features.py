"""What is there for speed changes no result, and does what it is there for."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.runtime.executor import Executor
from tests.distributed.wire import recording_calls
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.tiny import VOCABULARY, ragged_batch, tiny_model


def largest_message():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=2), tie_word_embeddings=True)
    with recording_calls() as calls:
        assert_same_step(stage, whole, ragged_batch((9, 5), unlabelled=()))
    sent = [call[4] for call in calls if call[0] == "post" and call[4][:2] != ("to", torch.distributed.get_rank())]
    return max(description[-2] for description in sent if description != ("all_gather_object",))


def test_the_first_stage_sends_only_the_rows_of_a_tied_embedding_that_it_used(ranks):
    first, last = ranks(2).run(largest_message)
    assert first <= (9 + 5) * 32 and last == VOCABULARY * 32


def graphs_after_each_step(recompute, schedule):
    torch.compiler.reset()
    accelerator = accelerator_for(
        num_microbatches=2, recompute=recompute, schedule=schedule, accelerate={"dynamo_backend": "eager"}
    )
    stage, whole = stage_and_whole(accelerator, "mistral", sliding_window=6)
    counts = []
    with mock.patch.dict(torch._dynamo.utils.counters, clear=True) as counters:
        for lengths in [(23, 5, 17), (40, 19), (3, 4, 7, 29)]:
            assert_same_step(stage, whole, ragged_batch(lengths))
            counts.append(counters["stats"]["unique_graphs"])
        assert not counters["graph_break"], counters["graph_break"]
    return counts


@pytest.mark.parametrize(
    ("recompute", "schedule"), [("selective", "1f1b"), ("layer", "1f1b"), ("layer", "zero_bubble")]
)
@pytest.mark.sample(1)
def test_all_layers_share_one_compiled_graph_for_every_length(recompute, schedule, ranks):
    assert ranks(2).run(graphs_after_each_step, recompute, schedule) == [[1, 1, 1]] * 2


def compiled_and_split(backend, recompute, partition):
    torch.compiler.reset()
    settings = {"schedule": "zero_bubble", "partition": partition, "num_microbatches": 3, "recompute": recompute}
    stage, whole = stage_and_whole(accelerator_for(**settings, accelerate={"dynamo_backend": backend}))
    deferred, stock = [], Executor._weight_backward

    def counting(executor, action, state):
        deferred.append(len(state.deferred[action.chunk]))
        stock(executor, action, state)

    with mock.patch.object(Executor, "_weight_backward", counting):
        assert_same_step(stage, whole, ragged_batch())
    return deferred


@pytest.mark.parametrize(
    ("backend", "recompute"),
    [
        ("aot_eager", "none"),
        *(pytest.param("inductor", mode, marks=pytest.mark.exhaustive) for mode in ("none", "selective", "layer")),
    ],
)
def test_a_compiled_layer_defers_every_weight_gradient(backend, recompute, ranks):
    partition, linears = ([2.5, 2.5], [18, 17]) if backend == "inductor" else ([3, 2], [21, 14])
    assert ranks(2).run(compiled_and_split, backend, recompute, partition) == [[count] * 3 for count in linears]


def profiled_layer(**accelerate):
    torch.compiler.reset()
    accelerator = accelerator_for(accelerate=accelerate)
    accelerator.cutter.workload = Workload(2, 64)
    return saved_layer(accelerator.prepare(tiny_model(num_hidden_layers=2)))


def saved_layer(stage):
    with tempfile.TemporaryDirectory() as folder:
        Pipeline.of(stage).batch_planner.save(Path(folder))
        return Profile.load(Path(folder, "profile.json")).layers[0]


@pytest.mark.exhaustive
def test_the_profile_is_of_the_compiled_layer(ranks):
    [eager], [compiled] = (ranks(1).run(profiled_layer, dynamo_backend=name) for name in ("no", "aot_eager"))
    assert compiled.deferred_bytes == 0 < eager.deferred_bytes  # under 1F1B its backward is left whole
    assert compiled.selectively_saved < compiled.saved != eager.saved
