"""Any causal architecture at a tiny size, and what must hold for it. The tests and the sweep share this."""

import copy
import json

import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from hf_flashpipe.models.exactness.sight import with_pictures
from hf_flashpipe.models.exactness.tiny_copy import tiny_configs
from hf_flashpipe.models.weights.classes import model_class
from tests.pipelines import accelerator_for
from tests.tiny import ragged_batch

_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_UNSCALED = {"head_dim": 8, "global_head_dim": 16}  # Gemma 4's scores grow with these, and magnify rounding
_SHARING_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_SHARING_KEYS |= {"hidden_size_per_layer_input": 8}
_AXES = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "partial_rotary_factor": 1.0}
_AXES |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
# Where the defaults make no model, or none of the kind that is published.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 32, "n_heads": 4},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "deepseek_v4": {"head_dim": 16, "qk_rope_head_dim": 8, "index_head_dim": 16, "o_groups": 2},
    "gemma3n_text": _SHARING_KEYS | {"head_dim": 8, "laurel_rank": 4},
    "gemma4_text": _SHARING_KEYS | _UNSCALED,
    "gemma4_unified_text": _UNSCALED,
    "glm4v_text": _AXES,
    "glm4v_moe_text": _AXES,
    "glm_ocr_text": _AXES,
    "qwen2_5_vl_text": _AXES,
    "qwen2_vl_text": _AXES,
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "residual_multiplier": 0.5},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
}
_TOWER = {"num_hidden_layers": 1, "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_TOWER |= {"num_key_value_heads": 2, "num_heads": 2, "out_hidden_size": 32, "output_channels": 16, "mlp_dim": 16}
_MOST_WEIGHTS = 2**26
_LENGTHS = (23, 5, 17, 3, 10, 30, 8)  # which fill two rows of 48


def tiny_whole(model_type, **changes):
    """With transformers' own initialisation, eager attention and four layers, if the family allows so few."""
    errors = []
    for depth in ({"num_hidden_layers": 4}, {}):
        try:
            candidates = list(tiny_configs(_config(model_type, depth | SETTINGS.get(model_type, {}) | changes)))
        except Exception as error:
            errors.append(error)
            continue
        for config in candidates:
            try:
                return _runnable(config)
            except Exception as error:
                errors.append(error)
    raise errors[0]


def _config(model_type, settings):
    default = AutoConfig.for_model(model_type)
    if default.get_text_config() is default:
        return AutoConfig.for_model(model_type, **settings)
    if model_type in ("gemma4", "gemma4_unified"):  # which have no tower by default
        default = AutoConfig.for_model(model_type, vision_config={})
    text = default.get_text_config()
    default.text_config = type(text)(**copy.deepcopy(SETTINGS.get(text.model_type, {})) | settings)
    for tower in (getattr(default, name) for name in default.sub_configs if name != "text_config"):
        if tower is not None:
            vars(tower).update({name: size for name, size in _TOWER.items() if name in vars(tower)})
            vars(tower).update({"layer_types": tower.layer_types[:1]} if vars(tower).get("layer_types") else {})
    return default


def _runnable(config):
    config.validate()
    if config.get_text_config() is not config:  # which may check its parts, or fit them together, as it is read
        config = type(config).from_dict(config.to_dict())
    kind = model_class("", config, trusted=False)
    with torch.device("meta"):
        assert kind._from_config(config, attn_implementation="eager").num_parameters() < _MOST_WEIGHTS, "not tiny"
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():  # many start at zero
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        assert model(**padded_batch(), use_cache=False).loss.isfinite()
    return model


def padded_batch():
    batch = ragged_batch(_LENGTHS)
    batch["input_ids"] %= 60
    batch["labels"] = batch["input_ids"].where(batch["labels"] != -100, -100)
    batch["labels"][:, 0] = -100
    return batch


def packed_batch():
    padded = padded_batch()
    real = padded.pop("attention_mask").bool()
    padded["position_ids"] = torch.arange(real.shape[1]).expand_as(real)
    return {name: values[real].view(2, -1) for name, values in padded.items()}


def assert_same_gradients(stage, whole, tolerance=1e-5):
    """Relative to the model's largest where a gradient is zero in theory, as that of a key's bias is."""
    expected = {name: parameter.grad for name, parameter in whole.named_parameters()}
    floor = 0.02 * max(float(gradient.norm()) for gradient in expected.values() if gradient is not None)
    for name, parameter in stage.named_parameters():
        ours, exact = (torch.zeros_like(parameter) if g is None else g for g in (parameter.grad, expected[name]))
        assert (error := float((ours - exact).norm() / exact.norm().clamp(min=floor))) <= tolerance, (name, error)


def train_and_save(folder, plugin=None, **arguments):
    """On each rank. `folder / "model"` is loaded by stages, run on both kinds of batch, and saved beside it."""
    accelerator = accelerator_for(**{"num_microbatches": 3, **(plugin or {})})
    stage = accelerator.prepare(accelerator.load_model(folder / "model"))
    whole = type(stage).from_pretrained(folder / "model", attn_implementation="eager")
    expected = whole(**padded_batch(), **arguments, use_cache=False).loss
    expected.backward()
    for batch in (padded_batch(), packed_batch()):
        stage.zero_grad()
        (loss := stage(**batch, **arguments).loss).backward()
        torch.testing.assert_close(loss, expected)
        assert_same_gradients(stage, whole)
    accelerator.save_model(stage, folder / "saved")
    return stage.flashpipe_family


def train_on_pictures(folder, plugin):
    """On each rank. The rows are others than the check's, and also go through the backbone's path."""
    accelerator = accelerator_for(**{"num_microbatches": 3, **(plugin or {})})
    stage = accelerator.prepare(accelerator.load_model(folder / "model"))
    whole = type(stage).from_pretrained(folder / "model", attn_implementation="eager")
    torch.manual_seed(1)
    batch, _ = with_pictures(whole, stage.flashpipe_family, {name: rows[:4] for name, rows in padded_batch().items()})
    for reads_logits in (False, True):
        assert_same_step(stage, whole, batch, reads_logits)


def assert_same_step(stage, whole, batch, reads_logits=False):
    def loss_of(model):
        model.zero_grad()
        if not reads_logits:
            return model(**batch, use_cache=False).loss
        logits = model(**{name: value for name, value in batch.items() if name != "labels"}, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])

    (ours := loss_of(stage)).backward()
    (expected := loss_of(whole)).backward()
    torch.testing.assert_close(ours, expected)
    assert_same_gradients(stage, whole)


