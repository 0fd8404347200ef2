"""Saves a stage's whole model, whether all ranks ask for it or the first alone."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.meetings import ask_for_errand, stand_by
from hf_flashpipe.distributed.ranks import acting_alone, count_ranks, failing_together, own_rank
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.writing import saves_adapters
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.saving import NO_EXTRAS, SHARD_SIZE, Extras, replace_model, rescue

_unsaved: list[Pipeline] = []  # the latest to be trained: the first rank may ask for it after our script has ended


def keep_until_saved(pipeline: Pipeline) -> None:
    _unsaved[:] = [pipeline]


def forget_unsaved() -> None:
    _unsaved.clear()


def save_model(
    model: nn.Module,
    folder: Path,
    extras: Extras = NO_EXTRAS,
    max_shard_size: int | str = SHARD_SIZE,
    method: str = "save_model",
    state: Mapping[str, Tensor] | None = None,
) -> None:
    """If the save fails, the weights go somewhere else. `state` is a whole state dict, which the first rank writes."""
    if (pipeline := Pipeline.of(model)) is None:
        raise FlashPipeError("The model is not cut into stages. Use its own save_pretrained, or prepare it first.")
    if hasattr(model, "peft_config") and not saves_adapters(model):
        raise FlashPipeError("The model has adapters but no PeftModel to save them. Add them with get_peft_model.")
    own = _Save(method, pipeline.name, model is not pipeline.model, folder, max_shard_size, state is not None)
    with signals.deferring(), watched(pipeline.settings.timeout_seconds):
        ask_for_errand(method, own, pipeline.settings.timeout_seconds)(model, extras, state)


@dataclass(frozen=True)
class _Save:
    """The first rank's request."""

    method: str
    pipeline: str
    is_wrapped: bool  # in a PeftModel
    folder: Path
    max_shard_size: int | str
    has_a_state: bool

    def __call__(
        self, model: nn.Module | None = None, extras: Extras = NO_EXTRAS, state: Mapping[str, Tensor] | None = None
    ) -> None:
        with failing_together():
            if (pipeline := Pipeline.by_name.get(self.pipeline)) is not None and model is None:
                model = pipeline.wrapped if self.is_wrapped else pipeline.model
            if pipeline is None or model is None or (without_adapters(model) is not model) != self.is_wrapped:
                raise FlashPipeError(f"This rank doesn't have that model. Call {self.method} on every process.")
        with signals.deferring(), watched(pipeline.settings.timeout_seconds):
            pipeline.drain()
            try:
                self._write(pipeline, model, extras, state)
            except FlashPipeError as error:
                raise FlashPipeError(f"{error} {_describe_rescue(rescue(model, self.folder))}") from error
            if pipeline in _unsaved:
                forget_unsaved()
            signals.agreed()

    def _write(self, pipeline: Pipeline, model: nn.Module, extras: Extras, state: Mapping[str, Tensor] | None) -> None:
        if not self.has_a_state:
            pipeline.require_equal_copies()
            replace_model(model, self.folder, extras, self.max_shard_size)
            return
        with failing_together():
            if own_rank() == 0:
                with acting_alone():
                    replace_model(model, self.folder, extras, self.max_shard_size, state)


@functools.cache
def stay_for_the_first_rank(timeout_seconds: float) -> None:
    """A script may end with a save on the first rank alone. Call this after the watchdog exists, to leave before it."""

    def stay() -> None:
        if Pipeline.by_name and own_rank() > 0 and not hasattr(sys, "last_value"):  # which an uncaught error sets
            with contextlib.suppress(FlashPipeError, SystemExit):  # the first rank reports them
                stand_by(timeout_seconds)

    if count_ranks() > 1:
        signals.start_listener()
        atexit.register(stay)


def _describe_rescue(place: Path | None) -> str:
    if place is None:
        return "The weights could be written neither beside that folder nor to TMPDIR, and are in memory only."
    return f"The weights are kept in {place}, on the first rank's machine."
