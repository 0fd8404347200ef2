"""Each schedule as the compute actions of one stage. `transfers.add_transfers` supplies the rest."""

from collections.abc import Callable

from hf_flashpipe.schedules.actions import Backward, Compute, Forward


def one_forward_one_backward(stage: int, stages: int, microbatches: int) -> list[Compute]:
    """Fill the stages ahead, then alternate: at most `stages - stage` micro-batches are ever alive."""
    ahead = min(stages - 1 - stage, microbatches)
    actions = forward_only(stage, stages, ahead)
    for index in range(microbatches):
        if index + ahead < microbatches:
            actions.append(Forward(stage, index + ahead))
        actions.append(Backward(stage, index))
    return actions


def gpipe(stage: int, stages: int, microbatches: int) -> list[Compute]:
    """Every forward, then every backward: all micro-batches are alive at once."""
    backwards = [Backward(stage, index) for index in reversed(range(microbatches))]
    return [*forward_only(stage, stages, microbatches), *backwards]


def forward_only(stage: int, stages: int, microbatches: int) -> list[Compute]:
    """Evaluation."""
    return [Forward(stage, index) for index in range(microbatches)]


Order = Callable[[int, int, int], list[Compute]]
SCHEDULES: dict[str, Order] = {"1f1b": one_forward_one_backward, "gpipe": gpipe}
