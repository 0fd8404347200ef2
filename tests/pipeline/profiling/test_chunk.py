import pytest
import torch
from torch import nn

from hf_flashpipe.pipeline.profiling import chunk as profiler


class ClockedChunk:
    """A micro-batch is its number of rows. Only a forward moves the clock: a millisecond a row, times `slowness`."""

    head = None

    def __init__(self, slowness):
        self.now, self.slowness = 0.0, slowness

    def empty_output(self, rows):
        return torch.empty(rows)

    def forward(self, rows, *_):
        self.now += rows * self.slowness(self.now)
        return torch.zeros(rows)


@pytest.fixture
def measure(monkeypatch):
    def measure(slowness, uses):
        chunk = ClockedChunk(slowness)
        monkeypatch.setattr(profiler, "now_ms", lambda _: chunk.now)
        layers = profiler.ChunkProfiler(chunk, nn.Identity(), is_first=True, uses=uses).measure([10, 30])
        return [layer.forward_ms for layer in layers], chunk.now

    return measure


@pytest.mark.parametrize(("uses", "timed_ms"), [(1, 80), (200, 2000), (10**6, 10_000)])
def test_a_part_is_timed_for_as_long_as_a_step_runs_it_within_limits(uses, timed_ms, measure):
    assert measure(lambda _: 1, uses) == ([10, 30], 40 + timed_ms)


def test_a_slow_spell_counts_by_its_share_and_alike_for_every_size(measure):
    (small, large), _ = measure(lambda now: 2 if now > 1500 else 1, uses=200)
    assert 11 < small < 12 and large / small == pytest.approx(3, rel=0.03)


def test_one_stall_is_left_out(measure):
    assert measure(lambda now: 50 if now == 400 else 1, uses=200)[0] == [10, 30]


def test_a_slow_spell_leaves_the_ratio_of_chunks_that_take_turns(monkeypatch):
    class Head(ClockedChunk):
        def forward(self, rows, *_):
            layer.forward(8 * rows)
            return torch.zeros(rows)

    layer = ClockedChunk(lambda now: 2 if now > 3000 else 1)
    monkeypatch.setattr(profiler, "now_ms", lambda _: layer.now)
    both = [profiler.ChunkProfiler(chunk, nn.Identity(), True, uses=100) for chunk in (layer, Head(None))]
    [of_layer], [of_head] = profiler.measure_in_turns(both, [10])
    assert of_layer.forward_ms > 12 and of_head.forward_ms / of_layer.forward_ms == pytest.approx(8, rel=0.03)
