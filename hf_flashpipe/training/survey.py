"""Every rank's profile and every link, measured once and then kept on disk."""

import contextlib
import hashlib
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.hardware import Cluster, Link
from hf_flashpipe.planner.profile import Profile, mean_profile
from hf_flashpipe.planner.stored import read_record, to_json
from hf_flashpipe.runtime.devices import describe_device, locate_device
from hf_flashpipe.runtime.links import measure_links
from hf_flashpipe.runtime.ranks import gather_objects, own_rank

_NOISE = 0.25  # like devices whose times differ by less are taken as equal
_MESSAGE_BYTES = 2**18, 2**25  # the least and the most that a link is measured with
_PACKAGES = ("hf_flashpipe", "torch", "transformers", "peft", "triton")
_VARIABLES = ("FLASHPIPE_BACKEND", "FLASHPIPE_TILES", "TRITON_INTERPRET", "NCCL_", "GLOO_")


@dataclass(frozen=True)
class _Survey:
    profiles: tuple[Profile, ...]  # by kind of device
    kinds: tuple[int, ...]  # by rank
    links: tuple[Link, ...]


def survey(
    measure: Callable[[], Profile], subject: object | None, memory: Sequence[int], device: torch.device
) -> Cluster:
    """Collective: all ranks get the same cluster. `subject` is all that `measure` depends on; None keeps nothing."""
    setups = gather_objects((describe_device(device), locate_device(device), _software()))
    path = None if subject is None or own_rank() else _cache_file(repr((subject, setups)))
    found = gather_objects(_read(path))[0]
    if found is None:
        profiles, kinds = _pool(gather_objects(measure()), [name for name, *_ in setups])
        size = max(layer.parameter_bytes for layer in profiles[0].parts())
        found = _Survey(profiles, kinds, measure_links(min(max(size, _MESSAGE_BYTES[0]), _MESSAGE_BYTES[1]), device))
        _write(path, found)
    by_rank = tuple(found.profiles[kind] for kind in found.kinds)
    return Cluster(by_rank, tuple(memory), found.links, overlaps=device.type == "cuda")


def _pool(profiles: Sequence[Profile], devices: Sequence[str]) -> tuple[tuple[Profile, ...], tuple[int, ...]]:
    """Otherwise noise alone would give equal devices unequal stages."""
    samples = [(profile, *profile.longer) for profile in profiles]
    times = [sum(part.forward_ms + part.backward_ms for one in own for part in one.parts()) for own in samples]
    groups: list[list[int]] = []
    for rank in sorted(range(len(profiles)), key=lambda rank: (devices[rank], times[rank])):
        last = groups[-1] if groups and devices[groups[-1][0]] == devices[rank] else None
        if last and times[rank] <= (1 + _NOISE) * statistics.median(times[other] for other in last):
            last.append(rank)
        else:
            groups.append([rank])
    kinds = {rank: kind for kind, group in enumerate(groups) for rank in group}
    pooled = tuple(mean_profile([profiles[rank] for rank in group]) for group in groups)
    return pooled, tuple(kinds[rank] for rank in range(len(profiles)))


def _software() -> list[object]:
    found: list[object] = [torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()]
    found.append(torch.distributed.is_initialized() and torch.distributed.get_backend())
    found += sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    with contextlib.suppress(KeyError, OSError):
        found.append(Path(os.environ["FLASHPIPE_TILES"]).read_bytes())
    for package in _PACKAGES:
        with contextlib.suppress(ModuleNotFoundError):
            found.append((package, version(package)))
    return found


def _cache_file(key: str) -> Path | None:
    """None if FLASHPIPE_CACHE is empty."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hf_flashpipe")
    folder = os.environ.get("FLASHPIPE_CACHE", str(default))
    return Path(folder, f"profile-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json") if folder else None


def _read(path: Path | None) -> _Survey | None:
    try:
        return read_record(_Survey, path, "cached profile") if path else None
    except FlashPipeError:  # missing or damaged, so it is measured again
        return None


def _write(path: Path | None, found: _Survey) -> None:
    if path is not None:
        with contextlib.suppress(OSError):  # a cache that can't be written costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(to_json(found), "utf-8")
