import itertools
import random

import pytest
import torch
from torch.profiler import profile

from hf_flashpipe import FlashPipeError, flash_attention
from hf_flashpipe.kernels import ops
from hf_flashpipe.kernels.backends.blocks import STRIP, cut_blocks
from hf_flashpipe.kernels.backends.choice import choose_backend
from hf_flashpipe.kernels.mask import build_mask
from hf_flashpipe.kernels.reference import output_and_gradients, plain_attention
from tests.kernels.reference import (
    DEVICE,
    assert_exact,
    documents,
    needs_triton,
    random_inputs,
)
from tests.sweeps import sampled

PADDED = documents([(-1, 70), (0, 90)], [(0, 45), (-1, 115)])
PACKED = documents([(0, 1), (1, 100), (4, 33), (5, 26)], [(0, 160)])
HOLES = documents([(0, 10), (-1, 80), (0, 40), (-1, 3), (1, 27)], [(-1, 160)])
SINKS = torch.tensor([2.5, -1.0], device=DEVICE)

CASES = {
    "one token": ({"queries": 1}, {"causal": True}),
    "full": ({"queries": 131}, {}),
    "causal": ({"queries": 300, "heads": 1}, {"causal": True}),
    "grouped heads": ({"queries": 70, "batch": 2, "heads": 6, "key_heads": 2}, {"causal": True}),
    "decoding": ({"queries": 1, "keys": 150}, {"causal": True}),
    "long cache": ({"queries": 3, "keys": 900, "heads": 4}, {"causal": True, "window": 700, "softcap": 9.0}),
    "decoding padded": (
        {"queries": 2, "keys": 640, "batch": 2},
        {"causal": True, "document_ids": HOLES.repeat_interleave(4, 1)},
    ),
    "fewer queries": ({"queries": 37, "keys": 200}, {"causal": True}),
    "more queries": ({"queries": 90, "keys": 20}, {"causal": True}),
    "cross": ({"queries": 50, "keys": 97}, {}),
    "padded": ({"queries": 160, "batch": 2}, {"causal": True, "document_ids": PADDED}),
    "padded full": ({"queries": 160, "batch": 2}, {"document_ids": PADDED}),
    "packed": ({"queries": 160, "batch": 2}, {"causal": True, "document_ids": PACKED}),
    "packed cache": ({"queries": 40, "keys": 160, "batch": 2}, {"causal": True, "document_ids": PACKED}),
    "holes": ({"queries": 160, "batch": 2}, {"causal": True, "window": 100, "document_ids": HOLES}),
    "window": ({"queries": 330, "heads": 1}, {"causal": True, "window": 70}),
    "cap and scale": ({"queries": 70}, {"causal": True, "softcap": 2.0, "scale": 0.7}),
    "negative scale": ({"queries": 40}, {"causal": True, "scale": -0.3}),
    "zero scale": ({"queries": 40}, {"causal": True, "scale": 0.0}),
    "narrow values": ({"queries": 70, "dim": 24, "value_dim": 16}, {"causal": True}),
    "wide values": ({"queries": 40, "dim": 8, "value_dim": 16}, {}),
    "sinks": ({"queries": 160, "batch": 2}, {"causal": True, "window": 30, "document_ids": PADDED, "sinks": SINKS}),
    "decoding with sinks": ({"queries": 1, "keys": 700}, {"causal": True, "sinks": SINKS + 4}),
    "dim 8": ({"queries": 40, "dim": 8}, {"causal": True}),
    "dim 80": ({"queries": 70, "dim": 80}, {}),
    "dim 96": ({"queries": 270, "heads": 1, "dim": 96}, {"causal": True}),
    "dim 256": ({"queries": 40, "dim": 256}, {"causal": True}),
}
KERNELS = ["torch", "triton split", "triton atomic"]
GRID = list(itertools.product(CASES, [torch.float32, torch.float16, torch.bfloat16], KERNELS))
# The two share their forward, and the atomic backward is most of the split one.
QUICK = [case for case in GRID if case[1:] == (torch.float32, "triton atomic") or case[2] == "torch"]
QUICK += [case for case in GRID if case[0] in ("packed", "long cache", "cap and scale") and case not in QUICK]


