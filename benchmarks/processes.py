"""Runs a function on several processes of this machine."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Launch:
    count: int
    folder: Path
    threads: int
    on_gpus: bool
    before_joining: Callable[[int], None] | None


def run_on_processes(
    count: int,
    function: Callable[..., Result],
    *args: Any,
    threads: int = 1,
    on_gpus: bool = False,
    before_joining: Callable[[int], None] | None = None,
) -> Result:
    """Returns the first rank's result. The functions must be importable; `before_joining` is given the rank."""
    torch.multiprocessing.set_forkserver_preload(["hf_flashpipe.training.trainer"])
    with tempfile.TemporaryDirectory() as folder:
        launch = _Launch(count, Path(folder), threads, on_gpus, before_joining)
        start_method = "spawn" if on_gpus else "forkserver"
        torch.multiprocessing.start_processes(_run, (launch, function, args), count, start_method=start_method)
        return pickle.loads((launch.folder / "result").read_bytes())


def _run(rank: int, launch: _Launch, function: Callable[..., object], args: Any) -> None:
    count = str(launch.count)
    os.environ.update(
        OMP_NUM_THREADS=str(launch.threads), GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"
    )
    if launch.before_joining:
        launch.before_joining(rank)
    torch.set_num_threads(launch.threads)
    if launch.on_gpus:
        torch.cuda.set_device(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if launch.count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
        os.environ["MASTER_ADDR"] = "127.0.0.1"  # accelerate asks for it, though the ranks meet through a file
        backend, store = "nccl" if launch.on_gpus else "gloo", (launch.folder / "store").as_uri()
        dist.init_process_group(backend, store, rank=rank, world_size=launch.count)
    value = function(*args)
    if rank == 0:
        (launch.folder / "result").write_bytes(pickle.dumps(value))
    if launch.count > 1:
        dist.barrier()
        dist.destroy_process_group()
