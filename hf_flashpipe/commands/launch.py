"""Starts a recipe's or a script's processes on this machine."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import psutil
import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils import patch_environment
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from hf_flashpipe.commands import run_recipe
from hf_flashpipe.console import progress
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.launcher import LAUNCHER_VARIABLE
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.settings import Settings

# As in configs/accelerate.yaml, --multi_gpu serves CPUs too. Port 0 is any free one.
_OPTIONS = "--multi_gpu --num_machines 1 --mixed_precision no --dynamo_backend no --main_process_port 0"
_RELAY_SECONDS = 0.05


def default_processes(plugin: FlashPipePlugin) -> int:
    """What the plugin asks for, else one per GPU, else two on a CPU."""
    if isinstance(plugin.replicas, list):
        return sum(plugin.replicas)
    if isinstance(plugin.num_stages, int):
        return plugin.num_stages
    if isinstance(plugin.partition, list):
        alone = Settings.resolve(plugin, 1)  # some schedules give each process several chunks
        return max(1, len(plugin.partition) // alone.placement.chunks)
    return torch.cuda.device_count() or 2


def launch(recipe: Path, overrides: Sequence[str], processes: int) -> int:
    """Run the recipe and return the exit status."""
    return launch_module(run_recipe, [str(recipe), *overrides], processes)


def launch_module(module: ModuleType, argv: Sequence[str], processes: int) -> int:
    """Run its `main` in each process."""
    if processes == 1:
        return module.main(argv)
    progress(f"starting {processes} processes")
    options = [*_OPTIONS.split(), "--num_processes", str(processes)]
    if not torch.cuda.is_available() and "OMP_NUM_THREADS" not in os.environ:
        options += ["--num_cpu_threads_per_process", str(max(1, torch.get_num_threads() // processes))]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    arguments = launch_command_parser().parse_args([*options, "-m", module.__name__, *argv])
    arguments.signals_to_handle = "SIGQUIT"  # on those it handles, torch's launcher kills the ranks after 30 s
    with signals.deferring(), _passing_signals_on(), patch_environment(**{LAUNCHER_VARIABLE: os.getpid()}):
        try:
            launch_command(arguments)
        except ChildFailedError as error:
            return _status(error)
    return 0


def _status(error: ChildFailedError) -> int:
    rank, failure = error.get_first_failure()
    for number in signals.STOPPING_SIGNALS:
        if failure.exitcode in (-number, 128 + number):
            return 128 + number
    if failure.exitcode < 0:  # otherwise it has said why itself
        print(f"flashpipe: error: rank {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
    return 1


@contextlib.contextmanager
def _passing_signals_on() -> Iterator[None]:
    """As SIGTERM, which ends a rank that is still importing without a traceback. Some may be yet to start."""
    told, ended = set[psutil.Process](), threading.Event()

    def relay() -> None:
        while not ended.wait(_RELAY_SECONDS):
            with contextlib.suppress(psutil.Error):
                if signals.received():
                    for rank in set(psutil.Process().children()) - told:
                        told.add(rank)
                        rank.terminate()

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
