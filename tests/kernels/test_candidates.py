"""Each kernel that a run may choose. Without a card, torch's operators are the stand-in card's."""

import itertools

import pytest
import torch

from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.mask import boundaries_of, build_mask, read_boundaries
from hf_flashpipe.kernels.tiles import SPECIALISED_TILES
from tests.kernels.reference import DEVICE, assert_exact, documents, interpreted, random_inputs

candidates = pytest.importorskip("hf_flashpipe.kernels.candidates")
triton_backend = pytest.importorskip("hf_flashpipe.kernels.triton.backend")
DIM = 24
SCORING = Scoring(DIM**-0.5)
LAYOUTS = {"a row": [[250]], "rows": [[240], [240]], "equal documents": [[230, 230]], "ragged": [[150, 1, 9], [160]]}


def call_on(rows, dtype=torch.float16, dim=DIM):
    ids = documents(*(list(enumerate(row)) for row in rows)).to(DEVICE)
    positions = torch.arange(ids.shape[1], device=DEVICE).expand_as(ids)
    mask = build_mask(positions, ids.shape[1], causal=True, documents=ids)
    mask = mask._replace(boundaries=boundaries_of(list(itertools.chain(*rows))))
    return random_inputs(ids.shape[1], batch=len(rows), dim=dim, dtype=dtype), mask, ids


def results_of(forward, backward, inputs, mask):
    output, log_sum_exp = candidates.CANDIDATES["forward"][forward].run(inputs[:3], mask, SCORING)
    saved = [inputs[3], *inputs[:3], output, log_sum_exp]
    results = [output, *candidates.CANDIDATES["backward"][backward].run(saved, mask, SCORING)]
    # As the operator has promised torch.compile.
    assert log_sum_exp.is_contiguous() and all(result.transpose(1, 2).is_contiguous() for result in results)
    return results


@pytest.mark.usefixtures("card_operators")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_backward_can_follow_any_forward(layout):
    inputs, mask, ids = call_on(LAYOUTS[layout])
    forwards, backwards = (candidates.names_for(one, inputs[0], mask, SCORING) for one in ("forward", "backward"))
    assert "torch flash" in forwards and ("cuDNN" in forwards) == ("cuDNN" in backwards) == (layout != "ragged")
    for forward, backward in zip(itertools.cycle(forwards), [*backwards[1:], backwards[0]]):
        assert_exact(results_of(forward, backward, inputs, mask), inputs, causal=True, document_ids=ids)


@interpreted  # on a card, `make gpu-check` runs it last
@pytest.mark.parametrize(("layout", "choice"), [("a row", 0), ("rows", 1), ("equal documents", 2)])
def test_the_specialised_forward_is_exact_and_a_candidate_once_it_has_a_tile(layout, choice, monkeypatch):
    inputs, mask, ids = call_on(LAYOUTS[layout])
    assert "Triton specialised" not in candidates.names_for("forward", inputs[0], mask, SCORING)
    stock, tile = triton_backend.tiles_for, SPECIALISED_TILES["sm_90"][choice]
    monkeypatch.setattr(triton_backend, "tiles_for", lambda *args: stock(*args)._replace(specialised_forward=tile))
    assert "Triton specialised" in candidates.names_for("forward", inputs[0], mask, SCORING)
    assert_exact(results_of("Triton specialised", "Triton split", inputs, mask), inputs, causal=True, document_ids=ids)


@pytest.mark.parametrize(
    ("name", "layout"), [("cuDNN", "rows"), ("cuDNN", "equal documents"), *(("torch flash", one) for one in LAYOUTS)]
)
def test_torch_s_own_operators_take_our_arguments(name, layout):
    inputs, mask, _ = call_on(LAYOUTS[layout], torch.bfloat16, dim=64)
    (query, key, value, output_grad), mask = (tensor.to("meta") for tensor in inputs), mask.to(torch.device("meta"))
    results = candidates.CANDIDATES["forward"][name].run([query, key, value], mask, SCORING)
    grads = candidates.CANDIDATES["backward"][name].run([output_grad, query, key, value, *results], mask, SCORING)
    shapes = [query.shape, query.shape[:3], query.shape, key.shape, key.shape]
    assert [tensor.shape for tensor in (*results, *grads)] == shapes


def test_a_call_goes_only_to_kernels_that_can_compute_it():
    def takers(rows=((256,),), scoring=SCORING, dtype=torch.bfloat16, dim=16, **mask):
        inputs, whole, _ = call_on(rows, dtype, dim)
        return set(candidates.names_for("backward", inputs[0], whole._replace(**mask), scoring))

    ours = {"Triton split", "Triton atomic"}
    assert takers() == ours | {"cuDNN", "torch flash"}
    assert takers([[200]]) == ours | {"torch flash"}  # cuDNN would be given a quarter more
    assert takers(dim=20) == ours | {"cuDNN"}
    assert takers(boundaries=None) == takers(dtype=torch.float32) == ours
    assert takers(scoring=Scoring(0.3, softcap=5.0)) == takers(scoring=Scoring(0.3, None, 0.1, torch.tensor(1))) == ours
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert takers() == ours


def test_boundaries_are_read_only_from_a_mask_of_causal_documents():
    _, mask, ids = call_on(LAYOUTS["ragged"])
    assert torch.equal(read_boundaries(mask), mask.boundaries)
    positions, real = torch.arange(160, device=DEVICE).expand(2, -1), ids != 1
    for other in ({"causal": False}, {"window": 159}, {"real_keys": real}, {"real_keys": positions < 159}):
        assert read_boundaries(build_mask(positions, 160, **{"causal": True, "documents": ids} | other)) is None
