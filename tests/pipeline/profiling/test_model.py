import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.pipeline.profiling import model as profiling
from hf_flashpipe.pipeline.profiling.model import ModelProfiler
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import DEVICES
from hf_flashpipe.planner.profile import Workload
from tests.tiny import accepted, empty_model, tiny_config, tiny_model

CPU, WORKLOAD = torch.device("cpu"), Workload(4, 32, 0.5)


@pytest.fixture(autouse=True)
def one_thread():
    """Thousands of tiny operations: on a busy machine, threads would spend seconds waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_head_is_timed_beside_a_layer_and_the_weights_and_random_state_are_kept(monkeypatch):
    held, earlier, stock = [], [], profiling.measure_in_turns

    def observed(profilers, microbatches):
        assert not any(parameter.numel() for parameter in earlier)
        earlier.extend(parameter for profiler in profilers for parameter in profiler.parameters)
        names = (name for profiler in profilers for name in profiler.module.state_dict())
        held.append({".".join(name.split(".")[:3]).removesuffix(".weight") for name in names})
        return stock(profilers, microbatches)

    monkeypatch.setattr(profiling, "measure_in_turns", observed)
    model = tiny_model("qwen2", use_sliding_window=True, max_window_layers=4)
    weights, state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    profile = ModelProfiler(accepted(model), WORKLOAD, CPU).measure()

    together = {"model.layers.0", "model.layers.1", "lm_head"}
    assert held == [together, {"model.layers.4"}, {"model.embed_tokens"}, {"model.norm"}]
    assert (profile.tokens, profile.longer[0].tokens) == (32, 96)
    assert all(0 < layer.weight_backward_ms < layer.backward_ms for layer in profile.layers)
    assert profile.layers[0].forward_ms == profile.layers[3].forward_ms != profile.layers[4].forward_ms
    assert torch.equal(torch.get_rng_state(), state) and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "dtype", "autocast", "rank"),
    [
        ("llama", torch.float32, None, None),
        ("qwen2", torch.float32, torch.bfloat16, None),
        ("qwen3", torch.float32, torch.bfloat16, None),
        ("gemma2", torch.float32, None, None),
        ("gemma3_text", torch.float32, torch.bfloat16, None),
        ("phi3", torch.float32, torch.bfloat16, None),
        ("mistral", torch.float32, None, 2),
        ("llama", torch.bfloat16, torch.bfloat16, 2),
    ],
)
@pytest.mark.sample(4)
def test_the_estimate_has_the_sizes_that_are_measured(family, dtype, autocast, rank, monkeypatch):
    monkeypatch.setattr("hf_flashpipe.pipeline.profiling.chunk._LEAST_REPEATS", 1)  # only sizes are compared
    monkeypatch.setattr("hf_flashpipe.pipeline.profiling.chunk._MOST_MS", 0)
    config = tiny_config(family, hidden_size=64, intermediate_size=224, head_dim=16, vocab_size=2000)
    model, workload = empty_model(config, dtype), Workload(1, 128)
    if rank:
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear")).get_base_model()
    measured = ModelProfiler(model, workload, CPU, autocast).measure().at(128)
    method = Method(dtype.itemsize, (autocast or dtype).itemsize, rank, triton_loss=False)
    estimate = estimate_profile(shape_of(model), method, DEVICES["a100-40gb"], workload).at(128)

    for ours, real in zip(estimate.parts(), measured.parts(), strict=True):
        assert (ours.name, ours.parameter_bytes, ours.trained) == (real.name, real.parameter_bytes, real.trained)
        assert ours.output_bytes == real.output_bytes
    for name in ("saved_bytes", "selectively_saved", "deferred_bytes", "cast_bytes"):
        assert getattr(estimate.layers[0], name) == pytest.approx(getattr(measured.layers[0], name), rel=0.05), name
    assert estimate.head[1].working_bytes == pytest.approx(measured.head[1].working_bytes, rel=0.05)
    assert max(profile.embedding[0].working_bytes for profile in (estimate, measured)) <= 3 * 128 * 64 * 4  # no table
    assert estimate.cast_ratio == measured.cast_ratio


def test_the_description_changes_with_all_that_the_profile_depends_on():
    def describe(model=None, workload=WORKLOAD, **options):
        return repr(ModelProfiler(accepted(model or tiny_model()), workload, CPU, **options).describe())

    partly_frozen = tiny_model()
    partly_frozen.model.layers[2].requires_grad_(False)
    others = [
        describe(tiny_model(intermediate_size=56)),
        describe(tiny_model(attention_dropout=0.1)),
        describe(tiny_model(tie_word_embeddings=True)),
        describe(tiny_model().bfloat16()),
        describe(partly_frozen),
        describe(workload=Workload(4, 33, 0.5)),
        describe(workload=Workload(4, 32, 0.9)),
        describe(autocast_dtype=torch.bfloat16),
        describe(compiling={}),
    ]
    assert describe() == describe(tiny_model(seed=1)) and len({describe(), *others}) == 1 + len(others)


def test_the_halves_of_a_layer_are_measured_as_they_are_estimated():
    model = empty_model(tiny_config(hidden_size=64, intermediate_size=224, head_dim=16))
    measured = ModelProfiler(model, WORKLOAD, CPU, with_halves=True).measure().layers[2]
    estimated = estimate_profile(shape_of(model), Method(4, 4), DEVICES["a100-40gb"], WORKLOAD).at(32).layers[2]
    assert [half.name for half in measured.halves] == ["model.layers.2.self_attn", "model.layers.2.mlp"]
    for ours, theirs in zip(measured.halves, estimated.halves, strict=True):
        assert (ours.name, ours.parameter_bytes) == (theirs.name, theirs.parameter_bytes)
        assert (ours.saved, ours.deferred_bytes) == pytest.approx((theirs.saved, theirs.deferred_bytes), rel=0.1)
