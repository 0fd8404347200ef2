"""A cached profile goes when it is found wrong. The clocks here tick at a set rate, so nothing is really timed."""

import itertools
import os
from unittest import mock

import pytest
from transformers import TrainingArguments

from hf_flashpipe import FlashPipeTrainer
from hf_flashpipe.pipeline.profiling.model import ModelProfiler
from tests.ranks import Ranks
from tests.tiny import tiny_model

ROWS = [{"input_ids": list(range(3, 19)), "labels": list(range(3, 19))}] * 4


@pytest.fixture(scope="module")
def doubting():
    with Ranks(2) as ranks:  # the shared ones trust their cached profiles
        yield ranks


def trainer_on(folder, ms_a_tick):
    """And whether it profiled the model."""
    ticks, args = itertools.count(step=ms_a_tick), TrainingArguments(folder / "out", max_steps=3, disable_tqdm=True)
    with (
        mock.patch.dict(os.environ, FLASHPIPE_CACHE=str(folder)),
        mock.patch("hf_flashpipe.pipeline.profiling.chunk.now_ms", lambda _: next(ticks)),
        mock.patch.object(ModelProfiler, "measure", autospec=True, side_effect=ModelProfiler.measure) as measure,
    ):
        args.per_device_train_batch_size = len(ROWS)
        return FlashPipeTrainer(tiny_model(num_hidden_layers=2), args, train_dataset=ROWS), measure.called


def starts(folder, ms_a_tick):
    return [trainer_on(folder, ms)[1] for ms in ms_a_tick]


def test_a_probe_drops_a_profile_from_a_busy_machine_but_not_for_noise(doubting, tmp_path):
    assert doubting.run(starts, tmp_path, [2, 2.2, 1, 0.9]) == [[True, False, True, False]] * 2


def runs(folder, over_the_plan):
    profiled = []
    for factor in over_the_plan:
        trainer, did_profile = trainer_on(folder, 1)
        profiled.append(did_profile)
        ticks = itertools.count(step=factor * trainer.pipeline.plan.step_seconds)
        with mock.patch("hf_flashpipe.integrations.trainer.timing.time", perf_counter=ticks.__next__):
            trainer.train()
    return profiled


def test_a_run_that_is_far_from_its_plan_drops_the_profile(doubting, tmp_path):
    assert doubting.run(runs, tmp_path, [1.1, 0.5, 1]) == [[True, False, True]] * 2
