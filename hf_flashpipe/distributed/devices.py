"""What each rank runs on."""

import contextlib
import platform
import socket
from pathlib import Path

import psutil
import torch

from hf_flashpipe.distributed.ranks import gather_objects

_MEMORY_STEP = 2**27  # so that a few megabytes more or less don't change the plan from run to run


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
    """Collective. Of a card, what is free now or already torch's. Ranks that share a device get equal parts of it."""
    gather_objects(None)  # until all are here, one that shares this card may still be allocating
    if device.type == "cuda":
        free, own = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
    else:
        free, own = _host_memory(), 0
    gathered, memory = gather_objects((locate_device(device), free, own)), []
    for place, _, _ in gathered:
        frees, owns = zip(*(sizes for other, *sizes in gathered if other == place), strict=True)
        memory.append((min(frees) + sum(owns)) // len(owns) // _MEMORY_STEP * _MEMORY_STEP)
    return tuple(memory)


def _host_memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where it has one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
