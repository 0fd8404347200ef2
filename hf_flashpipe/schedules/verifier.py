"""Checks a program before it runs: a fault would otherwise show as a hang, or as a slightly wrong gradient."""

from collections import Counter, defaultdict, deque

from hf_flashpipe.schedules.actions import (
    Action,
    Backward,
    Compute,
    Forward,
    InputBackward,
    Receive,
    Send,
    SyncGradients,
    Transfer,
    WeightBackward,
    consumer,
    producer,
)
from hf_flashpipe.schedules.program import Program


class ScheduleError(RuntimeError):
    """A fault of the schedule itself, never of the user's settings."""


def verify(program: Program) -> None:
    """Each action happens once, on its rank and after its inputs, and no rank can be left waiting."""
    expected = _expected_actions(program)
    for rank, actions in enumerate(program.actions):
        found = Counter(actions)
        if extra := list(found - expected[rank]):
            raise ScheduleError(f"Rank {rank} has {extra[0]} once too often.")
        if missing := list(expected[rank] - found):
            raise ScheduleError(f"Rank {rank} lacks {missing[0]}.")
        _check_order(program, rank)
    _Replay(program).run()


def _expected_actions(program: Program) -> dict[int, Counter[Action]]:
    placement, window = program.placement, program.window
    expected: dict[int, Counter[Action]] = defaultdict(Counter)
    for chunk in range(placement.chunks):
        backward_kinds = (InputBackward, WeightBackward) if chunk in program.split else (Backward,)
        computes: list[Compute] = [Forward(chunk, index) for index in window.forwards[chunk]]
        computes += [kind(chunk, index) for index in window.backwards[chunk] for kind in backward_kinds]
        for action in computes:
            rank, target = placement.rank_of(action), consumer(action, placement.chunks, program.split)
            expected[rank][action] += 1
            if target is not None and placement.rank_of(target) != rank:
                expected[rank][Send(action, target)] += 1
                expected[placement.rank_of(target)][Receive(action, target)] += 1
        if window.updates and len(placement.ranks(chunk)) > 1:
            for rank in placement.ranks(chunk):
                expected[rank][SyncGradients(chunk)] += 1
    return expected


def _check_order(program: Program, rank: int) -> None:
    done: set[Action] = set()
    since_sync: Counter[int] = Counter()
    for action in program.actions[rank]:
        for need in _needs(action, program):
            compute = need.source if isinstance(need, Transfer) else need
            if need not in done and compute.microbatch >= program.window.span(compute).start:
                raise ScheduleError(f"Rank {rank} has {action} before {need}.")
        done.add(action)
        if isinstance(action, Compute) and SyncGradients(action.chunk) in done:
            since_sync[action.chunk] += 1
            if since_sync[action.chunk] > 1 or isinstance(action, Forward):
                raise ScheduleError(f"Rank {rank} syncs chunk {action.chunk}'s gradients too early for {action}.")


def _needs(action: Action, program: Program) -> list[Compute | Receive]:
    """What must come before the action on its own rank."""
    if isinstance(action, Send):
        return [action.source]
    if not isinstance(action, Compute):
        return []
    placement, needs = program.placement, list[Compute | Receive]()
    if not isinstance(action, Forward):
        own = InputBackward if isinstance(action, WeightBackward) else Forward
        needs.append(own(action.chunk, action.microbatch))
    neighbour = action.microbatch + (-1 if isinstance(action, Forward) else 1)
    if neighbour in placement.chain_of(action.microbatch) and not isinstance(action, WeightBackward):
        needs.append(type(action)(action.chunk, neighbour))
    if source := producer(action, placement.chunks, program.split):
        needs.append(source if placement.rank_of(source) == placement.rank_of(action) else Receive(source, action))
    return needs


class _Replay:
    """Runs the program under NCCL's rules at their harshest.

    A link has no tags and no buffer, so its two ends pair up in order. A rank computes only when all that it has
    posted is complete.
    """

    def __init__(self, program: Program) -> None:
        self.placement = program.placement
        self.left = [deque(actions) for actions in program.actions]
        self.unpaired: dict[tuple[int, int], deque[Transfer]] = defaultdict(deque)  # by link; all sends or all receives
        self.arrivals: Counter[int] = Counter()  # at each chunk's sync
        self.open = [0] * len(self.left)  # posted and not complete, by rank
        self.runnable = deque(range(len(self.left)))

    def run(self) -> None:
        while self.runnable:
            rank = self.runnable.popleft()
            while self.left[rank] and self._start(rank, self.left[rank][0]):
                self.left[rank].popleft()
        stuck = [f"rank {rank} before {actions[0]}" for rank, actions in enumerate(self.left) if actions]
        if stuck:
            raise ScheduleError(f"The schedule deadlocks, with {', '.join(stuck)}.")

    def _start(self, rank: int, action: Action) -> bool:
        if isinstance(action, Compute):
            return not self.open[rank]
        if isinstance(action, SyncGradients):
            self.open[rank] += 1
            self.arrivals[action.chunk] += 1
            if self.arrivals[action.chunk] == len(replicas := self.placement.ranks(action.chunk)):
                self._complete(*replicas)
            return True

        link = self.placement.rank_of(action.source), self.placement.rank_of(action.target)
        unpaired = self.unpaired[link]
        if unpaired and isinstance(unpaired[0], Send) and isinstance(action, Send):
            return False
        self.open[rank] += 1
        if not unpaired or type(unpaired[0]) is type(action):
            unpaired.append(action)
        elif (other := unpaired.popleft()).source == action.source:
            self._complete(*link)
        else:
            raise ScheduleError(f"From rank {link[0]} to rank {link[1]}, {action} would be paired with {other}.")
        return True

    def _complete(self, *ranks: int) -> None:
        for rank in ranks:
            self.open[rank] -= 1
            self.runnable.append(rank)
