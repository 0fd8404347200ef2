"""Every name in a recipe's `lora` section must match something. PEFT is content if one of them does."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.adapters import add_adapters
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.validation import Mistakes

_MOST_LISTED = 40


def require_known_names(fields: Mapping[str, Any], pretrained: Pretrained, trains_tower: bool) -> None:
    model, family = pretrained.empty_model(quantized=False), pretrained.family
    modules, non_text = (
        [name for name, _ in model.named_modules()],
        tuple(f"{name}." for name in (family.unused_modules if trains_tower else family.non_text_modules)),
    )
    every_weight = (name for name, _ in model.named_parameters(remove_duplicate=False))
    weights = [name for name in every_weight if not name.startswith(non_text)]
    trainable = [name for name in modules if not f"{name}.".startswith(non_text)]
    leaves = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    # By key: what its names are matched with, and what a message lists.
    places = {
        "target_modules": (trainable, leaves),
        "exclude_modules": (modules, leaves),
        "modules_to_save": (trainable, leaves),
        "target_parameters": (
            weights,
            [name for name in weights if not name.endswith((".weight", ".bias"))] or weights,
        ),
        "rank_pattern": (trainable + weights, leaves),
        "alpha_pattern": (trainable + weights, leaves),
        "trainable_token_indices": ([family.embedding, family.head], [family.embedding, family.head]),
    }
    with Mistakes() as mistakes:
        for key, (candidates, listed) in places.items():
            given = fields.get(key, ())
            for name in [given] if isinstance(given, str) else [name for name in given if isinstance(name, str)]:
                with mistakes.noted():
                    if not _matches(key, name, candidates, is_whole=name is given):
                        _require_converted(key, name, name is given, listed, pretrained)
        layers = fields.get("layers_to_transform", [])
        _note_beyond(
            "layers_to_transform", [layers] if isinstance(layers, int) else layers, len(family.layers), mistakes
        )


def require_known_tokens(fields: Mapping[str, Any], vocabulary: int) -> None:
    given = fields.get("trainable_token_indices", [])
    tokens = [token for own in given.values() for token in own] if isinstance(given, dict) else given
    with Mistakes() as mistakes:
        _note_beyond("trainable_token_indices", tokens, vocabulary, mistakes)


def _matches(key: str, name: str, candidates: Collection[str], *, is_whole: bool) -> bool:
    """As PEFT does: text in place of a list is a pattern for the whole name, and all else matches a name's end."""
    if is_whole and name.lower() == "all-linear":
        return True
    ending = name if key.endswith("_pattern") else re.escape(name)
    if key in ("modules_to_save", "trainable_token_indices"):
        return any(candidate.endswith(name) for candidate in candidates)
    try:
        pattern = re.compile(name if is_whole else rf"(.*\.)?({ending})")
    except re.error as error:
        raise FlashPipeError(f"lora.{key} has {name!r}, which is no valid pattern: {error}. Mend it.") from error
    return any(map(pattern.fullmatch, candidates))


def _require_converted(key: str, name: str, is_whole: bool, listed: Collection[str], pretrained: Pretrained) -> None:
    """PEFT also takes the names that fused experts had as layers of their own."""
    if (
        key in ("target_modules", "rank_pattern", "alpha_pattern")
        and not is_whole
        and _adapts_experts(name, pretrained)
    ):
        return
    depth = 2 if key == "target_parameters" else 1
    known = list(dict.fromkeys(".".join(one.split(".")[-depth:]) for one in listed))[:_MOST_LISTED]
    form = "Give a list in brackets, or a pattern for whole names. " * is_whole
    form += "For its tower, set train_tower to true. " * bool(pretrained.family.sight)
    raise FlashPipeError(
        f"lora.{key} has {name!r}, which matches nothing that is trained in the model. {form}Its names are: "
        f"{', '.join(known)}."
    )


def _adapts_experts(name: str, pretrained: Pretrained) -> bool:
    from peft import LoraConfig

    names = [name, "gate_proj", "up_proj"] if name in ("gate_proj", "up_proj") else [name]  # which are one weight now
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = add_adapters(pretrained.empty_model(quantized=False), LoraConfig(target_modules=names), seed=0)
    except FlashPipeError:
        return False
    return bool(adapted.active_peft_config.target_parameters)


def _note_beyond(key: str, numbers: Collection[int], count: int, mistakes: Mistakes) -> None:
    if beyond := [number for number in numbers if number >= count]:
        mistakes.found.append(f"lora.{key} has {beyond[0]}, but the model's go from 0 to {count - 1}. Use those.")
