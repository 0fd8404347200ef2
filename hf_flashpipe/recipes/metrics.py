"""Writes a run's figures as JSON lines."""

import contextlib
import json
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

METRICS = ("metrics.jsonl", "eval_metrics.jsonl")
_WHOLE_LINE = re.compile(r'\{"step": (\d+)[^{]*\}\n')


class MetricsWriter(TrainerCallback):
    """`metrics.jsonl` gets a line per logged step, and `eval_metrics.jsonl` one per evaluation."""

    def __init__(self, folder: Path, count_tokens: Callable[[], int]) -> None:
        """`count_tokens` gives those that all pipelines have trained on so far."""
        self.training_file, self.evaluation_file = (folder / name for name in METRICS)
        self._count_tokens = count_tokens
        self._tokens = 0
        self._since = self._step_end = 0.0
        self._has_evaluated = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        with _only_warning(self.training_file):
            for path in (self.training_file, self.evaluation_file):
                _keep_up_to(path, state.global_step)
            self.training_file.touch()
        self._tokens = self._count_tokens()
        self._since = time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Leaves out an evaluation and its answers, so that tokens over seconds is the training's speed."""
        if self._has_evaluated:
            self._since += time.perf_counter() - max(self._since, self._step_end)
            self._has_evaluated = False

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step_end = time.perf_counter()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = {"step": state.global_step, **kwargs["logs"]}
        if "eval_loss" in logs:
            self._has_evaluated = True
            _append(self.evaluation_file, logs)
        elif "loss" in logs:
            now, tokens = time.perf_counter(), self._count_tokens()
            since_last = {"tokens": tokens - self._tokens, "seconds": round(now - self._since, 4)}
            _append(self.training_file, logs | since_last)
            self._tokens = tokens
            self._since = now


def _keep_up_to(path: Path, step: int) -> None:
    """The whole file is set aside until the result that it tells of is replaced. A killed run may leave half a line."""
    lines = path.read_text("utf-8").splitlines(keepends=True) if path.exists() else []
    kept = [line for line in lines if (whole := _WHOLE_LINE.fullmatch(line)) and step and int(whole[1]) <= step]
    if kept != lines:
        earlier = path.with_suffix(".earlier.jsonl")
        path.unlink() if earlier.exists() else path.rename(earlier)
        if kept:
            path.write_text("".join(kept), "utf-8")


def _append(path: Path, line: dict[str, Any]) -> None:
    with _only_warning(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


@contextlib.contextmanager
def _only_warning(path: Path) -> Iterator[None]:
    """A run is worth more than its log."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"{path} will have gaps, as it can't be written: {error.strerror}.", stacklevel=1)
