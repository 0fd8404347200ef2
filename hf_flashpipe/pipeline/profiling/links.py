"""Measures the link from each rank to the next."""

import statistics
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.distributed.transport import Transport, connect
from hf_flashpipe.pipeline.profiling.chunk import now_ms
from hf_flashpipe.planner.hardware import Link

_REPEATS = 3


def measure_links(size: int, device: torch.device) -> tuple[Link, ...]:
    """Collective: with messages of `size` bytes. All ranks get the same answer."""
    workers, transport = count_ranks(), connect(device)
    if workers == 1:
        return ()
    transport.open(link for rank in range(1, workers) for link in ((rank - 1, rank), (rank, rank - 1)))
    message, own = torch.zeros(size // 4, device=device), None
    for parity in (0, 1):  # a rank serves one neighbour at a time
        leads = transport.rank % 2 == parity
        if 0 <= (peer := transport.rank + (1 if leads else -1)) < workers:
            latency, seconds = (_one_way(transport, tensor, peer, leads) for tensor in (message[:1], message))
            own = Link(size / max(seconds - latency, seconds / 2), latency) if leads else own

    links, reduce_seconds = zip(*gather_objects((own, _seconds(lambda: dist.all_reduce(message), device))), strict=True)
    # One all-reduce over all ranks tells how much of the slowest link's bandwidth a collective gets.
    slowest = min(links[:-1], key=lambda link: link.bandwidth)
    share = slowest.all_reduce_seconds(size, workers) / statistics.median(reduce_seconds)
    return tuple(replace(link, reduce_bandwidth=link.bandwidth * share) for link in links[:-1])


def _one_way(transport: Transport, message: torch.Tensor, peer: int, leads: bool) -> float:
    def round_trip() -> None:
        for sends in (leads, not leads):
            if sends:
                transport.send(message, peer)
            else:
                transport.receive(message, peer)
            transport.finish()

    return _seconds(round_trip, message.device) / 2


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    work()  # which also waits for the other side to arrive
    times = []
    for _ in range(_REPEATS):
        start = now_ms(device)
        work()
        times.append(now_ms(device) - start)
    return statistics.median(times) / 1000
