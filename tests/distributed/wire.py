"""Records a rank's real calls to torch.distributed, and replays all ranks' under NCCL's rules, which gloo forgives."""

import contextlib
import graphlib
import itertools
from collections import Counter, defaultdict
from unittest import mock

import torch.distributed as dist

from hf_flashpipe import trace


@contextlib.contextmanager
def recording_calls():
    """Yields a list of ("post", number, group, members, description), ("wait", number) and ("compute",)."""
    calls = []

    def recorded(name):
        stock = getattr(dist, name)

        def call(tensor, *args, group=None, **kwargs):
            number, used = len(calls), group or dist.group.WORLD
            members = tuple(dist.get_process_group_ranks(used))
            if name in ("isend", "irecv"):
                what = ("to", args[0] if name == "isend" else dist.get_rank(), tensor.numel(), str(tensor.dtype))
            else:
                what = (name,) if name.endswith("object") else (name, tensor.numel(), str(tensor.dtype))
            calls.append(("post", number, used.group_name, members, what))
            work = stock(tensor, *args, group=group, **kwargs)
            if work is None:
                return calls.append(("wait", number))
            return mock.Mock(wait=lambda: (calls.append(("wait", number)), work.wait()))

        return call

    def span(kind, *_):
        if kind in ("compute", "recompute"):
            calls.append(("compute",))
        return contextlib.nullcontext()

    names = ("isend", "irecv", "all_reduce", "broadcast", "all_gather_object")
    with mock.patch.multiple(dist, **{name: recorded(name) for name in names}), mock.patch.object(trace, "span", span):
        yield calls


def replay(calls_by_rank):
    """A group's operations pair up in order, with no tags or buffers. To compute, a rank needs all of its own done.

    A device runs the kernels of all its groups one at a time, in the order of the calls.
    """
    _require_one_order(calls_by_rank)
    posted = defaultdict(lambda: defaultdict(list))  # by group and rank
    own = [{} for _ in calls_by_rank]  # each rank's operations that aren't known to be complete
    places = Counter()

    def complete(group, members, turn):
        if any(len(posted[group][member]) <= turn for member in members):
            return False
        assert len({posted[group][member][turn] for member in members}) == 1, f"ranks {members} disagree"
        return True

    def step(rank):
        kind, *details = calls_by_rank[rank][places[rank]]
        if kind == "post":
            number, group, members, what = details
            own[rank][number] = group, members, len(posted[group][rank])
            posted[group][rank].append(what)
            return True
        own[rank] = {number: operation for number, operation in own[rank].items() if not complete(*operation)}
        return details[0] not in own[rank] if kind == "wait" else not own[rank]

    while unfinished := [rank for rank, calls in enumerate(calls_by_rank) if places[rank] < len(calls)]:
        mover = next((rank for rank in unfinished if step(rank)), None)
        assert mover is not None, f"ranks {unfinished} deadlock"
        places[mover] += 1
    assert all(complete(*operation) for operations in own for operation in operations.values()), "one is left open"


def _require_one_order(calls_by_rank):
    earlier = defaultdict(set)
    for calls in calls_by_rank:
        turns = defaultdict(itertools.count)
        posts = [(call[2], next(turns[call[2]]), call[3]) for call in calls if call[0] == "post"]
        for first, second in itertools.pairwise(posts):
            earlier[second].add(first)
    try:
        graphlib.TopologicalSorter(earlier).prepare()
    except graphlib.CycleError as error:
        raise AssertionError(f"ranks deadlock if launches are serial: {error.args[1]}") from None