@pytest.fixture(params=KERNELS)
def backend(request, monkeypatch):
    name, _, backward = request.param.partition(" ")
    pytest.importorskip(name)
    monkeypatch.setenv("FLASHPIPE_BACKWARD", backward)
    return name


@pytest.mark.parametrize(("case", "dtype", "backend"), sampled(GRID, QUICK), indirect=["backend"], ids=str)
def test_output_and_gradients_match_float64(case, dtype, backend, true_bfloat16):
    shape, options = CASES[case]
    inputs = random_inputs(**shape, dtype=dtype)
    assert_exact(output_and_gradients(flash_attention, inputs, backend=backend, **options), inputs, **options)
    assert (backend, dtype) != ("triton", torch.bfloat16) or true_bfloat16()


def test_the_gradient_of_the_sinks_matches_float64_whatever_the_padding_holds(backend):
    inputs, options = random_inputs(160, batch=2), {"causal": True, "document_ids": PADDED}
    *poisoned, output_grad = (t.masked_fill((PADDED < 0).to(DEVICE)[:, None, :, None], torch.nan) for t in inputs)
    ours, exact = SINKS.clone().requires_grad_(), SINKS.double().requires_grad_()
    flash_attention(*poisoned, sinks=ours, backend=backend, **options).backward(output_grad)
    plain_attention(*(t.double() for t in inputs[:3]), sinks=exact, **options).backward(inputs[3].double())
    torch.testing.assert_close(ours.grad, exact.grad.float(), rtol=1e-5, atol=1e-5)
    with pytest.raises(FlashPipeError, match=r"sinks has the shape \(1,\)"):
        flash_attention(*inputs[:3], sinks=SINKS[:1])


