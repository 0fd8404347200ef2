"""The settings of a pipeline."""

import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Self

from hf_flashpipe.errors import FlashPipeError, refuse_unknown_keys
from hf_flashpipe.schedules.orders import SCHEDULES
from hf_flashpipe.training.yaml_files import as_mapping, read_mapping


@dataclass
class FlashPipePlugin:
    """How a model is cut into stages and run.

    Attributes:
        num_stages: one per process, which is also the default and what "auto" gives.
        num_microbatches: per step, and never more than the step's documents. "auto" follows each batch's size.
        schedule: "1f1b" or "gpipe". "auto" gives "1f1b".
        vertical_sync: belongs to the PipeDream schedule, which this release lacks, so it must be false.
        partition: "profile", "even", a list of layers per stage, or the path of a plan file.
        replicas: per stage. This release runs one of each.
        recompute: "none", "layer", or "stage" to keep only the stage's input. "auto" gives "layer".
    """

    num_stages: int | str | None = None
    num_microbatches: int | str = "auto"
    schedule: str = "1f1b"
    vertical_sync: bool = False
    partition: str | os.PathLike[str] | list[int] = "profile"
    replicas: list[int] | str | None = None
    recompute: str = "auto"

    def __post_init__(self) -> None:
        count = 'a positive whole number or "auto"'
        self._require("num_stages", self.num_stages in (None, "auto") or _is_count(self.num_stages), count)
        self._require("num_microbatches", self.num_microbatches == "auto" or _is_count(self.num_microbatches), count)
        self._require_one_of("schedule", [*SCHEDULES, "auto"])
        self._require_one_of("recompute", ["auto", "none", "layer", "stage"])
        self._require("vertical_sync", not self.vertical_sync, "false, as this release has no pipedream schedule")
        self._require(
            "partition",
            isinstance(self.partition, str | os.PathLike) or _is_list_of_counts(self.partition),
            '"profile", "even", a plan file, or a list with at least one layer per stage',
        )
        one_each = _is_list_of_counts(self.replicas) and set(self.replicas or ()) == {1}
        self._require("replicas", self.replicas in (None, "auto") or one_each, "one per stage in this release")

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

    def _require_one_of(self, name: str, choices: Collection[str]) -> None:
        self._require(name, getattr(self, name) in choices, f"one of: {', '.join(choices)}")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _is_list_of_counts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_count, value))
