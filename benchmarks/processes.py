"""Runs a function on several processes of one thread each, joined over loopback."""

import os
import pickle
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


def run_on_processes(count: int, function: Callable[..., Result], *args: Any) -> Result:
    """On the CPU. `function` must be importable. Returns the first rank's result."""
    torch.multiprocessing.set_forkserver_preload(["hf_flashpipe.training.accelerator"])
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        arguments = (count, free_port(), result, function, args)
        torch.multiprocessing.start_processes(_run, arguments, count, start_method="forkserver")
        return pickle.loads(result.read_bytes())


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run(rank: int, count: int, port: int, result: Path, function: Callable[..., object], args: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    value = function(*args)
    if rank == 0:
        result.write_bytes(pickle.dumps(value))
    dist.barrier()
    dist.destroy_process_group()
