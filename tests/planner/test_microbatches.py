import random

import pytest

from hf_flashpipe.planner.microbatches import count_microbatches, deal_documents


def test_costs_differ_by_less_than_any_document_that_could_move():
    draw = random.Random(0)
    for _ in range(100):
        lengths = [draw.randint(1, 900) for _ in range(draw.randint(1, 40))]
        dealt = deal_documents(lengths, draw.randint(1, len(lengths)), quadratic=1e-3)
        assert all(dealt) and sorted(index for indices in dealt for index in indices) == [*range(len(lengths))]
        costs = [[lengths[index] + 1e-3 * lengths[index] ** 2 for index in indices] for indices in dealt]
        assert all(sum(own) - min(own) <= min(map(sum, costs)) + 1e-9 for own in costs)


def test_a_long_document_counts_for_more_than_its_tokens():
    lengths = [1000, *[100] * 20]
    assert [len(indices) for indices in deal_documents(lengths, 2, quadratic=0)] == [6, 15]
    assert [len(indices) for indices in deal_documents(lengths, 2, quadratic=1.25e-3)] == [1, 20]


@pytest.mark.parametrize(
    ("requested", "documents", "tokens", "stages", "expected"),
    [(3, 16, 100, 4, 3), (8, 5, 100, 2, 5), ("auto", 16, 2304, 2, 6), ("auto", 16, 9, 1, 1), ("auto", 99, 9000, 1, 3)],
)
def test_the_number_of_micro_batches(requested, documents, tokens, stages, expected):
    assert count_microbatches(requested, documents=documents, tokens=tokens, stages=stages, on_cpu=True) == expected