def assert_saved_as_it_came(folder):
    before, after = (
        {name: tensor for path in (folder / part).glob("*.safetensors") for name, tensor in load_file(path).items()}
        for part in ("model", "saved")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    given, saved = (
        json.loads(AutoConfig.from_pretrained(folder / part).to_json_string(), object_hook=_without_dtype)
        for part in ("model", "saved")
    )
    for_transformers_4 = {"rope_theta", "rope_local_base_freq", "partial_rotary_factor"} - given.keys()
    saved = {name: value for name, value in saved.items() if name not in for_transformers_4}
    assert saved == given, [name for name in given | saved if saved.get(name) != given.get(name)]


def _without_dtype(fields):
    """Loading also writes it into each part's config."""
    return {name: value for name, value in fields.items() if name != "dtype"}


@torch.no_grad()
def assert_attention_matches(whole):
    """Raises a ValueError if the name is refused."""
    ours = type(whole)._from_config(
        type(whole.config).from_dict(whole.config.to_dict()), attn_implementation="flashpipe"
    )
    ours.eval().load_state_dict(whole.state_dict())
    batch = {name: padded_batch()[name] for name in ("input_ids", "attention_mask")}
    logits = [model(**batch, use_cache=False).logits[batch["attention_mask"].bool()] for model in (ours, whole)]
    torch.testing.assert_close(*logits, rtol=1e-5, atol=1e-5 * max(1, float(logits[1].abs().max())))
