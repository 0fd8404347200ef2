"""Notices a script that freezes a slice of `parameters()`, which on a stage is not a slice of the model."""

import itertools
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.pipeline import Pipeline

_LAYER_NUMBER = re.compile(r"\.(\d+)\.")

_checked = weakref.WeakSet[Pipeline]()


def refuse_freezing_by_position(pipeline: Pipeline) -> None:
    """Collective, at the first training step."""
    if pipeline in _checked or pipeline.settings.placement.stages == 1:
        return
    by_rank = gather_objects({name: parameter.requires_grad for name, parameter in pipeline.model.named_parameters()})
    stages = list({tuple(trained): trained for trained in by_rank}.values())
    if is_frozen_by_position(stages):
        raise FlashPipeError(
            "Every stage is frozen up to the same position in model.parameters(). That list has only this process's "
            "parameters, so a slice of it is not a slice of the model. Freeze by name, with named_parameters()."
        )
    _checked.add(pipeline)


def is_frozen_by_position(stages: Sequence[Mapping[str, bool]]) -> bool:
    """Whether one slice explains each stage's `requires_grad`, though no slice of the whole model would."""
    in_layers = [
        [(int(found[1]), is_trained) for name, is_trained in stage.items() if (found := _LAYER_NUMBER.search(name))]
        for stage in stages
    ]
    mixed = sum(len({is_trained for _, is_trained in stage}) > 1 for stage in in_layers)
    in_order = sorted(itertools.chain(*in_layers), key=lambda parameter: parameter[0])
    if mixed < 2 or len(_runs(is_trained for _, is_trained in in_order)) <= 2:
        return False

    runs = [_runs(stage.values()) for stage in stages]
    if any(len(own) != 2 or own[0][0] != runs[0][0][0] for own in runs):
        return False
    sizes = [(before, after) for (_, before), (_, after) in runs]
    least_share = max(Fraction(before, before + after) for before, after in sizes)
    is_one_share = all(least_share < Fraction(before + 1, before + after) for before, after in sizes)
    return is_one_share or any(len(set(counts)) == 1 for counts in zip(*sizes, strict=True))


def _runs(values: Iterable[bool]) -> list[tuple[bool, int]]:
    return [(value, len(list(run))) for value, run in itertools.groupby(values)]
