"""Writes a run's figures as JSON lines."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class MetricsWriter(TrainerCallback):
    """`metrics.jsonl` gets a line per logged step, and `eval_metrics.jsonl` one per evaluation."""

    def __init__(self, folder: Path, count_tokens: Callable[[], int]) -> None:
        """`count_tokens` gives those that all pipelines have trained on so far."""
        self.training_file, self.evaluation_file = folder / "metrics.jsonl", folder / "eval_metrics.jsonl"
        self._count_tokens, self._tokens = count_tokens, 0
        self._since = 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.training_file.write_text(_lines_up_to(self.training_file, state.global_step), "utf-8")
        if evaluations := _lines_up_to(self.evaluation_file, state.global_step):
            self.evaluation_file.write_text(evaluations, "utf-8")
        else:
            self.evaluation_file.unlink(missing_ok=True)
        self._tokens, self._since = self._count_tokens(), time.perf_counter()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = {"step": state.global_step, **kwargs["logs"]}
        if "eval_loss" in logs:
            self._since += logs["eval_runtime"]  # so that tokens over seconds is the training speed
            _append(self.evaluation_file, logs)
        elif "loss" in logs:
            now, tokens = time.perf_counter(), self._count_tokens()
            since_last = {"tokens": tokens - self._tokens, "seconds": round(now - self._since, 4)}
            _append(self.training_file, logs | since_last)
            self._tokens, self._since = tokens, now


def _lines_up_to(path: Path, step: int) -> str:
    """What a run that resumes at `step` keeps. The run that was killed may have left half a line."""
    lines = path.read_text("utf-8").splitlines(keepends=True) if step and path.exists() else []
    return "".join(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step)


def _append(path: Path, line: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")
