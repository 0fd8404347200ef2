"""Sweeps that `make test` samples and `make test-exhaustive` finishes."""

import itertools

import pytest


def sampled(cases, sample):
    assert all(case in cases for case in sample)
    return [case if case in sample else pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def crossed(values, cases, each=1):
    """Every value with every case. The sample has `each` values for each case, taken in turn."""
    turns = itertools.cycle(values)
    sample = [(next(turns), *case) for case in cases for _ in range(each)]
    return sampled([(value, *case) for value in values for case in cases], sample)
