from dataclasses import replace

import pytest

from hf_flashpipe.schedules.actions import (
    Backward,
    Forward,
    InputBackward,
    Receive,
    Send,
    SyncGradients,
    WeightBackward,
)
from hf_flashpipe.schedules.verifier import ScheduleError, verify
from tests.schedules.test_schedules import step


def edited(program, rank, edit):
    actions = list(program.actions)
    actions[rank] = edit(list(actions[rank]))
    return replace(program, actions=tuple(actions))


def moving(action, before):
    def edit(actions):
        actions.remove(action)
        actions.insert(actions.index(before), action)
        return actions

    return edit


def activation(kind, index):
    return kind(Forward(0, index), Forward(1, index))


def gradient(kind, index):
    return kind(Backward(1, index), Backward(0, index))


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zero_bubble_v"])
def test_any_action_that_is_dropped_or_doubled_is_caught(name):
    program = step(name, [2, 2], 4)
    for rank, actions in enumerate(program.actions):
        for action in actions:
            with pytest.raises(ScheduleError, match="lacks"):
                verify(edited(program, rank, lambda own, action=action: [kept for kept in own if kept != action]))
            with pytest.raises(ScheduleError, match="too often"):
                verify(edited(program, rank, lambda own, action=action: [*own, action]))


@pytest.mark.parametrize(
    ("name", "replicas", "rank", "edit", "message"),
    [
        ("1f1b", [1, 1], 1, moving(Backward(1, 0), before=Forward(1, 0)), "before Forward"),
        ("1f1b", [1, 1], 1, moving(Forward(1, 0), before=activation(Receive, 0)), "before Receive"),
        ("1f1b", [1, 1], 0, moving(activation(Send, 1), before=Forward(0, 1)), "before Forward"),
        ("zero_bubble", [1, 1], 0, moving(WeightBackward(0, 0), before=InputBackward(0, 0)), "before InputBackward"),
        ("1f1b", [1, 1], 1, moving(activation(Receive, 1), before=activation(Receive, 0)), "paired with"),
        ("1f1b", [1, 1], 0, moving(gradient(Receive, 0), before=Forward(0, 0)), "deadlocks"),
        # Both neighbours await the other's next result. gloo would run this.
        ("1f1b", [1, 1], 0, moving(gradient(Receive, 1), before=Forward(0, 2)), "deadlocks"),
        ("1f1b", [2, 2], 0, moving(SyncGradients(0), before=Backward(0, 0)), "too early"),
    ],
)
def test_an_action_out_of_place_is_caught(name, replicas, rank, edit, message):
    program = step(name, replicas, 4)
    verify(program)
    with pytest.raises(ScheduleError, match=message):
        verify(edited(program, rank, edit))
