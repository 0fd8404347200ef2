import itertools
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, DynamicCache, PaliGemmaConfig, StaticCache
from transformers.masking_utils import create_causal_mask

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models import masks
from tests.kernels.reference import DEVICE
from tests.sweeps import sampled
from tests.tiny import VOCABULARY, assert_same_gradients, tiny_model

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 5},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"sliding_window": 6},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},  # with sinks
}
PADDING = torch.tensor([[1] * 14, [1] * 9 + [0] * 5, [0] * 4 + [1] * 10, [1] * 3 + [0] * 4 + [1] * 7], device=DEVICE)


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    pytest.importorskip(request.param)
    monkeypatch.setenv("FLASHPIPE_BACKEND", request.param)


def every_family(**axes):
    """The interpreter is slow, so `make test` gives it one case, of a family with a window and a cap."""
    cases = list(itertools.product(FAMILIES, ["torch", "triton"], *axes.values()))
    sample = [case for case in cases if case[1] != "triton" or case == ("gemma2", "triton", *cases[0][2:])]
    return pytest.mark.parametrize(("family", "backend", *axes), sampled(cases, sample), indirect=["backend"])


def ours_and_eager(family="llama"):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 16}
    return [
        tiny_model(family, attention=name, **sizes, **FAMILIES[family]).to(DEVICE) for name in ("flashpipe", "eager")
    ]


def token_ids(*shape):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def assert_same_logits_and_gradients(ours, eager, our_logits, eager_logits):
    torch.testing.assert_close(our_logits, eager_logits, rtol=1e-5, atol=1e-5)
    for logits in (our_logits, eager_logits):
        logits.logsumexp(-1).sum().backward()
    assert_same_gradients(ours, eager)


