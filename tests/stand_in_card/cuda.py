"""What `torch.cuda` says and does on a machine of H100s."""

import contextlib
import functools
import os
import time
from types import SimpleNamespace

import accelerate.state
import torch
import torch.cuda.nccl
from transformers.integrations import hub_kernels
from transformers.utils import import_utils

from hf_flashpipe.distributed import gpus
from tests.stand_in_card.faults import note_wait

MEMORY = 2**36
generator = torch.Generator()


def own_card():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


class _Event:
    def __init__(self, **_):
        self.seconds = None

    def record(self, *_):
        self.seconds = time.perf_counter()

    def synchronize(self):
        note_wait("an event")

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1000


class _Device(contextlib.nullcontext):
    """Choosing the current card, of which a rank has one."""


def install():
    properties = SimpleNamespace(
        name="Stand-in H100",
        uuid=f"card {own_card().index}",
        major=9,
        minor=0,
        total_memory=MEMORY,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 8,
        "current_device": own_card().index,
        "current_stream": SimpleNamespace(synchronize=lambda: note_wait("its stream")),
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "mem_get_info": (MEMORY, MEMORY),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats"), None),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.synchronize = lambda *_, **__: note_wait("synchronize")
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: generator.manual_seed(seed)
    torch.cuda.get_rng_state = lambda *_: generator.get_state()
    torch.cuda.set_rng_state = lambda state, *_: generator.set_state(state)
    torch.cuda.device = torch.cuda.device_of = _Device
    torch.cuda.Event = _Event
    torch.cuda._initialized = True  # or a checkpoint would not replay the card's random numbers
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    torch.version.cuda = "13.0"
    gpus.configure_allocator = lambda settings: None
    accelerate.state.get_torch_accelerator_backend = lambda *_, **__: ("cuda", torch.cuda)
    for check in vars(import_utils).values():  # what transformers has already found out about the machine
        if isinstance(check, type(functools.cache(bool))):
            check.cache_clear()
    hub_kernels.get_kernel_mapping_transformers = dict  # the hub's are binaries for real cards
    _borrow_autocast()


def _borrow_autocast():
    """The CPU's, as that is where the operators run."""

    def on_cpu(device_type):
        return "cpu" if device_type == "cuda" else device_type

    init, is_enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.autocast.__init__ = lambda self, device_type, *rest, **more: init(self, on_cpu(device_type), *rest, **more)
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(on_cpu(device_type))
    torch.get_autocast_dtype = lambda device_type: dtype(on_cpu(device_type))
