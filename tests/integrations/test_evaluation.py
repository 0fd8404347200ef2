import math

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from tests.tiny import rows, tiny_model


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(5))


def losses(folder, batch_size, plugin=None):
    """Five rows leave a short last batch."""
    args = TrainingArguments(folder, per_device_eval_batch_size=batch_size, disable_tqdm=True)
    ours = {"flashpipe": FlashPipePlugin(partition="even", **plugin)} if plugin is not None else {}
    trainer = (FlashPipeTrainer if ours else Trainer)(tiny_model(), args, **ours)
    unlabelled = [row | {"labels": torch.full_like(row["labels"], -100)} for row in rows(4)]
    mixed = rows(4) + (unlabelled if ours else [])  # older stock Trainers let one such batch make the mean NaN
    datasets = rows(5), Stream(), mixed, unlabelled
    return [trainer.evaluate(dataset)["eval_loss"] for dataset in datasets]


@pytest.mark.parametrize(
    ("processes", "batch_size", "plugin"), [(2, 4, {}), (3, 4, {"num_stages": 1}), (4, 1, {"num_stages": 2})], ids=str
)
def test_the_loss_is_that_of_the_stock_trainer_in_one_process(processes, batch_size, plugin, ranks, tmp_path):
    [expected] = ranks(1).run(losses, tmp_path, batch_size)
    assert list(map(math.isnan, expected)) == [False, False, False, True]
    for found in ranks(processes).run(losses, tmp_path, batch_size, plugin):
        assert found == pytest.approx(expected, rel=1e-6, nan_ok=True)
