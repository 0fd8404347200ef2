"""Each signal in each phase of a run that replaces an earlier one. `make test-faults` tries them all."""

import os
import shutil
import signal
import time
from dataclasses import dataclass

import pytest
import yaml

from hf_flashpipe.checkpoints import atomic_folder, result_folder
from hf_flashpipe.checkpoints.atomic_folder import verified
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.commands.run_recipe import main
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.signals import ECHO_SECONDS
from hf_flashpipe.models.weights import writing
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.recipes.result import Result
from hf_flashpipe.runtime.runner import Runner
from tests.checkpoints.test_interrupted_saves import model_files
from tests.ranks import forking, free_port, join_launch
from tests.recipes.runs import recipe_in, run_on
from tests.sweeps import sampled

# The function that a phase's signal comes in, which call of it, and what is then left.
PHASES = {
    "reading the data": (Recipe, "load_data", 1, "the earlier run"),
    "loading the weights": (Pretrained, "empty_model", 1, "the earlier run"),
    "rehearsing the save": (Result, "rehearse", 1, "the earlier run"),
    "the first evaluation": (Runner, "evaluate", 1, "the earlier run"),
    "the first step": (Runner, "train", 1, "checkpoint-1"),
    "saving a checkpoint": (atomic_folder, "_seal", 1, "checkpoint-3"),
    "an evaluation": (Runner, "evaluate", 3, "checkpoint-3"),
    "the last step": (Runner, "train", 5, "checkpoint-5"),  # as an evaluation follows it
    "writing the weights": (writing, "_write_shards", 3, "the result"),
    "replacing the result": (result_folder, "_files_in", 1, "the result"),
    "the last evaluation": (Result, "_evaluate_once", 1, "the result"),
}
START_UP = list(PHASES)[:3]  # in which the launcher ends the other ranks
CASES = [
    (phase, name, hearers)
    for phase in PHASES
    for name in ("SIGTERM", "SIGINT")
    for hearers in ([(0, 1)] if phase in START_UP else [(0, 1), (0,), (1,)])
    if (phase, hearers) != ("replacing the result", (1,))  # which the first rank does alone
]
SAMPLE = [("loading the weights", "SIGINT", (0, 1)), ("the first step", "SIGTERM", (1,))]
NEW_RUN = ("training.max_steps=5", "training.save_steps=2", "training.eval_strategy=steps", "training.eval_steps=3")
NEW_RUN += ("training.per_device_eval_batch_size=4", "training.learning_rate=0.01", "overwrite=true")


def run_rank(rank, port, folder, phase, numbers):
    join_launch(rank, 2, port)
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    owner, name, call, _ = PHASES[phase]
    stock, calls = getattr(owner, name), []

    def signalling(*args, **kwargs):
        calls.append(name)
        for number in numbers if len(calls) == call else ():
            os.kill(os.getpid(), number)
            time.sleep(4 * ECHO_SECONDS)
        return stock(*args, **kwargs)

    setattr(owner, name, signalling)
    raise SystemExit(main(["recipe.yaml", *NEW_RUN]))


@dataclass
class Runs:
    earlier: object
    recipe: dict
    result: dict

    def signalled(self, folder, phase, numbers_by_rank):
        """The exit status of each rank."""
        shutil.copytree(self.earlier, folder / "out")
        (folder / "recipe.yaml").write_text(yaml.safe_dump(self.recipe))
        port = free_port()
        processes = [
            forking().Process(target=run_rank, args=(rank, port, folder, phase, numbers))
            for rank, numbers in enumerate(numbers_by_rank)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(90)
            return [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()


@pytest.fixture(scope="module")
def runs(ranks, checkpoints, tmp_path_factory):
    earlier, unbroken = map(tmp_path_factory.mktemp, ("earlier", "unbroken"))
    return Runs(
        run_on(ranks(2), earlier, checkpoints[True], "training.max_steps=7"),
        recipe_in(unbroken, checkpoints[True], "training.output_dir=out").content,
        model_files(run_on(ranks(2), unbroken, checkpoints[True], *NEW_RUN)),
    )


@pytest.mark.parametrize(("phase", "name", "hearers"), sampled(CASES, SAMPLE), ids=str)
@pytest.mark.sample(1)
def test_a_signal_leaves_a_checkpoint_or_the_result(phase, name, hearers, runs, ranks, checkpoints, tmp_path):
    number, out, left = signal.Signals[name], tmp_path / "out", PHASES[phase][-1]
    statuses = runs.signalled(tmp_path, phase, [[number] * (rank in hearers) for rank in range(2)])
    said = (tmp_path / "log").read_text()
    assert statuses == [128 + number] * 2 and "Traceback" not in said, said
    if phase in START_UP:
        assert (out / "metrics.jsonl").read_text() == (runs.earlier / "metrics.jsonl").read_text()
    if left != "the result":
        assert model_files(out) == model_files(runs.earlier)
    if left.startswith("checkpoint"):
        assert verified(Series(out).latest()).name == left and said.count(f"Resume from {left} ") == 1
        run_on(ranks(2), tmp_path, checkpoints[True], *NEW_RUN, "training.resume_from_checkpoint=true")
    if left != "the earlier run":
        assert model_files(out) == runs.result
        assert not list(out.glob(".*"))


def test_a_second_ctrl_c_exits_at_once(runs, tmp_path):
    assert runs.signalled(tmp_path, "the first step", [[signal.SIGINT] * 2] * 2) == [130, 130]
    assert model_files(tmp_path / "out") == model_files(runs.earlier) and not list(tmp_path.glob("out/checkpoint-*"))


def test_a_signal_that_comes_while_the_ranks_agree_counts_for_all_the_next_time(monkeypatch):
    def gather_then_signal(number):
        signal.raise_signal(signal.SIGTERM)
        return [number, 0]

    monkeypatch.setattr(signals, "gather_objects", gather_then_signal)
    with pytest.raises(SystemExit), signals.deferring():
        answers = [signals.agreed(), signals.agreed()]
    assert answers == [0, signal.SIGTERM]
