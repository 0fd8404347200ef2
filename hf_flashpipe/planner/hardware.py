"""Devices, the links between them, and presets for both."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.profile import Profile
from hf_flashpipe.planner.stored import read_record
from hf_flashpipe.validation import Amount, Count, Rate, Record

Preset = TypeVar("Preset")

GIB = 2**30
USABLE_SHARE = 0.9  # of a device's memory. The rest is left for libraries' workspaces and for fragmentation


@dataclass(frozen=True)
class Device(Record):
    memory_bytes: Count
    bf16_flops: Rate  # peak, dense, with float32 accumulation
    float32_flops: Rate
    memory_bandwidth: Rate  # bytes per second
    efficiency: Rate = 0.7  # the share of each peak that large kernels reach


@dataclass(frozen=True)
class Link(Record):
    bandwidth: Rate  # bytes per second, each way
    latency: Amount = 0.0  # seconds
    reduce_bandwidth: Rate | None = None  # that an all-reduce reaches, if it is not `bandwidth`

    def transfer_seconds(self, size: int) -> float:
        return self.latency + size / self.bandwidth

    def all_reduce_seconds(self, size: int, ranks: int) -> float:
        """Round a ring, twice."""
        return 2 * (ranks - 1) * (self.latency + size / ranks / (self.reduce_bandwidth or self.bandwidth))


# A card offers less memory than it is sold with.
DEVICES = {
    "a100-40gb": Device(round(39.5 * GIB), 312e12, 19.5e12, 1555e9),
    "a100-80gb": Device(round(79.25 * GIB), 312e12, 19.5e12, 2039e9),
    "a6000": Device(round(44.4 * GIB), 155e12, 38.7e12, 768e9),
    "h100-80gb": Device(round(79.25 * GIB), 989e12, 67e12, 3350e9, efficiency=0.65),
    "h200": Device(round(139.8 * GIB), 989e12, 67e12, 4800e9, efficiency=0.65),
    "l40s": Device(round(44.4 * GIB), 362e12, 91.6e12, 864e9, efficiency=0.6),
    "rtx-3060": Device(round(11.6 * GIB), 25.5e12, 12.7e12, 360e9, efficiency=0.85),
    "rtx-3090": Device(round(23.5 * GIB), 71e12, 35.6e12, 936e9, efficiency=0.85),
    "rtx-4090": Device(round(23.5 * GIB), 165e12, 82.6e12, 1008e9, efficiency=0.85),
    "rtx-5090": Device(round(31.3 * GIB), 209.5e12, 104.8e12, 1792e9, efficiency=0.85),
}
# What a transfer can expect, which is less than the wire's rate.
LINKS = {
    "pcie3": Link(10e9, 20e-6),
    "pcie4": Link(20e9, 20e-6),
    "pcie5": Link(40e9, 20e-6),
    "nvlink": Link(230e9, 10e-6),
    "ethernet-10g": Link(1.1e9, 100e-6),
    "ethernet-25g": Link(2.8e9, 100e-6),
    "ethernet-100g": Link(11e9, 50e-6),
}
_ALIASES = {"a100": "a100-80gb", "h100": "h100-80gb", "rtx-a6000": "a6000", "pcie": "pcie4", "ethernet": "ethernet-25g"}


def _find(kind: type[Preset], presets: Mapping[str, Preset], name: str, noun: str) -> Preset:
    wanted = _ALIASES.get(name.lower(), name.lower()).replace("-", "")
    for known, preset in presets.items():
        if known.replace("-", "") == wanted:
            return preset
    if not Path(name).is_file():
        raise FlashPipeError(f"There is no {noun} {name}. Use one of {', '.join(presets)}, or a JSON file of your own.")
    return read_record(kind, Path(name), noun)


find_device = functools.partial(_find, Device, DEVICES, noun="device")
find_link = functools.partial(_find, Link, LINKS, noun="link")


@dataclass(frozen=True, eq=False)
class Cluster:
    """Ranks in a row. What passes between two of them goes at the pace of the slowest link on the way."""

    profiles: tuple[Profile, ...]  # by rank; equal devices share one object
    memory: tuple[int | None, ...]  # by rank; None is no limit
    links: tuple[Link, ...]  # from each rank to the next
    overlaps: bool = True  # whether gradients can be summed during compute. On a CPU both need the same cores

    @classmethod
    def uniform(
        cls, profile: Profile, workers: int, memory: int | None, link: Link, nodes: tuple[int, Link] | None = None
    ) -> "Cluster":
        """`nodes` gives the workers in each node, and the link between nodes."""
        size, between = nodes or (workers, link)
        links = tuple(link if rank % size else between for rank in range(1, workers))
        return cls((profile,) * workers, (memory,) * workers, links)

    @property
    def workers(self) -> int:
        return len(self.profiles)

    @property
    def layers(self) -> int:
        return len(self.profiles[0].layers)

    def least_memory(self, ranks: range) -> int | None:
        return min((size for size in self.memory[ranks.start : ranks.stop] if size is not None), default=None)

    def link(self, *groups: range) -> Link:
        """The slowest among all these ranks, of which there must be two or more."""
        return self._slowest(min(group.start for group in groups), max(group.stop for group in groups))

    @functools.cached_property
    def _slowest(self) -> "functools._lru_cache_wrapper[Link]":
        return functools.cache(lambda start, stop: min(self.links[start : stop - 1], key=lambda link: link.bandwidth))
