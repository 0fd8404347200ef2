import json
from collections import Counter
from dataclasses import astuple

import pytest
from transformers import TrainingArguments

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.reports.breakdown import break_down
from hf_flashpipe.trace import Span
from tests.tiny import rows


def test_each_second_is_put_down_to_one_cause():
    first = [
        Span("compute", "F0", 0, 2),
        Span("recompute", "", 2, 4),  # of the whole stage, before the wait
        Span("wait", "B1", 4, 13),
        Span("compute", "B0", 13, 15),
        Span("optimizer", "", 15, 16),
    ]
    last = [
        Span("wait", "F0", 0, 3),
        Span("compute", "F1", 3, 6),
        Span("recompute", "", 6, 8),  # of a layer, inside the backward
        Span("compute", "B1", 6, 11),
        Span("sync", "", 11, 13),
        Span("optimizer", "", 13, 15),
    ]
    # compute, recompute, transfer, imbalance, bubble, optimizer
    assert [astuple(row) for row in break_down([first, last])] == [(4, 2, 2, 3, 4, 1), (6, 2, 3, 0, 3, 2)]


def traced_run(source, target, schedule):
    args = TrainingArguments(target, per_device_train_batch_size=4, max_steps=3, save_strategy="no", disable_tqdm=True)
    plugin = FlashPipePlugin(
        schedule=schedule, num_microbatches=2, partition=[3, 2], recompute="layer", trace_steps=[2]
    )
    FlashPipeTrainer(source, args, train_dataset=rows(), flashpipe=plugin).train()


@pytest.mark.parametrize(("schedule", "passes"), [("1f1b", 2), ("zero_bubble", 3)])
def test_the_trainer_traces_the_step_that_was_asked_for(schedule, passes, ranks, checkpoints, tmp_path):
    ranks(2).run(traced_run, checkpoints[True], tmp_path, schedule)
    [path] = tmp_path.glob("trace-*")
    trace = json.loads(path.read_text())
    assert path.name == "trace-2.json" and trace["format_version"] == 1
    assert "Forward 2, stage 1" in {event["name"] for event in trace["traceEvents"]}
    for rank, layers in enumerate([3, 2]):
        kinds = Counter(event.get("cat") for event in trace["traceEvents"] if event["tid"] == rank)
        assert (kinds["compute"], kinds["recompute"], kinds["optimizer"]) == (2 * passes, 2 * layers, 3)
    assert sum(trace["breakdown"][0].values()) == pytest.approx(sum(trace["breakdown"][1].values()))
