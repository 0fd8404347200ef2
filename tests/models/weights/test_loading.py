import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, T5Config

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.models.weights.loading import Pretrained
from tests.tiny import LAYERS, assert_same_weights, tiny_config, tiny_model

CPU = torch.device("cpu")


def load_stage(folder, span=range(LAYERS), **options):
    checkpoint = Pretrained(folder, **options)
    model = checkpoint.empty_model()
    assert all(parameter.is_meta for parameter in model.parameters())
    keep_only(model, Family.of(model).modules(span))
    checkpoint.load_into(model, CPU)
    return model


@pytest.mark.parametrize(
    ("tied", "expected"),
    [
        (False, {"model.layers.4", "model.norm", "lm_head"}),
        (True, {"model.layers.4", "model.norm", "model.embed_tokens"}),
    ],
)
def test_a_stage_reads_its_own_tensors_only(tied, expected, checkpoints, monkeypatch):
    read, original = [], Pretrained._read
    monkeypatch.setattr(
        Pretrained, "_read", lambda self, file, name, *rest: read.append(name) or original(self, file, name, *rest)
    )
    model = load_stage(checkpoints[tied], range(4, 5))
    assert sorted(read) == sorted(dict(model.named_parameters()))
    assert {".".join(name.split(".")[:3]).removesuffix(".weight") for name in read} == expected
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(checkpoints[tied]), tolerance=0)


def test_a_tensor_is_read_in_blocks_of_rows(checkpoints, monkeypatch):
    monkeypatch.setattr("hf_flashpipe.models.weights.loading._VALUES_PER_READ", 1000)
    checkpoint = Pretrained(checkpoints[False])
    model = checkpoint.empty_model()
    checkpoint.load_into(model, torch.device("cpu"))
    expected = tiny_model().state_dict()
    assert all(torch.equal(tensor, expected[name]) for name, tensor in model.state_dict().items())


def test_keywords_set_the_dtype_and_the_config(tmp_path, checkpoints):
    AutoModelForCausalLM.from_pretrained(checkpoints[True], dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert load_stage(tmp_path).dtype == torch.float32
    model = load_stage(tmp_path, dtype="auto", attention_dropout=0.25, trust_remote_code=False)
    assert (model.dtype, model.config.attention_dropout) == (torch.bfloat16, 0.25)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    with pytest.raises(FlashPipeError, match="can't honour device_map"):
        Pretrained(tmp_path, device_map="auto")
    with pytest.warns(UserWarning, match="not sdpa"):
        Pretrained(tmp_path, attn_implementation="sdpa")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (T5Config(), "model_type t5.*causal language models"),
        (tiny_config(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (tiny_config(quantization_config={"quant_method": "gptq"}), "quantized with gptq"),
    ],
    ids=["t5", "classifier", "quantized"],
)
def test_a_model_that_cannot_be_cut_exactly_is_refused_from_its_config(config, message, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(FlashPipeError, match=message):
        Pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "no tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight is \(3,\)"),
        ({"lm_head.weight": torch.ones(104, 32)}, "weights differ"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(change, message, checkpoints, tmp_path):
    shutil.copy(checkpoints[True] / "config.json", tmp_path)
    tensors = {**load_file(checkpoints[True] / "model.safetensors"), **change}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "model.safetensors")
    with pytest.raises(FlashPipeError, match=message):
        load_stage(tmp_path)


def test_missing_and_damaged_files_are_named(checkpoints, tmp_path):
    with pytest.raises(FlashPipeError, match=r"Can't read the model .*absent"):
        Pretrained(tmp_path / "absent")
    with pytest.raises(FlashPipeError, match=r"config\.json"):
        Pretrained(tmp_path)
    shutil.copy(checkpoints[False] / "config.json", tmp_path)
    with pytest.raises(FlashPipeError, match=r"neither model\.safetensors"):
        load_stage(tmp_path)
    shutil.copy(checkpoints[False] / "model.safetensors.index.json", tmp_path)
    with pytest.raises(FlashPipeError, match=r"lacks model-0000\d-of-00004"):
        load_stage(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((checkpoints[True] / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(FlashPipeError, match="damaged"):
        load_stage(tmp_path)


def test_auto_is_the_dtype_of_the_weights_where_the_config_names_none(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    tiny_config().to_json_file(tmp_path / "config.json")
    assert (
        Pretrained(tmp_path, dtype="auto").dtype
        == AutoModelForCausalLM.from_pretrained(tmp_path).dtype
        == torch.bfloat16
    )
