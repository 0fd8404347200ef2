"""What each rank runs on."""

import contextlib
import platform
import socket
from collections import Counter
from pathlib import Path

import psutil
import torch

from hf_flashpipe.runtime.ranks import gather_objects


def describe_device(device: torch.device) -> str:
    """Equal for devices that should be equally fast."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        name = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return f"{name.rpartition(': ')[2]}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def locate_device(device: torch.device) -> str:
    """Equal for ranks that share one."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()


def memory_by_rank(device: torch.device) -> tuple[int, ...]:
    """Collective. Ranks that share a card, or a machine's memory, get equal parts of it."""
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _host_memory()
    gathered = gather_objects((locate_device(device), total))
    sharers = Counter(place for place, _ in gathered)
    return tuple(size // sharers[place] for place, size in gathered)


def _host_memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where it has one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
