"""Accepts a model if a tiny copy, cut wherever it may be, gives the loss and the gradients of that copy whole."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.distributed.ranks import announce, failing_together, gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.exactness.isolation import isolated
from hf_flashpipe.models.exactness.other_heads import language_model_class, with_head_of
from hf_flashpipe.models.exactness.parts import Uncuttable
from hf_flashpipe.models.exactness.trial import Trial, describe
from hf_flashpipe.models.families import Family, has_a_tower
from hf_flashpipe.models.shape import fused_experts, position_limit

_TOLERANCE = 2e-4  # for rounding in float32, through a hundred layers
# The fastest first.
_WAYS: tuple[dict[str, Any], ...] = (
    {},
    {"packs": False},
    {"packs": False, "needs_padding_mask": True},
    {"packs": False, "needs_padding_mask": True, "keeps_attention": True},
)

_NO_MATTER = ("_name_or_path", "architectures", "dtype", "quantization_config", "transformers_version", "use_cache")

_found: dict[tuple[type, str], Family] = {}


def find_family(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Family:
    """Refuses a model whose cut would not be exact."""
    if (key := _key(kind, config)) not in _found:
        try:
            _refuse_by_config(config)
            with isolated():
                twin = language_model_class(kind, config)
                _found[key] = (
                    _check(kind, config) if twin is kind else with_head_of(kind, config, find_family(twin, config))
                )
        except Uncuttable as error:
            raise FlashPipeError(
                f"{kind.__name__} (model_type {config.model_type}) can't be cut into stages exactly: {error}. "
                "Choose another model, or train this one without a pipeline."
            ) from error
    return _found[key]


def agree_on_family(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Family:
    """Collective. Rounding differs between devices, so a verdict may. The most cautious one then holds for all."""
    if not any(checked is kind for checked, _ in _found):
        announce(f"checking that {kind.__name__} can be cut exactly")
    with failing_together():
        own = find_family(kind, config)
    _found[_key(kind, config)] = max(gather_objects(own), key=_caution)
    return find_family(kind, config)


def _key(kind: type[PreTrainedModel], config: PreTrainedConfig) -> tuple[type, str]:
    return kind, repr({name: value for name, value in config.to_dict().items() if name not in _NO_MATTER})


def _caution(family: Family) -> tuple[bool, ...]:
    way = family.keeps_attention, family.needs_padding_mask, not family.packs
    return (
        *way,
        not family.halves,
        not family.decodes_with_a_cache,
        bool(family.balancing_fault),
        bool(family.slicing_fault),
        bool(family.picture_fault),
    )


def _refuse_by_config(config: PreTrainedConfig) -> None:
    """What a comparison wouldn't show."""
    text = config.get_text_config()
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        raise Uncuttable("its config asks for attention both ways, and a pipeline trains causal models only")
    for name, rate in vars(text).items():
        if name.endswith("layerdrop") and rate:
            raise Uncuttable(f"{name} is {rate}, so it skips layers at random, unless you set that to 0")


def _check(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Family:
    trials = _Trials(kind, config)
    for way, halves in itertools.product(_WAYS, dict.fromkeys((trials.first.family.halves, ()))):
        if (found := trials.fault(family := replace(trials.first.family, **way, halves=halves))) is None:
            is_plain = family.packs and family.passes_only_a_stream
            family = replace(
                family,
                decodes_with_a_cache=is_plain or _decodes_exactly(trials.first, family),
                slicing_fault=trials.fault(family, in_slices=True),
                balancing_fault=trials.fault(family, output_router_logits=True) if family.routers else None,
            )
            if has_a_tower(config) and position_limit(trials.first.whole) is None:
                return _with_sight(kind, config, family)
            return family
    raise Uncuttable(found)


def _with_sight(kind: type[PreTrainedModel], config: PreTrainedConfig, family: Family) -> Family:
    """A model that fails with pictures still trains on text."""
    try:
        trials = _Trials(kind, config, shows_pictures=True)
    except Uncuttable as error:
        return replace(family, picture_fault=f"its pictures have a form that flashpipe doesn't know: {error}")
    sight = trials.first.family.sight
    assert sight is not None
    faults = []
    for both_ways in (None, "all", "windowed"):
        seeing = replace(family, sight=sight._replace(both_ways=both_ways))
        if (found := trials.fault(seeing)) is None:
            return replace(seeing, slicing_fault=family.slicing_fault or trials.fault(seeing, in_slices=True))
        faults.append(found)
    return replace(family, picture_fault=f"pictures would not be exact: {faults[0]}")


class _Trials:
    def __init__(self, kind: type[PreTrainedModel], config: PreTrainedConfig, **options: bool) -> None:
        self._by_seed = functools.cache(functools.partial(Trial.start, kind, config, **options))
        self.first = self._by_seed(0)

    def fault(self, family: Family, **arguments: Any) -> str | None:
        found = _fault(self.first, family, **arguments)
        # Rounding may by chance send one token to another expert, so a fault must show again with other weights.
        is_chance = found and fused_experts(self.first.whole) and not _fault(self._by_seed(1), family, **arguments)
        return None if is_chance else found


def _decodes_exactly(trial: Trial, family: Family) -> bool:
    try:
        return trial.decoding_error(trial.copy_to_cut(family)) <= _TOLERANCE
    except Exception:  # a family's forward may raise anything
        return False


def _fault(trial: Trial, family: Family, in_slices: bool = False, **arguments: Any) -> str | None:
    """What differs, if anything does."""
    try:
        whole = trial.run_whole(**arguments) if arguments else trial.exact
        cut = (trial.run_in_slices if in_slices else trial.run_cut)(trial.copy_to_cut(family), **arguments)
    except Exception as error:  # a family's forward may raise anything
        return f"a tiny copy fails when it is cut ({describe(error)})"
    if not abs(cut.loss - whole.loss) <= _TOLERANCE * whole.loss:
        return f"a tiny copy has a loss of {whole.loss:.5f} whole, and {cut.loss:.5f} when it is cut"
    for name, error_share in cut.errors(whole).items():
        if not error_share <= _TOLERANCE:
            return f"cutting a tiny copy changes the gradient of {name} by {error_share:.2%}"
    return None