@needs_triton
def test_the_interpreter_as_users_have_it_gives_right_bfloat16_results():
    inputs = random_inputs(70, dtype=torch.bfloat16)
    assert_exact(output_and_gradients(flash_attention, inputs, backend="triton", causal=True), inputs, causal=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(18)
def test_random_masks_match_float64(seed, backend):
    draw = random.Random(seed)
    runs = [(draw.choice([-1, index // 2]), draw.randint(1, 45)) for index in range(draw.randint(1, 6))]
    ids, causal = documents(runs), draw.random() < 0.7
    options = {"causal": causal, "document_ids": ids, "window": draw.choice([None, 1, 9, 40]) if causal else None}
    inputs = random_inputs(draw.choice([ids.shape[1], draw.randint(1, ids.shape[1])]), ids.shape[1], seed=seed)
    assert_exact(output_and_gradients(flash_attention, inputs, backend=backend, **options), inputs, **options)


def test_any_strides_give_the_same_result(backend):
    inputs = random_inputs(40, batch=2)
    query, key, value, _ = inputs
    inputs[3] = torch.ones((), device=DEVICE).expand(query.shape)
    strided = [query.mT.contiguous().mT, key.repeat(1, 1, 1, 2)[..., :16], value.repeat_interleave(2, 3)[..., ::2]]
    results = output_and_gradients(flash_attention, [*strided, inputs[3]], causal=True, backend=backend)
    assert_exact(results, inputs, causal=True)


def test_nan_in_padding_reaches_neither_output_nor_gradients(backend):
    inputs = random_inputs(160, batch=2)
    poisoned = [tensor.masked_fill((HOLES < 0).to(DEVICE)[:, None, :, None], torch.nan) for tensor in inputs]
    results = output_and_gradients(flash_attention, poisoned, causal=True, document_ids=HOLES, backend=backend)
    assert_exact(results, inputs, causal=True, document_ids=HOLES)


def test_the_backward_replays_the_dropout_of_the_forward(backend):
    inputs = random_inputs(64, dim=64, batch=2)
    query, key, value, _ = inputs
    options = {"dropout_p": 0.25, "backend": backend}

    torch.manual_seed(0)  # with the identity for values, the output is the weights themselves
    kept = flash_attention(query, key, torch.eye(64, device=DEVICE).expand_as(value), **options) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept[0, 0], kept[0, 1]) and not torch.equal(kept[0], kept[1])

    torch.manual_seed(0)
    results = output_and_gradients(flash_attention, inputs, **options)
    assert_exact(results, inputs, kept=kept / 0.75)
    assert not torch.equal(flash_attention(query, key, value, **options), results[0])


def test_the_backward_keeps_only_inputs_output_log_sum_exp_and_ranges(backend):
    query, key, value, _ = (tensor.requires_grad_() for tensor in random_inputs(100))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        flash_attention(query, key, value, causal=True, backend=backend)
    assert saved == [query.shape, key.shape, value.shape, query.shape, (1, 2, 100), (1, 2, 100), (1, 2, 100)]


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 300}, {"softcap": 5.0}, {"dropout_p": 0.1}, {"document_ids": documents([(-1, 48), (0, 2000)])}],
    ids=lambda options: next(iter(options), "dense"),
)
def test_the_cpu_path_never_holds_tokens_by_tokens(options):
    inputs = [tensor.cpu() for tensor in random_inputs(2048, heads=1)]
    with profile(record_shapes=True) as profiler:
        output_and_gradients(flash_attention, inputs, causal=True, backend="torch", **options)
    shapes = [shape for event in profiler.events() for shape in event.input_shapes]
    assert max(torch.Size(shape).numel() for shape in shapes if shape and isinstance(shape[0], int)) <= STRIP * 2048


@pytest.mark.parametrize(("tokens", "calls", "share"), [(127, 1, 1), (256, 4, 10 / 16), (512, 8, 36 / 64), (513, 1, 1)])
def test_the_cpu_path_skips_the_hidden_triangle_where_torch_would_not(tokens, calls, share):
    blocks = list(cut_blocks(build_mask(torch.arange(tokens)[None], tokens, causal=True), strips_only=False))
    areas = [(block.queries.stop - block.queries.start) * (block.keys.stop - block.keys.start) for block in blocks]
    assert (len(blocks), sum(areas) / tokens**2) == (calls, share)


def test_the_cpu_path_makes_one_fused_call_per_short_document():
    query, key, value, _ = (tensor.cpu() for tensor in random_inputs(160))
    with profile(record_shapes=True) as profiler:
        flash_attention(query, key, value, causal=True, document_ids=PACKED[:1], backend="torch")
    fused = [event for event in profiler.events() if "flash_attention_for_cpu" in event.name]
    assert [event.input_shapes[0][2] for event in fused] == [1, 100, 33, 26]


def test_autocast_and_float32_queries_give_half_precision():
    query, key, value, _ = random_inputs(20)
    expected = flash_attention(query.bfloat16(), key.bfloat16(), value.bfloat16())
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(flash_attention(query, key, value), expected, rtol=0, atol=0)
    torch.testing.assert_close(flash_attention(query, key, value.bfloat16()), expected, rtol=0, atol=0)


@pytest.mark.sample(1)
def test_it_compiles_as_one_graph(backend):
    inputs, options = random_inputs(160, batch=2), {"causal": True, "document_ids": PADDED}
    compiled = torch.compile(flash_attention, fullgraph=True, backend="aot_eager")
    assert_exact(output_and_gradients(compiled, inputs, backend=backend, **options), inputs, **options)


def test_the_operator_passes_opcheck(backend):
    real = (HOLES[:1, :24] >= 0).to(DEVICE)
    mask = build_mask(torch.arange(24, device=DEVICE)[None], 24, causal=True, real_keys=real, real_queries=real)
    inputs = [tensor.requires_grad_() for tensor in random_inputs(24)[:3]]
    report = torch.library.opcheck(
        ops.attention, (*inputs, *mask, 0.25, None, 0.1, torch.tensor(7, device=DEVICE), backend, SINKS)
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", KERNELS[:2], indirect=True)
def test_the_backward_is_deterministic(backend):
    inputs = random_inputs(300, heads=4, dtype=torch.float16)
    first, second = (output_and_gradients(flash_attention, inputs, causal=True, backend=backend) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_an_unknown_backward_is_refused_before_the_forward(monkeypatch):
    monkeypatch.setenv("FLASHPIPE_BACKWARD", "fused")
    with pytest.raises(FlashPipeError, match=r"FLASHPIPE_BACKWARD is 'fused'.*auto, atomic, split"):
        flash_attention(*random_inputs(4)[:3])


@pytest.mark.parametrize("backend", KERNELS[1:], indirect=True)
@pytest.mark.parametrize(
    "strides", [(2**31 + 64, 0, 16), (0, 2**31 + 64, 16), (0, 16, 2**23), (0, 16, 2**23 + 16)], ids=str
)
def test_offsets_past_2_to_the_31_are_safe(strides, backend):
    """Only the pages that hold a token are ever touched, so on a CPU this takes next to no memory."""
    rows, heads = (2 if stride else 1 for stride in strides[:2])
    inputs = random_inputs(300, batch=rows, heads=heads, key_heads=heads, dtype=torch.float16)
    spread = torch.empty_strided(inputs[1].shape, (*strides, 1), dtype=torch.float16, device=DEVICE).copy_(inputs[1])
    assert spread.untyped_storage().nbytes() > 2**32
    results = output_and_gradients(flash_attention, [inputs[0], spread, *inputs[2:]], causal=True, backend=backend)
    assert_exact(results, inputs, causal=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_launch_goes_to_the_device_of_the_tensors():
    inputs = [tensor.to("cuda:1") for tensor in random_inputs(300)]
    assert_exact(output_and_gradients(flash_attention, inputs, causal=True), inputs, causal=True)


@needs_triton
def test_a_gpu_older_than_ampere_gets_the_torch_path_and_a_warning(monkeypatch):
    monkeypatch.setattr("hf_flashpipe.kernels.triton.backend.INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    with pytest.warns(UserWarning, match="Tesla T4 is older than Ampere"):
        assert choose_backend("auto", torch.device("cuda"), torch.float16, 64) == "torch"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.zeros(1, 3, 4, 16), "value": torch.zeros(1, 3, 4, 16)}, "heads must divide"),
        ({"value": torch.zeros(1, 1, 5, 16)}, "key and value alike"),
        ({"query": torch.zeros(1, 2, 4, 8)}, "agree in batch and dim"),
        ({"query": torch.zeros(1, 2, 0, 16)}, "empty"),
        ({"query": torch.zeros(1, 2, 4, 16).half()}, "one floating type"),
        ({"window": 2}, "needs causal=True"),
        ({"window": 0, "causal": True}, "at least 1"),
        ({"dropout_p": 1.0}, "dropout_p is 1.0"),
        ({"softcap": 0}, "softcap is 0"),
        ({"backend": "cuda"}, "auto, triton, torch"),
        ({"document_ids": torch.tensor([[0, 1, 0, 1]])}, "must ascend"),
        ({"document_ids": torch.tensor([[-2, 0, 0, 0]])}, "must ascend"),
        ({"document_ids": torch.tensor([0, 0, 0, 0])}, r"\(batch, keys\)"),
        ({"document_ids": torch.ones(1, 4, dtype=torch.bool)}, "integers"),
    ],
)
def test_bad_arguments_are_named(change, message):
    query, key, value, _ = (tensor.cpu() for tensor in random_inputs(4))
    with pytest.raises(FlashPipeError, match=message):
        flash_attention(**{"query": query, "key": key, "value": value, **change})


@needs_triton
def test_triton_on_a_cpu_asks_for_the_interpreter(monkeypatch):
    monkeypatch.setattr("hf_flashpipe.kernels.triton.backend.INTERPRETED", False)
    monkeypatch.setenv("FLASHPIPE_BACKEND", "triton")
    with pytest.raises(FlashPipeError, match=r"FLASHPIPE_BACKEND.*TRITON_INTERPRET=1"):
        flash_attention(*(tensor.cpu() for tensor in random_inputs(4)[:3]))
