"""Where documents are cut, and when the planner cuts them."""

import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.planner.advice import explain_misfit
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.slices import AttentionCost, Slicer, count_pairs
from tests.planner.jobs import job_on, transformer

SLICER = Slicer((AttentionCost(1 / 4000),), least_tokens=100)


def costs_of(sizes, slicer=SLICER):
    return [after - before for before, after in pairwise(map(slicer.cost, accumulate(sizes, initial=0)))]


def test_pairs_are_those_that_the_mask_shows():
    for window in (None, 1, 4, 30):
        assert count_pairs(10, window) == sum(min(query + 1, window or 10) for query in range(10))


def test_later_slices_are_shorter_so_that_all_cost_the_same():
    sizes = SLICER.cut([4096], 512)
    assert sizes[0] > 1.6 * sizes[-2] and max(costs_of(sizes)) < 1.1 * sum(costs_of(sizes)) / len(sizes)


def test_under_a_window_they_stop_shrinking():
    sizes = Slicer((AttentionCost(1 / 400, window=256),)).cut([8192], 512)
    assert len(set(sizes[1:-1])) == 1


@pytest.mark.parametrize("mixes_documents", [True, False])
def test_every_token_is_dealt_once_and_groups_stay_in_one_chain(mixes_documents):
    draw, slicer = random.Random(0), replace(SLICER, mixes_documents=mixes_documents)
    for _ in range(200):
        most, size = draw.choice([1, 2, 7, 100, 1000]), draw.randint(1, 2)
        lengths = [draw.randint(1, draw.choice([1, 9]) * most) for _ in range(size * draw.randint(1, 6))]
        lengths[draw.randrange(len(lengths))] += most
        groups = [list(range(start, start + size)) for start in range(0, len(lengths), size)]
        chains = slicer.deal(lengths, groups, draw.randint(1, 8), most)
        assert sorted(index for chain in chains for index in chain.documents) == list(range(len(lengths)))
        for members, sizes in chains:
            own = [lengths[index] for index in members]
            assert sum(sizes) == sum(own) and min(sizes) > 0
            assert members == [index for first in members[::size] for index in groups[first // size]]
            assert max(sizes if max(own) > most else own) <= most + 2 * (not mixes_documents)
            if len(sizes) > 1 and not mixes_documents:
                assert set(accumulate(own)) <= set(accumulate(sizes)) and sizes.count(1) == own.count(1)


def test_many_short_documents_get_micro_batches_of_about_a_slice_s_size():
    chains = SLICER.deal([2000, *[50] * 40], [[index] for index in range(41)], 1, 500)
    assert [chain.sizes for chain in chains[1:]] == [(500,)] * 4


def test_too_many_slices_are_refused():
    with pytest.raises(FlashPipeError, match=r"limit of 16,384 slices in a step. Set it to 62 or more"):
        SLICER.deal([10**6], [[0]], 1, 2)


def long_job(documents, length, longest=0, window=None, **settings):
    """At 100 tokens a layer saves 20 MB, of which 0.5 are keys and values."""
    attention = {"pair_ms": 1 / 40_000, "pair_backward_ms": 2 / 40_000, "key_bytes": 5000, "key_gradient_bytes": 10_000}
    layers = tuple(replace(layer, **attention, window=window) for layer in transformer().layers)
    job = job_on(4, replace(transformer(), layers=layers, slicer=SLICER), **{"num_microbatches": None, **settings})
    return replace(job, workload=Workload(documents, length, longest_document=longest), chooses_slices=True)


def slice_tokens(job):
    return search(job).predictor.job.slice_tokens


def test_one_long_document_is_sliced_and_fills_the_pipeline():
    sliced, whole = (search(replace(long_job(1, 4096), chooses_slices=choice)) for choice in (True, False))
    assert whole.timeline.bubble == pytest.approx(0.75) and sliced.timeline.bubble < 0.1
    work = [(1 - one.timeline.bubble) * one.step_seconds for one in (sliced, whole)]
    assert work[0] == pytest.approx(work[1])  # no work is wished away


@pytest.mark.parametrize(
    "job",
    [
        long_job(64, 4096),
        long_job(2, 250),
        long_job(1, 4096, num_stages=1, replicas=(4,)),
        long_job(4, 4096, num_microbatches=4),
        long_job(4, 4096, schedule="pipedream"),
    ],
    ids=["many", "short", "one stage", "a count that is given", "no flush"],
)
def test_otherwise_documents_stay_whole(job):
    assert slice_tokens(job) is None


def test_the_longest_document_is_sliced_if_only_it_does_not_fit():
    assert slice_tokens(long_job(64, 200, 4096, memory=3000)) is None
    tight = search(long_job(64, 200, 4096, memory=700))
    assert tight.excess <= 0 and 200 <= tight.predictor.job.slice_tokens < 4096


def test_a_stage_keeps_only_its_input_where_that_of_each_layer_is_too_much():
    roomy, tight = (search(long_job(1, 16384, memory=memory)) for memory in (1800, 1250))
    assert max(roomy.excess, tight.excess) <= 0
    assert not any(fit.whole_stages for fit in roomy.fits) and tight.fits[1].whole_stages


def test_a_window_needs_less_memory():
    jobs = (long_job(1, 16384, window=window, recompute="stage", slice_tokens=512) for window in (None, 128))
    full, windowed = (search(replace(job, chooses_slices=False)).fits[1].memory.activations for job in jobs)
    assert windowed < full / 2


def test_the_advice_names_the_longest_row_that_fits():
    advice = explain_misfit(search(long_job(1, 65536, memory=1250)))
    longest = int(advice.partition("shorten the documents to ")[2].split()[0].replace(",", ""))
    assert (
        search(long_job(1, longest, memory=1250)).excess <= 0 < search(long_job(1, longest + 128, memory=1250)).excess
    )


def test_several_long_rows_fit_where_one_does():
    assert search(long_job(3, 16384, memory=1250)).excess <= 0


def test_it_suggests_slices_where_they_are_off():
    whole = explain_misfit(search(replace(long_job(1, 16384, memory=1250), chooses_slices=False)))
    assert 'set slice_tokens to "auto"; or shorten the documents to' in whole
