"""Real processes, joined over loopback, that stay up and run one test after another."""

import contextlib
import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import pytest

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def forking():
    """A multiprocessing context whose processes start with the slow imports done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    return context


class Ranks:
    """The processes get a launcher's environment and nothing more: joining them is the product's job."""

    def __init__(self, count, gpus="", timeout=120, cache="", stand_in=False):
        """With a `cache`, each tiny model is profiled once. With `stand_in`, each rank has a stand-in card."""
        self.count, self.gpus, self.timeout, self.cache = count, gpus, timeout, cache
        self.stand_in = stand_in
        self.processes, self.pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def run(self, function, *args, **kwargs):
        """Call `function` on every rank, and return the results in rank order."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + self.timeout
        try:
            while pending := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(pending, deadline - time.monotonic())
                if not ready:
                    pytest.fail(f"Ranks {[self.pipes.index(pipe) for pipe in pending]} timed out.")
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    if failure:
                        pytest.fail(f"Rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context, port = forking(), free_port()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            setup = rank, self.count, port, self.gpus, self.cache, self.stand_in
            self.processes.append(context.Process(target=_serve, args=(*setup, theirs), daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()


def join_launch(rank, count, port, gpus=""):
    """Give this process what a launcher would."""
    import torch

    os.environ.update(LOOPBACK, MASTER_PORT=str(port), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=gpus)
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(1)


def _serve(rank, count, port, gpus, cache, stand_in, pipe):
    from accelerate.state import AcceleratorState, GradientState

    join_launch(rank, count, port, gpus)
    os.environ["FLASHPIPE_CACHE"] = cache
    if cache:
        _trust_cached_profiles()
    checked = _install_a_stand_in_card() if stand_in else contextlib.nullcontext
    while True:
        function, args, kwargs = pipe.recv()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        try:
            with checked():
                result = function(*args, **kwargs)
            pipe.send((None, result))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def _trust_cached_profiles():
    """A tiny model's times are all noise, and would have it profiled anew in each test."""
    from hf_flashpipe.integrations.trainer import timing
    from hf_flashpipe.pipeline.profiling.model import ModelProfiler

    ModelProfiler.confirms = lambda *_: True
    timing.forget_survey = lambda _: None


def _install_a_stand_in_card():
    from hf_flashpipe.pipeline.profiling import chunk
    from tests import stand_in_card

    os.environ["FLASHPIPE_BACKEND"] = "torch"  # the interpreter is slow, so a test that wants it asks for it
    stand_in_card.install()
    chunk._LEAST_REPEATS, chunk._MOST_MS = 1, 0  # so is the stand-in, whose times mean nothing
    return stand_in_card.checked
