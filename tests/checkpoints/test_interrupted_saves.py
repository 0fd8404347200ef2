"""A run replaces an earlier one in its folder, and each of its file operations goes wrong in turn.

`make test` tries a seeded sample, and `make test-faults` all of them.
"""

import collections
import random
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_flashpipe import FlashPipeError
from hf_flashpipe.checkpoints.atomic_folder import verified
from hf_flashpipe.checkpoints.result_folder import settle
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.recipes.finetune import finetune
from tests.checkpoints.file_faults import Fault, armed
from tests.recipes.runs import recipe_in, run_on

KINDS = {"model": [], "adapter": ["lora.r=2"], "merged": ["lora.r=2", "lora.merge=true"]}
REPLACEMENTS = [("model", "model"), ("adapter", "adapter"), ("adapter", "merged")]
SHORT = ("training.save_steps=1", "training.eval_on_start=false", "overwrite=true")


def run_with(fault, rank, recipe):
    """Returns the operations that this rank made, and how the run ended."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    fault = fault if own_rank() == rank else Fault(fault.folder)
    with armed(fault), mock.patch("tempfile.tempdir", str(Path(fault.folder).parent)):
        try:
            return fault.operations, finetune(recipe)
        except FlashPipeError as error:
            return fault.operations, str(error)
        except SystemExit as stop:
            return fault.operations, stop.code


def model_files(folder):
    """All that is loaded. The card and the plan hold timings."""
    patterns = ("*.safetensors*", "*config.json", "tokenizer.json")
    return {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}


def assert_opens(folder):
    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    assert all(weight.isfinite().all() for weight in loader.from_pretrained(folder).parameters())
    assert AutoTokenizer.from_pretrained(folder).eos_token == "</s>"


class Replacement:
    def __init__(self, ranks, model, folder, old, new):
        self.ranks, self.out, self.before = ranks, folder / "run/out", folder / "before"
        self.out.parent.mkdir()
        run_on(ranks, self.out.parent, model, *KINDS[old], *SHORT, "training.max_steps=2").rename(self.before)
        no_profile = f"flashpipe.partition={self.before / 'plan.json'}"
        self.recipe = recipe_in(self.out.parent, model, *KINDS[new], *SHORT, no_profile, "training.max_steps=1")
        self.operations, endings = zip(*self.run(Fault(str(self.out)), 0), strict=True)
        assert endings == (None, None)
        self.old, self.new = model_files(self.before), model_files(self.out)
        self.trained = model_files(self.out / "checkpoint-1")
        assert self.old != self.new
        assert_opens(self.before)
        assert_opens(self.out)

    def run(self, fault, rank):
        for folder in self.out.parent.glob("*/"):
            shutil.rmtree(folder)
        shutil.copytree(self.before, self.out)
        return self.ranks.run(run_with, fault, rank, self.recipe)

    def faults(self, generator):
        for rank, operations in enumerate(self.operations):
            for at, operation in enumerate(operations):
                kinds = ["fails", "crashes", *["fills"] * (operation == "open")]
                # Before training, and when only the lock is left to remove, a signal ends the process at once.
                is_deferred = rank > 0 or ("fsync" in operations[:at] and at < len(operations) - 1)
                kinds += [generator.choice(["SIGTERM", "SIGINT"])] * is_deferred
                yield from ((Fault(str(self.out), kind, at, generator.randrange(2000)), rank) for kind in kinds)

    def check(self, fault, rank):
        (_, ending), (_, other_ending) = self.run(fault, rank)
        case = f"{fault.kind} at {self.operations[rank][fault.at]} {fault.at} of rank {rank}: {ending}"
        if fault.kind == "crashes":  # the folder never loads as a mixture, and the next run there mends it
            found = model_files(self.out)
            assert found in (self.old, self.new) or not {"config.json", "adapter_config.json"} & set(found), case
            settle(self.out)
        found, series = model_files(self.out), Series(self.out)
        assert found in (self.old, self.new), case
        assert series.sequences() and all(map(verified, series.sequences())), case
        if fault.kind.startswith("SIG"):
            assert found == self.new or model_files(series.latest()) == self.trained, case
            assert ending == other_ending == {"SIGTERM": 143, "SIGINT": 130}[fault.kind], case
        else:
            assert type(ending) is type(other_ending) and (ending or found == self.new), case
        if kept := re.search(r"weights are kept in (.*),", str(ending)):
            assert any(model_files(Path(kept[1])).items() <= ours.items() for ours in (self.new, self.trained)), case
            assert list(Path(kept[1]).glob("*.safetensors")), case
        return "old" if found == self.old else "new"


def sweep(replacement, sample=None):
    generator = random.Random(0)
    faults = list(replacement.faults(generator))
    chosen = generator.sample(faults, sample) if sample else faults
    return collections.Counter((fault.kind, replacement.check(fault, rank)) for fault, rank in chosen)


def test_a_sample_of_faults_leaves_the_old_result_or_the_new_one_whole(ranks, checkpoints, tmp_path):
    outcomes = sweep(Replacement(ranks(2), checkpoints[True], tmp_path, "adapter", "adapter"), sample=8)
    assert {result for _, result in outcomes} == {"old", "new"}


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("old", "new"), REPLACEMENTS)
def test_every_fault_does(old, new, ranks, checkpoints, tmp_path):
    replacement = Replacement(ranks(2), checkpoints[True], tmp_path, old, new)
    outcomes = sweep(replacement)
    print(f"{old} to {new}: operations {list(map(len, replacement.operations))}, {sorted(outcomes.items())}")
    assert {result for _, result in outcomes} == {"old", "new"}
