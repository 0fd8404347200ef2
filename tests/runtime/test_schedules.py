"""Every schedule with a flush gives the unsplit model's raw gradients, with calls that NCCL could run."""

from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from transformers import default_data_collator

from hf_flashpipe import FlashPipeError
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.planning.batch_planner import LanguageModelPlanner
from hf_flashpipe.runtime import gradient_sync
from hf_flashpipe.runtime.executor import Executor
from tests.distributed.wire import recording_calls, replay
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole, with_lora
from tests.schedules.test_schedules import FLUSHING
from tests.sweeps import crossed
from tests.tiny import assert_same_gradients, ragged_batch, rows, tiny_model

LENGTHS = (23, 5, 17, 2, 11, 30, 8, 14, 3)


def step(tied=True, layers=8, **plugin):
    """Each pipeline is given a batch of its own, and the unsplit model all of them."""
    accelerator = accelerator_for(**plugin)
    stage, whole = stage_and_whole(accelerator, num_hidden_layers=layers, tie_word_embeddings=tied)
    batch = ragged_batch(LENGTHS)
    own = {name: values[accelerator.pipeline_index :: accelerator.num_pipelines] for name, values in batch.items()}
    with recording_calls() as calls, mock.patch.object(gradient_sync, "BUCKET_BYTES", 20_000):
        loss = stage(**own).loss
        with torch.no_grad():
            torch.testing.assert_close(stage(**own).loss, loss)
    expected = whole(**batch).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    assert_same_gradients(stage, whole)

    norm = accelerator.clip_grad_norm_(stage.parameters(), 0.01)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01))
    gradients = {name: parameter.grad.numpy().tobytes() for name, parameter in stage.named_parameters()}
    return calls, gradients, set(dict(whole.named_parameters()))


def check(results):
    calls, gradients, (names, *_) = zip(*results, strict=True)
    replay(calls)
    assert set().union(*gradients) == names
    for name in names:
        assert len({own[name] for own in gradients if name in own}) == 1, f"the copies of {name} differ"
    return calls


@pytest.mark.parametrize(
    ("schedule", "processes", "settings"),
    crossed(
        FLUSHING,
        [
            (1, {"num_microbatches": 3}),
            (2, {"num_microbatches": 9, "recompute": "layer"}),
            (2, {"num_microbatches": 1, "recompute": "stage", "tied": False}),
            (4, {"num_microbatches": 9, "recompute": "none"}),
            (4, {"num_microbatches": 3, "recompute": "stage", "tied": False}),
            (4, {"num_stages": 2, "num_microbatches": 3}),
            (4, {"num_stages": 2, "num_microbatches": 50, "recompute": "none", "tied": False}),
            (2, {"num_stages": 1}),
        ],
        each=2,
    ),
    ids=str,
)
@pytest.mark.sample(11)
def test_every_gradient_matches_the_unsplit_model(schedule, processes, settings, ranks):
    check(ranks(processes).run(step, schedule=schedule, **settings))


