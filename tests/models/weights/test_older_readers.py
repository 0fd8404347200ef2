import json
from unittest import mock

import pytest
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_flashpipe.models.weights.inheritance import save_tokenizer
from hf_flashpipe.models.weights.older_readers import widen_config
from tests.tiny import tiny_tokenizer

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 1024}
GEMMA_3 = {"rope_theta": 1e6, "rope_local_base_freq": 2e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def saved_again(folder, stored):
    (folder / "config.json").write_text(json.dumps(stored))
    (config := AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    widen_config(folder / "config.json", config, stored)
    assert getattr(AutoConfig.from_pretrained(folder), "rope_parameters", 0) == getattr(config, "rope_parameters", 0)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "stored",
    [
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA_3, "torch_dtype": "bfloat16"},
        {"model_type": "qwen3_moe", "rope_theta": 1e6, "num_experts": 16},
        {"model_type": "phi", "partial_rotary_factor": 0.4},
        {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 50_000},
        {"model_type": "gemma3_text", "sliding_window_pattern": 3, **GEMMA_3},
        {"model_type": "gemma3", "text_config": GEMMA_3},
    ],
    ids=lambda stored: stored["model_type"],
)
def test_a_config_keeps_the_keys_that_transformers_4_reads(stored, tmp_path):
    saved = saved_again(tmp_path, stored)
    if "text_config" in stored:
        saved, stored = saved["text_config"], stored["text_config"]
    assert {key: saved.get(key) for key in stored} == stored


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_no_family_s_config_is_changed_by_them(family, tmp_path):
    try:
        AutoConfig.for_model(family)
    except Exception:
        pytest.skip("it has no default config")
    saved = saved_again(tmp_path, {"model_type": family})
    if theta := (saved.get("rope_parameters") or {}).get("rope_theta"):
        assert saved["rope_theta"] == theta


def test_a_tokenizer_is_saved_in_a_form_that_both_versions_read(tmp_path):
    (tokenizer := tiny_tokenizer()).add_special_tokens({"extra_special_tokens": ["<a>"]})
    save_tokenizer(tokenizer, tmp_path)
    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in saved
    assert AutoTokenizer.from_pretrained(tmp_path).all_special_tokens == tokenizer.all_special_tokens


def test_a_config_that_can_t_be_written_fails_the_save(tmp_path):
    with mock.patch("pathlib.Path.write_text", side_effect=OSError("disk full")), pytest.raises(OSError, match="full"):
        (config := AutoConfig.for_model("llama")).save_pretrained(tmp_path)
        widen_config(tmp_path / "config.json", config, {})
