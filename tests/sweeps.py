"""Sweeps that `make test` samples and `make test-exhaustive` finishes."""

import pytest


def sampled(cases, sample):
    assert set(sample) <= set(cases)
    return [case if case in sample else pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]