@pytest.mark.parametrize(
    "plugin",
    [
        {"replicas": [3, 1], "num_microbatches": 8},
        {"replicas": [1, 3], "num_microbatches": 2},  # one replica gets nothing
        {"replicas": [2, 1, 1], "num_microbatches": 7, "partition": "profile"},
        {"replicas": [1, 2, 1], "schedule": "gpipe"},
        {"num_stages": 2, "schedule": "interleaved", "num_chunks": 3},
        {"num_stages": 2, "schedule": "zero_bubble_v", "partition": [5, 3]},
        {"schedule": "zero_bubble_v", "partition": "profile"},
        {"partition": [1.5, 0.5, 3.5, 2.5], "recompute": "layer"},
        {"partition": [0.5, 1, 6, 0.5], "recompute": "selective", "schedule": "zero_bubble", "tied": False},
        {"num_stages": 2, "schedule": "zero_bubble_v_half", "partition": [1.5, 2.5, 1.5, 2.5], "recompute": "stage"},
        {"num_stages": 2, "schedule": "interleaved", "partition": [0.5, 3, 2, 2.5], "recompute": "layer"},
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_unequal_replicas_and_other_cuts_match_too(plugin, ranks):
    check(ranks(4).run(step, **plugin))


def step_with_little_room(limits, **plugin):
    """Only this rank knows its limit, as only it knows its memory."""
    stock, waiting = LanguageModelPlanner.memory_use, [0]

    def limited(planner, *arguments):
        return stock(planner, *arguments)._replace(most_deferred=limits[own_rank()])

    def counting(executor, action, state, backward=Executor._backward):
        backward(executor, action, state)
        live[id(state)] = state
        waiting.append(sum(len(one.deferred) for one in live.values()))

    live = {}
    with (
        mock.patch.object(LanguageModelPlanner, "memory_use", limited),
        mock.patch.object(Executor, "_backward", counting),
    ):
        return step(num_microbatches=9, **plugin), max(waiting)


@pytest.mark.parametrize(
    ("plugin", "limits", "expected"),
    [
        ({"schedule": "zero_bubble"}, [None, 0, 1, None], [1, 0, 1, 4]),
        ({"schedule": "zero_bubble_v", "num_stages": 2}, [0, None, 2, 1], [0, 0, 1, 1]),
    ],
)
def test_each_stage_defers_what_it_has_room_for_and_the_gradients_stay_exact(plugin, limits, expected, ranks):
    results, most = zip(*ranks(4).run(step_with_little_room, limits, **plugin), strict=True)
    check(results)
    assert list(most) == expected


def test_the_replay_catches_what_gloo_forgives():
    def exchange(first, second, groups):
        """Each rank posts two transfers, given by their targets, and then computes."""
        return [
            [*(("post", n, groups[to], (0, 1), ("to", to)) for n, to in enumerate(targets)), ("compute",)]
            for targets in (first, second)
        ]

    replay(exchange([1, 0], [1, 0], groups="ab"))
    with pytest.raises(AssertionError, match="launches are serial"):
        replay(exchange([1, 0], [0, 1], groups="ab"))
    with pytest.raises(AssertionError, match="disagree"):
        replay(exchange([1, 0], [0, 1], groups="aa"))
    with pytest.raises(AssertionError, match="deadlock"):
        replay(exchange([0], [1], groups="ab"))


def buckets_before_the_last_gradient(schedule):
    stage, _ = stage_and_whole(accelerator_for(num_stages=1, num_microbatches=2, schedule=schedule))
    sent_early, send_the_rest = [], gradient_sync.GradientSync.send_the_rest

    def count(sync):
        sent_early.append(len(sync._works))
        send_the_rest(sync)

    with (
        mock.patch.object(gradient_sync.GradientSync, "send_the_rest", count),
        mock.patch.object(gradient_sync, "BUCKET_BYTES", 20_000),
    ):
        stage(**ragged_batch())
    return sent_early


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_buckets_leave_during_the_last_backward(schedule, ranks):
    assert all(sent > 4 for [sent] in ranks(2).run(buckets_before_the_last_gradient, schedule))


def frozen_and_checkpointed_step(schedule):
    accelerator = accelerator_for(schedule=schedule, num_microbatches=4, num_stages=2)
    stage, whole = accelerator.prepare(with_lora()), with_lora()
    stage.train().gradient_checkpointing_enable()
    assert_same_step(stage, whole, ragged_batch())


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble", "zero_bubble_v"])
def test_adapters_match_under_transformers_own_checkpointing(schedule, ranks):
    ranks(4).run(frozen_and_checkpointed_step, schedule)


def arithmetic(schedule, recompute, lora):
    accelerator = accelerator_for(schedule=schedule, num_microbatches=4, recompute=recompute)
    stage = accelerator.prepare(with_lora() if lora else tiny_model())
    with FlopCounterMode(display=False) as counter:
        stage(**ragged_batch())
    return counter.get_total_flops()


@pytest.mark.parametrize(("recompute", "lora"), [("none", False), ("layer", False), ("layer", True)])
def test_the_split_backward_costs_no_more_arithmetic(recompute, lora, ranks):
    assert ranks(2).run(arithmetic, "zero_bubble", recompute, lora) == ranks(2).run(arithmetic, "1f1b", recompute, lora)


def gradients_under_dropout(schedule):
    stage, _ = stage_and_whole(accelerator_for(schedule=schedule, num_microbatches=4), attention_dropout=0.3)
    stage.train()(**ragged_batch()).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in stage.parameters()]).numpy()