def test_the_first_load_in_a_fresh_process_works_and_imports_no_training_stack(checkpoints):
    program = f"""
import sys
from transformers import AttentionInterface, AutoModelForCausalLM
before = set(sys.modules)
import hf_flashpipe
heavy = ("accelerate", "datasets", "peft", "trl", "matplotlib", "transformers.trainer", "hf_flashpipe.integrations")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
model = AutoModelForCausalLM.from_pretrained({str(checkpoints[True])!r}, attn_implementation="flashpipe")
assert model.config._attn_implementation == "flashpipe"
model(model.dummy_inputs["input_ids"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_set_attn_implementation_switches_and_one_mask_serves_all_layers(checkpoints, monkeypatch):
    built, build_mask = [], masks.build_mask
    monkeypatch.setattr(masks, "build_mask", lambda *args, **kwargs: built.append(1) or build_mask(*args, **kwargs))
    model, input_ids = AutoModelForCausalLM.from_pretrained(checkpoints[False]).to(DEVICE), token_ids(2, 9)
    expected = model(input_ids).logits
    model.set_attn_implementation("flashpipe")
    torch.testing.assert_close(model(input_ids).logits, expected)
    assert len(built) == 1


@every_family()
def test_padded_batches_match_eager(family, backend):
    models, input_ids = ours_and_eager(family), token_ids(*PADDING.shape)
    sees_a_key = PADDING.cumsum(1) > 0  # eager's result is arbitrary for the others
    logits = [model(input_ids, attention_mask=PADDING).logits[sees_a_key] for model in models]
    assert_same_logits_and_gradients(*models, *logits)


@every_family(signal=["positions", "positions and ones", "positions and cache", "cu_seq_lens"])
def test_packed_documents_match_eager_on_each_alone(family, signal, backend):
    (ours, eager), input_ids, lengths = ours_and_eager(family), token_ids(2, 12), [6, 1, 5, 5, 7]  # around the window
    inputs = {"position_ids": torch.cat([torch.arange(length) for length in lengths]).view(2, 12).to(DEVICE)}
    inputs["use_cache"] = signal == "positions and cache"
    if signal == "positions and ones":
        inputs["attention_mask"] = torch.ones_like(input_ids)
    if signal == "cu_seq_lens":  # over the flattened rows, padded with empty sequences
        boundaries = torch.tensor([0, *lengths, 0, 0]).cumsum(0).int().to(DEVICE)
        inputs = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": 7, "max_length_k": 7}
    alone = torch.cat([eager(document[None]).logits[0] for document in input_ids.flatten().split(lengths)])
    assert_same_logits_and_gradients(ours, eager, ours(input_ids, **inputs).logits.flatten(0, 1), alone)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.sample(6)
def test_generate_matches_eager(family, cache, backend):
    padding = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]], device=DEVICE)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options["disable_compile"] = True  # on a GPU a static cache would compile each model
    ours, eager = (
        model.eval().generate(token_ids(2, 4), attention_mask=padding, cache_implementation=cache, **options)
        for model in ours_and_eager(family)
    )
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-5, atol=1e-5)


@every_family(kind=["dynamic", "static"])
@torch.no_grad()
def test_chunked_prefill_with_no_mask_ignores_the_unused_tail_of_the_cache(family, kind, backend):
    (ours, eager), input_ids = ours_and_eager(family), token_ids(1, 13)
    cache = DynamicCache(config=ours.config) if kind == "dynamic" else StaticCache(ours.config, max_cache_len=40)
    logits = []
    for chunk in input_ids.split([3, 2, 7, 1], dim=1):
        logits.append(ours(chunk, past_key_values=cache).logits)
        for layer in cache.layers:
            layer.keys[:, :, cache.get_seq_length() :] = layer.values[:, :, cache.get_seq_length() :] = torch.nan
    torch.testing.assert_close(torch.cat(logits, 1), eager(input_ids).logits, rtol=1e-5, atol=1e-5)


def test_an_encoder_matches_eager(backend):
    outputs = []
    for name in ("flashpipe", "eager"):
        torch.manual_seed(0)
        config = BertConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
        model = AutoModel.from_config(config, attn_implementation=name).to(DEVICE).eval()
        output = model(token_ids(*PADDING.shape), attention_mask=PADDING).last_hidden_state
        output.logsumexp(-1).sum().backward()
        outputs.append([output, {name: parameter.grad for name, parameter in model.encoder.named_parameters()}])
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)


def test_a_4d_mask_is_honoured_with_a_warning():
    (ours, eager), input_ids = ours_and_eager(), token_ids(1, 6)
    bias = torch.randn(1, 1, 6, 6, device=DEVICE)
    with pytest.warns(UserWarning, match="4D"):
        logits = ours(input_ids, attention_mask=bias).logits
    torch.testing.assert_close(logits, eager(input_ids, attention_mask=bias).logits)


def test_what_it_cannot_compute_is_refused_by_name():
    (ours, _), input_ids = ours_and_eager(), token_ids(1, 6)
    with pytest.raises(FlashPipeError, match="attention weights"):
        ours(input_ids, output_attentions=True)
    with pytest.raises(FlashPipeError, match="sinks under a 4D mask"):
        ours(input_ids, s_aux=torch.zeros(2), attention_mask=torch.zeros(1, 1, 6, 6, device=DEVICE))
    with pytest.raises(FlashPipeError, match="continuous batching"):
        ours(input_ids, read_index=[])
    for overlay in ({"or_mask_function": lambda *_: True}, {"block_sequence_ids": torch.zeros(1, 6).long()}):
        with pytest.raises(ValueError, match=r"overlays|mask function"):
            create_causal_mask(ours.config, torch.zeros(1, 6, 16), None, None, **overlay)


def test_a_model_with_another_kind_of_attention_is_refused_and_gets_no_other_kernel():
    with pytest.raises(FlashPipeError, match="BloomForCausalLM"):
        tiny_model("bloom", attention="flashpipe")
    with pytest.raises(FlashPipeError, match="its layers look both ways"), torch.device("meta"):
        AutoModel.from_config(PaliGemmaConfig(), attn_implementation="flashpipe")
    assert tiny_model("gpt_oss", attention="flashpipe", num_local_experts=4).config._attn_implementation == "flashpipe"


def test_a_whole_model_compiles_as_one_graph(backend):
    (ours, eager), input_ids = ours_and_eager("qwen2"), token_ids(*PADDING.shape)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    logits = [model(input_ids, attention_mask=PADDING, use_cache=False).logits for model in (compiled, eager)]
    assert_same_logits_and_gradients(ours, eager, *(each[PADDING.cumsum(1) > 0] for each in logits))


def test_describing_the_mask_never_reads_a_tensor_on_the_host():
    """Meta tensors have no values, so any such read would raise."""
    meta = torch.device("meta")
    padding, positions = torch.ones(2, 9, device=meta).bool(), torch.zeros(2, 5, device=meta).long()
    mask_spec = masks.describe_tokens(
        2, 5, 20, device=meta, q_offset=torch.tensor(4, device=meta), attention_mask=padding, local_size=3
    )
    assert mask_spec.mask(True, positions, None).keys_of_query.shape == (2, 2, 5)
