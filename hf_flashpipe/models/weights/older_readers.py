"""Adds to a saved config and tokenizer what transformers 4 needs, as do the servers and converters that stand on it.

Given `rope_parameters` alone, it rotates by its default of 10,000, and says nothing.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
_NOT_CARRIED = ("quantization_config", "torch_dtype", "rope_scaling", *_ROPE_KEYS)


def widen_config(path: Path, config: PreTrainedConfig, base: Mapping[str, Any]) -> None:
    """`base` is the base model's file. Nothing is added if this transformers would then read another model."""
    saved, kind = path.read_bytes(), type(config)
    try:
        before = kind.from_json_file(path).to_dict()
        _write(path, _with_older_keys(json.loads(saved), config, base))
        if _agrees(before, kind.from_json_file(path).to_dict()):
            return
    except OSError:
        raise
    except Exception:  # a config's checks raise whatever they like
        pass
    path.write_bytes(saved)


def widen_tokenizer_config(path: Path) -> None:
    saved = json.loads(path.read_bytes())
    if saved.get("tokenizer_class") == "TokenizersBackend":
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(saved.get("extra_special_tokens"), list):  # which had to be a mapping
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    _write(path, saved)


def _with_older_keys(saved: dict[str, Any], config: PreTrainedConfig, base: Mapping[str, Any]) -> dict[str, Any]:
    lost = (key for key in base.keys() - saved.keys() if key not in _NOT_CARRIED and not key.startswith("_"))
    older = {key: saved.get(config.attribute_map.get(key, key), base[key]) for key in lost}
    older |= _older_rope(saved.get("rope_parameters") or {})
    older |= {"torch_dtype": saved["dtype"]} if saved.get("dtype") else {}
    parts = {
        key: _with_older_keys(saved[key], part, base.get(key) or {})
        for key in config.sub_configs
        if isinstance(saved.get(key), dict) and isinstance(part := getattr(config, key), PreTrainedConfig)
    }
    return older | saved | parts


def _older_rope(rope: Mapping[str, Any]) -> dict[str, Any]:
    if "full_attention" in rope:  # as in Gemma 3, whose windowed layers have a base of their own
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        return _older_rope(rope["full_attention"] or {}) | ({"rope_local_base_freq": local} if local else {})
    if "rope_theta" not in rope:
        return {}
    scaling = {key: value for key, value in rope.items() if key not in _ROPE_KEYS}
    older = {key: rope[key] for key in _ROPE_KEYS if key in rope}
    return older | ({} if scaling in ({}, {"rope_type": "default"}) else {"rope_scaling": scaling})


def _agrees(before: object, after: object) -> bool:
    """`after` may have further keys."""
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and _agrees(value, after[key]) for key, value in before.items())
    return before == after


def _write(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
