from collections import Counter
from itertools import accumulate

import pytest

from hf_flashpipe.schedules.actions import Backward, Compute, Forward, Receive, Send
from hf_flashpipe.schedules.orders import forward_only, gpipe, one_forward_one_backward
from hf_flashpipe.schedules.transfers import build_schedule

SIZES = [(stages, microbatches) for stages in range(1, 9) for microbatches in (1, 2, 3, 4, 7, 8, 9, 20)]


def runs_to_the_end(schedule):
    """Replay under the harshest rules: links have no tags or buffers, and computing waits for all posted transfers."""
    done, sent, posted = [0] * len(schedule), {}, {}

    def delivered(link):
        pairs = list(zip(sent.get(link, []), posted.get(link, []), strict=False))
        assert all(send == receive for send, receive in pairs), "the two ends disagree on the order"
        return len(pairs)

    def step(rank):
        action = schedule[rank][done[rank]]
        if isinstance(action, Compute):
            own = [(link, posted) for link in posted if link[1] == rank] + [
                (link, sent) for link in sent if link[0] == rank
            ]
            return all(delivered(link) == len(side[link]) for link, side in own)
        link = action.source.stage, action.target.stage
        if isinstance(action, Send) and delivered(link) < len(sent.get(link, [])):
            return False
        (sent if isinstance(action, Send) else posted).setdefault(link, []).append(action.target)
        return True

    while unfinished := [rank for rank, actions in enumerate(schedule) if done[rank] < len(actions)]:
        mover = next((rank for rank in unfinished if step(rank)), None)
        if mover is None:
            return False
        done[mover] += 1
    return sent == posted


def test_1f1b_reads_like_the_textbook():
    actions = one_forward_one_backward(stage=1, stages=4, microbatches=5)
    spelled = " ".join(f"{type(action).__name__[0]}{action.microbatch}" for action in actions)
    assert spelled == "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"


@pytest.mark.parametrize("order", [one_forward_one_backward, gpipe])
def test_every_micro_batch_runs_forward_then_backward_once(order):
    for stages, microbatches in SIZES:
        for stage in range(stages):
            actions = order(stage, stages, microbatches)
            assert Counter(actions) == {kind(stage, i): 1 for kind in (Forward, Backward) for i in range(microbatches)}
            assert all(
                actions.index(Forward(stage, i)) < actions.index(Backward(stage, i)) for i in range(microbatches)
            )


def test_1f1b_keeps_no_more_micro_batches_alive_than_there_are_stages_ahead():
    for stages, microbatches in SIZES:
        for stage in range(stages):
            actions = one_forward_one_backward(stage, stages, microbatches)
            alive = accumulate(1 if isinstance(action, Forward) else -1 for action in actions)
            assert max(alive) == min(stages - stage, microbatches)


@pytest.mark.parametrize("order", [one_forward_one_backward, gpipe, forward_only])
def test_transfers_cannot_deadlock(order):
    for stages, microbatches in SIZES:
        assert runs_to_the_end(build_schedule(order, stages, microbatches)), (stages, microbatches)


def test_the_replay_catches_a_receive_posted_too_early():
    (forward, send, receive, backward), last = build_schedule(one_forward_one_backward, 2, 1)
    assert not runs_to_the_end([(receive, forward, send, backward), last])


def test_each_activation_but_the_first_arrives_during_the_compute_before_its_own():
    actions = build_schedule(one_forward_one_backward, 4, 12)[1]
    receives = [Receive(Forward(0, index), Forward(1, index)) for index in range(1, 12)]
    for receive in receives:
        between = actions[actions.index(receive) : actions.index(receive.target)]
        assert sum(isinstance(action, Compute) for action in between) == 1
