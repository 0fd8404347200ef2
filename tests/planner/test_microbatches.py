import random

import pytest

from hf_flashpipe import FlashPipePlugin
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.planner.microbatches import balance
from tests.tiny import empty_model, tiny_config


def test_costs_differ_by_less_than_any_document_that_could_move():
    draw = random.Random(0)
    for _ in range(100):
        costs = [draw.randint(1, 900) ** 1.5 for _ in range(draw.randint(1, 40))]
        members = balance(costs, draw.randint(1, len(costs)))
        assert all(members) and sorted(index for indices in members for index in indices) == [*range(len(costs))]
        shares = [[costs[index] for index in indices] for indices in members]
        assert all(sum(own) - min(own) <= min(map(sum, shares)) + 1e-9 for own in shares)


def test_a_long_document_counts_for_more_than_its_tokens():
    lengths = [1000, *[100] * 20]
    assert list(map(len, balance(lengths, 2))) == [6, 15]
    assert list(
        map(len, balance(list(map(shape_of(empty_model(tiny_config())).slicer(on_cpu=True).cost, lengths)), 2))
    ) == [1, 20]


@pytest.mark.parametrize(
    ("requested", "documents", "tokens", "stages", "expected"),
    [(3, 16, 100, 4, 3), (8, 5, 100, 2, 5), ("auto", 16, 2304, 2, 6), ("auto", 16, 9, 1, 1), ("auto", 99, 9000, 1, 3)],
)
def test_the_number_of_micro_batches(requested, documents, tokens, stages, expected):
    settings = Settings.resolve(FlashPipePlugin(num_microbatches=requested), stages)
    assert settings.count_microbatches(documents, tokens, on_cpu=True) == expected
