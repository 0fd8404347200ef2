"""The settings of a pipeline."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Self

from hf_flashpipe.errors import FlashPipeError, refuse_unknown_keys
from hf_flashpipe.planner.plan import RECOMPUTE_MODES
from hf_flashpipe.schedules.catalogue import SCHEDULES
from hf_flashpipe.training.yaml_files import as_mapping, read_mapping


class _Unchosen(str):
    """A default that can be told from the same word given by a user."""


_DEFAULT_SCHEDULE = _Unchosen("1f1b")


@dataclass
class FlashPipePlugin:
    """How a model is cut into stages and run.

    Attributes:
        num_stages: by default one per process. With fewer, the other processes become replicas. Or "auto".
        num_microbatches: per pipeline and step, and never more than the step's documents. "auto" follows each batch.
        schedule: a name in `SCHEDULES`; by default a plan file's, else "1f1b". "auto" is the fastest that flushes.
        vertical_sync: with "pipedream", gives a batch the same weight version on every stage.
        partition: "profile", "even", a list of layers per stage, or the path of a plan file.
        replicas: a number for each stage, or "auto". By default they are equal.
        recompute: "none"; "selective" to keep the results of matrix products and attention; "layer" or "stage" to keep
            only each one's input. "auto" is the least that fits: selective layers first, then whole ones.
        num_chunks: per rank, with "interleaved". By default 2.
        trace_steps: the steps, from 1, that the Trainer traces into its output folder.
        timeout_seconds: how long a rank may give no sign of life before the run ends. A slow step doesn't count.
            Every process group waits as long as this or as the default group does, whichever is longer.
        device_memory: the bytes that each rank plans for, in place of what its device has free.
    """

    num_stages: int | str | None = None
    num_microbatches: int | str = "auto"
    schedule: str = _DEFAULT_SCHEDULE
    vertical_sync: bool = False
    partition: str | os.PathLike[str] | list[int] = "profile"
    replicas: list[int] | str | None = None
    recompute: str = "auto"
    num_chunks: int | None = None
    trace_steps: list[int] | None = None
    timeout_seconds: float = 120
    device_memory: float | None = None

    def __post_init__(self) -> None:
        count = 'a positive whole number or "auto"'
        self._require("num_stages", self.num_stages in (None, "auto") or _is_count(self.num_stages), count)
        self._require("num_microbatches", self.num_microbatches == "auto" or _is_count(self.num_microbatches), count)
        self._require_one_of("schedule", [*SCHEDULES, "auto"])
        self._require_one_of("recompute", RECOMPUTE_MODES)
        is_size = isinstance(self.device_memory, int | float) and 2**10 <= self.device_memory < math.inf
        self._require("device_memory", self.device_memory is None or is_size, "a number of bytes, like 20_000_000_000")
        self._require("vertical_sync", isinstance(self.vertical_sync, bool), "true or false")
        self._require_schedule("vertical_sync", "pipedream")
        self._require("num_chunks", self.num_chunks is None or _is_count(self.num_chunks), "a positive whole number")
        self._require_schedule("num_chunks", "interleaved")
        is_time = type(self.timeout_seconds) in (int, float) and self.timeout_seconds >= 1
        self._require("timeout_seconds", is_time, "a number, 1 or more")
        self._require("trace_steps", self.trace_steps is None or _is_list_of_counts(self.trace_steps), "like [3, 4]")
        self._require(
            "partition",
            isinstance(self.partition, str | os.PathLike) or _is_list_of_counts(self.partition),
            '"profile", "even", a plan file, or a list with at least one layer per stage',
        )
        if self.replicas not in (None, "auto"):
            self._require("replicas", _is_list_of_counts(self.replicas), '"auto" or a list of positive whole numbers')
            fits = self.num_stages in (None, "auto", len(self.replicas or ()))
            self._require("replicas", fits, f"one number for each of the {self.num_stages} stages")

    @property
    def takes_any_schedule(self) -> bool:
        """Whether a plan file may bring its own."""
        return self.schedule == "auto" or isinstance(self.schedule, _Unchosen)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read the `flashpipe:` section of a recipe or any other YAML file."""
        content = read_mapping(path)
        if "flashpipe" not in content:
            raise FlashPipeError(f"{path} has no `flashpipe:` section. Put the plugin's fields under that key.")
        return cls.from_section(content["flashpipe"])

    @classmethod
    def from_section(cls, section: object) -> Self:
        values = as_mapping(section, "flashpipe")
        refuse_unknown_keys(values, [field.name for field in fields(cls)], "flashpipe")
        return cls(**values)

    @classmethod
    def or_default(cls, plugin: Any) -> Self:
        """`plugin` itself; for None, the file that FLASHPIPE_CONFIG names, or else the defaults."""
        if plugin is None:
            return cls.from_yaml(path) if (path := os.environ.get("FLASHPIPE_CONFIG")) else cls()
        if not isinstance(plugin, cls):
            raise FlashPipeError(f"The plugin is {plugin!r}. Pass a FlashPipePlugin.")
        return plugin

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise FlashPipeError(f"flashpipe.{name} is {getattr(self, name)!r}. It must be {expected}.")

    def _require_schedule(self, name: str, schedule: str) -> None:
        if getattr(self, name) and self.schedule != schedule:
            raise FlashPipeError(
                f"flashpipe.{name} is set, but belongs to the {schedule} schedule, not to {self.schedule}. "
                f"Set flashpipe.schedule to {schedule}, or leave it out."
            )

    def _require_one_of(self, name: str, choices: Collection[str]) -> None:
        self._require(name, getattr(self, name) in choices, f"one of: {', '.join(choices)}")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _is_list_of_counts(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_count, value))
