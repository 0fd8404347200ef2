"""Runs a function on several processes of one thread each, joined over loopback."""

import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def run_on_processes(count: int, function: Callable[..., object], *args: Any) -> None:
    """On the CPU. `function` must be importable."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.set_forkserver_preload(["hf_flashpipe.training.accelerator"])
    torch.multiprocessing.start_processes(_join, (count, port, function, args), count, start_method="forkserver")


def _join(rank: int, count: int, port: int, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
