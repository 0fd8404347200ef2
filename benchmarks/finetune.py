"""Fine-tunes one model on the same rows with flashpipe and with its peers, taking turns, and compares them.

It uses the GPUs if there are any. Every run is a fresh set of processes, with one untimed step on short rows first.
"""

import argparse
import contextlib
import functools
import json
import math
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from torch.multiprocessing.spawn import ProcessException

from benchmarks.measure import DEVICE
from benchmarks.processes import run_on_processes
from benchmarks.race import entries, slow_link
from benchmarks.race.entries import Entry
from benchmarks.race.job import Clock, Job, Result
from benchmarks.race.jobs import plain_job, untied, with_equal_rows
from benchmarks.race.report import print_share_of_limit, print_table
from hf_flashpipe.commands.doctor import describe_environment

_HEATS = list(dict.fromkeys(entry.heat for entry in entries.PEERS))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file with prompt and completion columns")
    parser.add_argument("--prompt", default="question")
    parser.add_argument("--completion", default="answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--processes", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rows", type=int, default=16, help="per step, on all processes together")
    parser.add_argument("--length", type=int, help="join the file's rows, end to end, into rows of so many tokens")
    parser.add_argument("--steps", type=int, default=1, help="timed in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--rows_per_pass", type=int, default=1, help="for TRL, DDP and FSDP2; give their fastest")
    parser.add_argument("--rows_per_microbatch", type=int, default=1, help="likewise for torch's pipelining")
    parser.add_argument("--checkpointing", action="store_true", help="for peers that would not fit without")
    parser.add_argument("--bf16", action=argparse.BooleanOptionalAction, default=DEVICE.type == "cuda")
    parser.add_argument("--rate", default="1gbit", help="of the slow link, each way")
    parser.add_argument("--heats", nargs="+", choices=_HEATS, default=_HEATS)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the other contenders, as the table names them")
    parser.add_argument("--ablate", action="store_true", help="run flashpipe without each saving, in place of peers")
    parser.add_argument("--json", type=Path, help="also write every run here, after each")
    arguments = parser.parse_args(argv)
    if arguments.processes < 2:
        parser.error("a pipeline needs --processes 2 or more")
    shared = [entry.name for entry in entries.PEERS[1:] if entry.processes == "all" or DEVICE.type == "cuda"]
    sharers = arguments.processes if set(arguments.only or shared) & set(shared) else 1
    if arguments.rows % (sharers * math.lcm(arguments.rows_per_pass, arguments.rows_per_microbatch)):
        parser.error("--rows must share out evenly over the processes, in whole passes and micro-batches")
    return arguments


def _run_entry(entry: Entry, job: Job) -> Result:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore")
    entry.run(job, clock := Clock())
    return clock.result


def _launch(entry: Entry, job: Job, arguments: argparse.Namespace) -> Result:
    """A run that fails, as a peer may for want of memory, gives a result with no steps."""
    on_gpus, count = DEVICE.type == "cuda", arguments.processes
    options: dict[str, Any] = {"on_gpus": on_gpus}
    if entry.processes == "one on a CPU" and not on_gpus:
        count, options["threads"] = 1, count
    try:
        with contextlib.ExitStack() as stack:
            if entry.heat == entries.SLOW_LINK:
                name = stack.enter_context(slow_link.slow_link(count, arguments.rate))
                options["before_joining"] = functools.partial(slow_link.join, name)
            return run_on_processes(1 if entry.processes == "one" else count, _run_entry, entry, job, **options)
    except (OSError, ProcessException) as error:
        return Result(note=f"failed: {str(error).strip().splitlines()[-1]}")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    chosen = entries.ABLATIONS if arguments.ablate else [e for e in entries.PEERS if e.heat in arguments.heats]
    if unknown := set(arguments.only or ()) - {entry.name for entry in chosen}:
        raise SystemExit(f"--only names {', '.join(sorted(unknown))}, which these heats don't have.")
    chosen = [entry for entry in chosen if not arguments.only or entry.name in ("flashpipe", *arguments.only)]
    results: dict[Entry, list[Result]] = {entry: [] for entry in chosen}
    print(", ".join(f"{name} {value}" for name, value in describe_environment().items()), flush=True)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        jobs = dict.fromkeys(_HEATS, job := plain_job(arguments, folder)) | {entries.EQUAL_ROWS: with_equal_rows(job)}
        if any(entry.heat == entries.UNTIED for entry in chosen):
            jobs[entries.UNTIED] = untied(job, folder)
        for turn in range(arguments.rounds):
            for entry, runs in results.items():
                if turn and entry.heat == entries.UNTIED:  # it is there for the bytes, which don't vary
                    continue
                runs.append(_launch(entry, jobs[entry.heat], arguments))
                outcome = f"{sum(runs[-1].seconds):.1f} s {runs[-1].note.partition(chr(10))[0]}"
                print(f"round {turn + 1}, {entry.heat}, {entry.name}: {outcome}", file=sys.stderr, flush=True)
                if arguments.json:
                    rows = [
                        {"heat": e.heat, "name": e.name, **asdict(run)} for e, own in results.items() for run in own
                    ]
                    arguments.json.write_text(json.dumps(rows, indent=1), "utf-8")

    agreed = print_table(results, jobs)
    if arguments.steps > 1:
        for entry, runs in results.items():
            print(f"Losses, {entry.heat}, {entry.name}: {' '.join(f'{loss:.4f}' for loss in runs[0].losses)}")
    if (ours := results.get(entries.PEERS[0])) and all(run.seconds for run in ours):
        print_share_of_limit(job, ours, arguments.processes)
        print(f"Its last step, under {ours[-1].note}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