def test_dropout_does_not_depend_on_the_schedule(ranks):
    expected = ranks(2).run(gradients_under_dropout, "1f1b")
    for schedule in ("gpipe", "zero_bubble"):
        torch.testing.assert_close(ranks(2).run(gradients_under_dropout, schedule), expected)


def sharded_loader():
    accelerator = accelerator_for(num_stages=2)
    model = accelerator.prepare(tiny_model(seed=accelerator.process_index))
    numbered = [{**row, "number": number} for number, row in enumerate(rows(10))]
    loader = accelerator.prepare(DataLoader(numbered, batch_size=2, collate_fn=default_data_collator))
    own, tensors, objects = [], [], []
    for batch in loader:
        own += batch["number"].tolist()
        tensors += accelerator.gather_for_metrics(batch["number"]).tolist()
        objects += accelerator.gather_for_metrics([str(number) for number in batch["number"].tolist()])
    assert tensors == list(map(int, objects)) == list(range(10))
    index = torch.tensor(accelerator.pipeline_index + 1)
    assert (accelerator.reduce(index), accelerator.reduce(index, "mean")) == (3, 1.5)
    return own, sum(parameter.sum().item() for parameter in model.parameters())


def test_equal_replicas_share_out_the_loader_and_start_alike(ranks):
    (rows_0, sum_0), (rows_1, sum_1), (rows_2, sum_2), (rows_3, sum_3) = ranks(4).run(sharded_loader)
    assert rows_0 == rows_2 == [0, 1, 4, 5, 8, 9] and rows_1 == rows_3 == [2, 3, 6, 7, 0, 1]
    assert sum_0 == sum_1 and sum_2 == sum_3


def plan_again(folder, first, second):
    accelerator = accelerator_for(**first)
    accelerator.save_model(accelerator.prepare(tiny_model(num_hidden_layers=8)), folder)
    again = accelerator_for(partition=folder / "plan.json", **second).load_model(folder)
    return [(len(stage.modules), stage.replicas) for stage in Pipeline.of(again).plan.stages]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"replicas": [3, 1], "partition": [6, 2]}, {}, [(7, 3), (4, 1)]),
        ({"num_stages": 2, "schedule": "interleaved"}, {"schedule": "interleaved"}, [(3, 2), (2, 2), (2, 2), (4, 2)]),
        ({"partition": [1.5, 0.5, 5.5, 0.5]}, {}, [(3, 1), (1, 1), (6, 1), (3, 1)]),
        ({"num_stages": 2, "partition": [6, 2]}, {"schedule": "zero_bubble_v"}, [(4, 2), (1, 2), (1, 2), (5, 2)]),
    ],
)
def test_a_saved_plan_brings_back_its_replicas_and_chunks(first, second, expected, ranks, tmp_path):
    assert ranks(4).run(plan_again, tmp_path, first, second) == [expected] * 4


def impossible_combinations():
    for plugin, nearest in [
        ({"num_stages": 3}, r"--num_processes 3, or set flashpipe.replicas to \[2, 1, 1\]"),
        ({"replicas": [2, 1]}, "--num_processes 3"),
        ({"replicas": [3, 1], "schedule": "zero_bubble"}, "Use the 1f1b schedule"),
        ({"schedule": "pipedream_2bw", "num_microbatches": 3}, "Set it to 4 or more, or use the pipedream schedule"),
        ({"schedule": "zero_bubble_v"}, "Use the zero_bubble schedule"),
        ({"schedule": "interleaved", "num_stages": 2, "num_chunks": 3}, "num_chunks to 2"),
        ({"schedule": "zero_bubble_v", "num_stages": 2, "partition": [1, 1.5, 1.5, 1]}, "to the end of a layer"),
        ({"schedule": "pipedream", "accelerate": {"gradient_accumulation_steps": 2}}, "Multiply the batch size"),
    ]:
        with pytest.raises(FlashPipeError, match=nearest):
            accelerator_for(**plugin).prepare(tiny_model())


def test_a_combination_that_cannot_work_is_refused_with_the_nearest_that_can(ranks):
    ranks(4).run(impossible_combinations)
