"""What the ranks agree on when they have met for a call of a script's model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.models.batches import NO_LABEL
from hf_flashpipe.models.pictures.batch import count_pictures
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.pipeline.whole.script_code import find_hook
from hf_flashpipe.planner.profile import Workload

ONLY_SOME = "only some processes make it"


def workload_of(config: Any, inputs: Mapping[str, Any], reads: str | None = None) -> Workload | None:
    """Collective. One process's batch, as the mean of those that all have been given."""
    rows, own = inputs.get("input_ids"), None
    if isinstance(rows, Tensor) and rows.ndim == 2:
        mask, labels = inputs.get("attention_mask"), inputs.get("labels")
        drops_padding = isinstance(mask, Tensor) and mask.shape == rows.shape and not reads
        lengths = mask.sum(1).tolist() if drops_padding else [rows.shape[1]] * len(rows)  # type: ignore[union-attr]
        labelled = int((labels != NO_LABEL).sum()) if isinstance(labels, Tensor) else sum(lengths)
        own = lengths, (labelled, *count_pictures(config, inputs))
    batches = list(filter(None, gather_objects(own)))
    if not (lengths := [int(length) for own_lengths, _ in batches for length in own_lengths if length]):
        return None
    labelled, pictures, picture_tokens = map(sum, zip(*(counts for _, counts in batches), strict=True))
    documents = max(1, len(lengths) // len(batches))
    text = Workload(
        documents, sum(lengths) // len(lengths), min(1.0, labelled / sum(lengths)), max(lengths), reads=reads
    )
    return text.with_pictures(pictures, picture_tokens, len(lengths))


def settle_for_a_call(
    whole: WholeModel, inputs: Mapping[str, Any], *, trains: bool, reads: str | None = None
) -> str | None:
    """Collective. Returns what keeps the model from running as a pipeline."""
    batch = (
        workload_of(getattr(whole.base, "config", None), inputs, reads)
        if whole.may_plan(trains=trains, reads=reads)
        else None
    )
    differs = whole.settle(batch, trains=trains)
    whole.has_had_a_training_call |= trains
    return differs or whole.why_uncut or whole.rebuilt_part


def find_obstacle(whole: WholeModel, called: nn.Module, own: str | None) -> str | None:
    """Collective. What keeps any rank from running `called` on the stages, given what it knows of its `own` call."""
    obstacles, switches = zip(*gather_objects((own or find_hook(called), whole.describe_switches())), strict=True)
    if len(set(switches)) > 1:
        return "the processes differ in training mode, in their active adapters or in what they freeze"
    return next(filter(None, obstacles), None)
