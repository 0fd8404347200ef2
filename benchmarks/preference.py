"""DPO with flashpipe and with TRL's DPOTrainer at its best, taking turns on the same pairs.

Each computes the reference model's log-probabilities first, which is not timed. A row's rejected answer is the answer
of the row before.
"""

import argparse
import contextlib
import io
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

from benchmarks.measure import DEVICE
from benchmarks.processes import run_on_processes
from benchmarks.race.job import ADAMW, Clock, Result
from hf_flashpipe import FlashPipeDPOTrainer, FlashPipePlugin
from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.integrations.launch.takeover import take_over
from hf_flashpipe.reports.tables import format_table

_OURS, _BACKBONE, _ALONE, _DDP = "flashpipe", "TRL's loss, launched", "TRL, one process", "TRL under DDP"


class _WithTRLsLoss(FlashPipeDPOTrainer):
    """Any override makes it run TRL's loss on the backbone's outputs, in place of the single pass."""

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        return super()._compute_loss(*args, **kwargs)


def _pairs(arguments: argparse.Namespace) -> list[dict[str, str]]:
    """The first step's are short, to warm up."""
    rows = datasets.Dataset.from_json(arguments.data).take(arguments.pairs * arguments.steps).to_list()
    prompts, answers = [row[arguments.prompt] + "\n" for row in rows], [row[arguments.completion] for row in rows]
    warm_up = [{"prompt": f"{number}\n", "chosen": "yes", "rejected": "no"} for number in range(arguments.pairs)]
    return warm_up + [
        {"prompt": text, "chosen": answers[n], "rejected": answers[n - 1]} for n, text in enumerate(prompts)
    ]


def _train(name: str, arguments: argparse.Namespace, profiles: str) -> tuple[Result, int]:
    kind: Any = {_OURS: FlashPipeDPOTrainer, _BACKBONE: _WithTRLsLoss}.get(name, DPOTrainer)
    clock, options = Clock(), {"flashpipe": FlashPipePlugin(schedule="auto")} if name == _OURS else {}
    os.environ["FLASHPIPE_CACHE"] = profiles
    if name == _BACKBONE:  # as a script, where each process runs the head on its own pairs only
        take_over(FlashPipePlugin())
    datasets.disable_progress_bars()

    class Report(TrainerCallback):
        def on_log(self, *_: Any, **kwargs: Any) -> None:
            if "loss" in kwargs["logs"]:
                clock.step_done(kwargs["logs"]["grad_norm"])  # the loss starts at log 2, whatever the model

    at_once = arguments.pairs if name == _OURS else arguments.pairs_per_pass
    with contextlib.redirect_stdout(io.StringIO()):
        args = DPOConfig(
            f"{profiles}/out",
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=1 if name == _OURS else arguments.pairs // at_once // count_ranks(),
            max_steps=arguments.steps + 1,
            train_sampling_strategy="sequential",
            max_length=arguments.max_length,
            precompute_ref_log_probs=True,
            pad_to_multiple_of=None,
            gradient_checkpointing=False,
            ddp_find_unused_parameters=False,
            learning_rate=ADAMW["lr"],
            bf16=DEVICE.type == "cuda",
            use_cpu=DEVICE.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = datasets.load_from_disk(f"{profiles}/pairs")
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        trainer = kind(
            arguments.model, args=args, train_dataset=rows, processing_class=tokenizer, callbacks=[Report()], **options
        )
        trainer.train()
    counts = [entry["num_tokens"] for entry in trainer.state.log_history if "loss" in entry]
    return clock.result, counts[-1] - counts[0]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a JSON file with prompts and answers")
    parser.add_argument("--prompt", default="question")
    parser.add_argument("--completion", default="answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--processes", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--pairs", type=int, default=8, help="per step, on all processes together")
    parser.add_argument("--pairs_per_pass", type=int, default=1, help="for TRL; give its fastest")
    parser.add_argument("--max_length", type=int, default=320)
    parser.add_argument("--steps", type=int, default=1, help="timed in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    arguments = parser.parse_args(argv)

    on_gpus = DEVICE.type == "cuda"
    runs: dict[str, list[tuple[Result, int]]] = {name: [] for name in (_OURS, _BACKBONE, _ALONE, _DDP)}
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset.from_list(_pairs(arguments)).save_to_disk(f"{folder}/pairs")
        for _ in range(arguments.rounds):
            for name, own in runs.items():
                count, threads = (1, arguments.processes) if name == _ALONE else (arguments.processes, 1)
                own.append(run_on_processes(count, _train, name, arguments, folder, threads=threads, on_gpus=on_gpus))

    speeds = {name: [tokens / sum(result.seconds) for result, tokens in own] for name, own in runs.items()}
    rows = [
        (
            name,
            f"{statistics.median(own):,.0f} ({min(own):,.0f}-{max(own):,.0f})",
            f"{statistics.median(speeds[_OURS]) / statistics.median(own):.2f}",
            f"{max(result.peak_bytes for result, _ in runs[name]) / 1e9:.2f}",
            f"{runs[name][0][0].losses[-1]:.4f}",
        )
        for name, own in speeds.items()
    ]
    print(format_table(("contender", "tokens/s (range)", "ours / it", "peak GB", "gradient norm"), rows))
    norms = [own[0][0].losses[-1] for own in runs.values()]
    return int(not math.isclose(min(norms), max(norms), rel_tol=2e-2 if on_gpus else 1e-3))


if __name__ == "__main__":
    sys.exit(main())
