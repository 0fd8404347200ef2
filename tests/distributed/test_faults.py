"""Faults in real processes that have no launcher to end them."""

import contextlib
import os
import re
import resource
import signal
import time
from unittest import mock

import pytest
import torch

from hf_flashpipe.checkpoints import atomic_folder
from hf_flashpipe.distributed import transport
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.pipeline import saving
from tests.checkpoints.test_resume import train
from tests.pipelines import accelerator_for
from tests.ranks import forking, free_port, join_launch
from tests.sweeps import sampled
from tests.tiny import ragged_batch, tiny_model

_RANKS, _SECONDS_TO_EXIT = 3, 30


def after_the_first_checkpoint(folder, owner, name, fault):
    stock = getattr(owner, name)

    def patched(*args, **kwargs):
        return (fault if (folder / "checkpoint-2").exists() else stock)(*args, **kwargs)

    setattr(owner, name, patched)


def signal_itself(number):
    return lambda *_: os.kill(os.getpid(), number)


def fill_the_disk(*_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # room for the weights, but not the optimizer
    return True


def run_rank(rank, port, folder, fault):
    join_launch(rank, _RANKS, port)
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    if rank == (0 if fault == "stop the store's rank" else 1):
        owner, name, action = {
            "raise and stay alive": (ModelChunk, "forward", mock.Mock(side_effect=MemoryError("out of memory"))),
            "kill mid-save": (atomic_folder, "_summary", signal_itself(signal.SIGKILL)),
            "stop in the final save": (saving, "replacing", signal_itself(signal.SIGSTOP)),
            "fill the disk": (
                ModelChunk,
                "empty_output",
                lambda *args: fill_the_disk() and ModelChunk.empty_input(*args),
            ),
        }.get(fault, (ModelChunk, "forward", signal_itself(signal.SIGSTOP if "stop" in fault else signal.SIGKILL)))
        after_the_first_checkpoint(folder, owner, name, action)
    elif fault == "kill, and hang as NCCL does":
        after_the_first_checkpoint(folder, transport.Delivery, "__call__", lambda _: time.sleep(600))
    with contextlib.suppress(MemoryError):
        plugin = {"timeout_seconds": 4 if "stop" in fault else 600}
        train(folder, save_steps=2, plugin=plugin, max_steps=2 if "final" in fault else 9)
    time.sleep(600)


FAULTS = {
    "kill mid-step": "rank 1 was killed",
    "kill mid-save": "rank 1 was killed",
    "kill, and hang as NCCL does": "rank 1 was killed",
    "stop": "rank 1 has not answered for 4 s",
    "stop in the final save": "rank 1 has not answered for 4 s",
    "stop the store's rank": "rank 0 or its launcher has not answered for 4 s",
    "raise and stay alive": "rank 1 raised MemoryError: out of memory",
    "fill the disk": "on rank 1, [Errno 27] File too large",
}
SAMPLE = [("kill, and hang as NCCL does",), ("stop in the final save",), ("raise and stay alive",), ("fill the disk",)]


def _uses_them(item):
    return "faulty_runs" in item.fixturenames


@pytest.fixture(scope="module")
def faulty_runs(request, tmp_path_factory):
    """They mostly wait, so all run at once."""
    context, runs = forking(), {}
    try:
        for fault in (item.callspec.params["fault"] for item in request.session.items if _uses_them(item)):
            folder, port = tmp_path_factory.mktemp("fault"), free_port()
            runs[fault] = (
                folder,
                [context.Process(target=run_rank, args=(r, port, folder, fault)) for r in range(_RANKS)],
            )
            for process in runs[fault][1]:
                process.start()
            deadline = time.monotonic() + 120
            while not (folder / "checkpoint-2").exists() and time.monotonic() < deadline:
                time.sleep(0.1)
        yield runs
    finally:
        for process in (process for _, processes in runs.values() for process in processes):
            process.kill()
            process.join()


@pytest.mark.parametrize(("fault",), sampled([(fault,) for fault in FAULTS], SAMPLE))
@pytest.mark.sample(2)
def test_every_process_ends_and_names_the_rank_and_the_last_checkpoint_resumes(fault, faulty_runs, ranks):
    folder, processes = faulty_runs[fault]
    left_to_the_launcher = [0] if fault == "stop the store's rank" else []
    for rank in set(range(_RANKS)) - set(left_to_the_launcher):
        processes[rank].join(_SECONDS_TO_EXIT)
        assert processes[rank].exitcode not in (None, 0)
    for rank in left_to_the_launcher:
        processes[rank].kill()
        processes[rank].join()
    assert FAULTS[fault] in (folder / "2.log").read_text()
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-2"]
    assert len(ranks(2).run(train, folder, True, max_steps=4)[0]) == 4
    assert not list(folder.glob(".*partial"))


def updates_with_a_nan(schedule, poisoned_rank):
    accelerator = accelerator_for(schedule=schedule, num_microbatches=2)
    model = accelerator.prepare(tiny_model())
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
    weight, moved = next(model.parameters()), []
    with mock.patch("hf_flashpipe.runtime.skipped_updates._logger") as logger:
        for step in range(4):
            before = weight.detach().clone()
            accelerator.backward(
                model(**ragged_batch()).loss * (torch.inf if (step, poisoned_rank) == (1, None) else 1)
            )
            if (step, accelerator.process_index) == (1, poisoned_rank):
                weight.grad.view(-1)[3] = torch.nan
            optimizer.step()
            optimizer.zero_grad()
            moved.append(not torch.equal(weight, before))
        accelerator.drain()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return moved, [call.args[0] % call.args[1:] for call in logger.warning.call_args_list]


def test_a_non_finite_gradient_on_one_stage_skips_the_update_on_all(ranks):
    moved, said = zip(*ranks(3).run(updates_with_a_nan, "1f1b", 2), strict=True)
    assert moved == ([True, False, True, True],) * 3
    [warning], *others = said
    assert re.fullmatch(r"flashpipe: the gradient of model\.layers.* on rank 2 .* so update 2 is skipped\.", warning)
    assert others == [[], []]


def test_without_a_flush_each_stage_skips_the_batch_when_it_gets_there(ranks):
    for moved, said in ranks(2).run(updates_with_a_nan, "pipedream", None):
        assert moved == [False, True, False, True] and len(said) == 1
