"""Every rank's profile and every link, measured once and kept on disk for as long as they hold."""

import contextlib
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from hf_flashpipe.console import report
from hf_flashpipe.distributed.devices import describe_device, locate_device
from hf_flashpipe.distributed.ranks import announce, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.choices import choices_for
from hf_flashpipe.kernels.precision import float32_precisions
from hf_flashpipe.pipeline.profiling.links import measure_links
from hf_flashpipe.planner.hardware import Cluster, Link
from hf_flashpipe.planner.profile import Profile, mean_profile
from hf_flashpipe.planner.stored import read_record, to_json
from hf_flashpipe.user_cache import cache_folder, digest
from hf_flashpipe.validation import Record

_NOISE = 0.25  # like devices whose times differ by less are taken as equal
_MESSAGE_BYTES = 2**18, 2**25  # the least and the most that a link is measured with
_PACKAGES = ("hf_flashpipe", "torch", "transformers", "peft", "triton", "liger-kernel")
_VARIABLES = ("FLASHPIPE_BACKEND", "FLASHPIPE_BACKWARD", "FLASHPIPE_TILES", "TRITON_INTERPRET", "NCCL_", "GLOO_")


class _Device(NamedTuple):
    name: str
    place: str


@dataclass(frozen=True)
class _Survey(Record):
    profiles: tuple[Profile, ...]  # by kind of device
    kinds: tuple[int, ...]  # by rank
    links: tuple[Link, ...]


def survey_file(subject: object, device: torch.device) -> Path | None:
    """Collective. Where the first rank keeps a survey. `subject` is all else that the profile depends on."""
    setups = gather_objects((describe_device(device), locate_device(device), _software(device)))
    folder = cache_folder()
    return Path(folder, f"profile-{digest((subject, setups))}.json") if folder and own_rank() == 0 else None


def survey(
    measure: Callable[[], Profile],
    memory: Callable[[], Sequence[int]],
    device: torch.device,
    file: Path | None = None,
    confirm: Callable[[Profile], bool] = lambda _: True,
) -> Cluster:
    """Collective: all ranks get the same cluster. The one in `file` stands if each can `confirm` its profile.

    `memory` is asked last, when the kernels and links that were timed have taken their share.
    """
    found = gather_objects(_read(file))[0]
    if found is not None and not all(gather_objects(confirm(found.profiles[found.kinds[own_rank()]]))):
        found = None
        if own_rank() == 0:
            report("flashpipe: the layers no longer take the time that their cached profile says, so it is made anew.")
    if found is None:
        announce("profiling the layers and the links")
        devices = gather_objects(_Device(describe_device(device), locate_device(device)))
        profiles, kinds = _measure_devices(measure, devices)
        size = max(layer.parameter_bytes for layer in profiles[0].parts())
        found = _Survey(profiles, kinds, measure_links(min(max(size, _MESSAGE_BYTES[0]), _MESSAGE_BYTES[1]), device))
        _write(file, found)
    by_rank = tuple(found.profiles[kind] for kind in found.kinds)
    return Cluster(by_rank, tuple(memory()), found.links, overlaps=device.type == "cuda")


def forget_survey(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()


def _measure_devices(
    measure: Callable[[], Profile], devices: Sequence[_Device]
) -> tuple[tuple[Profile, ...], tuple[int, ...]]:
    """Like devices are pooled, or noise alone would give them unequal stages for as long as the cache lasts."""
    own = measure()
    groups = _group_alike(profiles := gather_objects(own), devices)
    if len(groups) > len({device.name for device in devices}):  # a slow spell passes, and a slow device stays slow
        own = min(own, measure(), key=_milliseconds)
        groups = _group_alike(profiles := gather_objects(own), devices)
    kinds = {rank: kind for kind, group in enumerate(groups) for rank in group}
    pooled = tuple(mean_profile([profiles[rank] for rank in group]) for group in groups)
    return pooled, tuple(kinds[rank] for rank in range(len(profiles)))


def _group_alike(profiles: Sequence[Profile], devices: Sequence[_Device]) -> list[list[int]]:
    """Ranks that share a device are always of one group."""
    by_device: dict[_Device, list[float]] = {}
    for device, profile in zip(devices, profiles, strict=True):
        by_device.setdefault(device, []).append(_milliseconds(profile))
    times = [statistics.fmean(by_device[device]) for device in devices]
    groups: list[list[int]] = []
    for rank in sorted(range(len(profiles)), key=lambda rank: (devices[rank].name, times[rank])):
        last = groups[-1] if groups and devices[groups[-1][0]].name == devices[rank].name else None
        if last and times[rank] <= (1 + _NOISE) * statistics.median(times[other] for other in last):
            last.append(rank)
        else:
            groups.append([rank])
    return groups


def _milliseconds(profile: Profile) -> float:
    return sum(part.forward_ms + part.backward_ms for one in (profile, *profile.longer) for part in one.parts())


def _software(device: torch.device) -> list[object]:
    found: list[object] = [float32_precisions(), torch.are_deterministic_algorithms_enabled()]
    found.append(torch.distributed.is_initialized() and torch.distributed.get_backend())
    found += sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    with contextlib.suppress(KeyError, OSError):
        found.append(Path(os.environ["FLASHPIPE_TILES"]).read_bytes())
    found += [choices_for(device).tiles]
    for package in _PACKAGES:
        with contextlib.suppress(ModuleNotFoundError):
            found.append((package, version(package)))
    return found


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
