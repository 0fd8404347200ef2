"""The settings of a pipeline."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeGuard

import yaml
from pydantic import Field, InstanceOf, StrictBool, StrictFloat, StrictStr

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_BATCH_ROWS, MAX_WORKERS, require_within
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline.yaml_files import as_mapping, read_mapping
from hf_flashpipe.planner.plan import RECOMPUTE_MODES
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE, SCHEDULES
from hf_flashpipe.validation import (
    Count,
    Counts,
    LayerCounts,
    Mistakes,
    Rate,
    check_fields,
    must_be,
    one_of,
    refuse_unknown_keys,
)

_COUNT_OR_AUTO = must_be('a positive whole number or "auto"')
_SLICE_TOKENS = must_be('"auto", "none" or a positive whole number')
_PARTITION = must_be(
    '"profile", "even", a plan file, or a list of layers per stage, each at least 0.5, like [19, 11] or [18.5, 11.5]'
)
_DESPITE = must_be("a list of some of data, model and lora, like [data]")
_BYTES = must_be("a number of bytes, like 20_000_000_000")


class _Unchosen(str):
    """A default that can be told from the same word given by a user."""


_DEFAULT_SCHEDULE = _Unchosen(DEFAULT_SCHEDULE.name)
for _dumper in (yaml.Dumper, yaml.SafeDumper):
    _dumper.add_representer(_Unchosen, lambda dumper, word: dumper.represent_str(word[:]))


@dataclass
class FlashPipePlugin:
    """How a model is cut into stages and run.

    Args:
        num_stages: by default one per process. With fewer, the other processes become replicas. Or "auto".
        num_microbatches: per pipeline and step. Only slices make more than the step's documents. "auto" follows each
            batch.
        schedule: a name in `SCHEDULES`; by default a plan file's, else "1f1b". "auto" is the fastest that flushes.
        vertical_sync: with "pipedream", gives a batch the same weight version on every stage.
        partition: "profile", "even", a list of layers per stage, which may end in .5, or the path of a plan file.
        replicas: a number for each stage, or "auto". By default they are equal.
        recompute: "none"; "selective" to keep the results of matrix products and attention; "layer" or "stage" to keep
            only each one's input. "auto" is the least that fits: selective layers first, then whole ones.
        num_chunks: per stage, with "interleaved". By default 2.
        trace_steps: the steps, from 1, that the Trainer traces into its output folder.
        timeout_seconds: how long a rank may give no sign of life before the run ends. A slow step doesn't count.
            Every process group waits as long as this or as the default group does, whichever is longer.
        device_memory: the bytes that each rank plans for, in place of what its device has free.
        max_skipped_updates: the run fails once this many updates in a row have had a gradient that is not finite.
        resume_despite: which of "data", "model" and "lora" may differ from those of the checkpoint that is resumed.
        dtype: of the model's weights, however it is loaded. Updates of bfloat16 ones are rounded stochastically.
        shard_optimizer: whether replicas share out the optimizer's state.
        tied_weight: "both" end stages train a tied embedding, or the "last" alone, which sends far less. The first
            stage then has no gradient for it, and its copy is whole only after a drain. Recipes default to "last".
        fp8: whether the layers' linear products run in float8, through torchao. "emulate" does so on any device.
        slice_tokens: the most tokens of a document that pass through a stage together, or "none" to keep it whole.
            "auto" slices where that is faster, or makes the batch fit.
    """

    num_stages: Annotated[Count | Literal["auto"] | None, _COUNT_OR_AUTO] = None
    num_microbatches: Annotated[Count | Literal["auto"], _COUNT_OR_AUTO] = "auto"
    schedule: Annotated[str, one_of(*SCHEDULES, "auto")] = _DEFAULT_SCHEDULE
    vertical_sync: StrictBool = False
    partition: Annotated[StrictStr | InstanceOf[os.PathLike] | LayerCounts, _PARTITION] = "profile"
    replicas: Annotated[Counts | Literal["auto"] | None, must_be('"auto" or a list of positive whole numbers')] = None
    recompute: Annotated[str, one_of(*RECOMPUTE_MODES)] = "auto"
    num_chunks: Count | None = None
    trace_steps: Annotated[Counts | None, must_be("like [3, 4]")] = None
    timeout_seconds: Annotated[StrictFloat, Field(ge=1), must_be("a number, 1 or more")] = 120
    device_memory: Annotated[Annotated[Rate, Field(ge=2**10)] | None, _BYTES] = None
    max_skipped_updates: Count = 3
    resume_despite: Annotated[Sequence[Literal["data", "model", "lora"]] | None, _DESPITE] = None
    dtype: Annotated[str | None, one_of("float32", "bfloat16", None)] = None
    shard_optimizer: StrictBool = True
    tied_weight: Annotated[str | None, one_of("both", "last", None)] = None
    fp8: Annotated[StrictBool | Literal["emulate"], must_be('true, false or "emulate"')] = False
    slice_tokens: Annotated[Count | Literal["auto", "none"] | None, _SLICE_TOKENS] = "auto"

    def __post_init__(self) -> None:
        check_fields(self, "flashpipe.")
        sizes = {name: getattr(self, name) for name in ("num_stages", "num_chunks", "num_microbatches")}
        sizes["replicas"] = 0 if isinstance(self.replicas, str | None) else sum(self.replicas)
        for name, size in sizes.items():
            limit = MAX_BATCH_ROWS if name == "num_microbatches" else MAX_WORKERS
            require_within(limit, size if isinstance(size, int) else 0, f"flashpipe.{name}")
        self._require_schedule("vertical_sync", [name for name, one in SCHEDULES.items() if one.takes_vertical_sync])
        self._require_schedule("num_chunks", [name for name, one in SCHEDULES.items() if one.takes_chunks])
        if self.tied_weight and not SCHEDULES.get(self.schedule, DEFAULT_SCHEDULE).flushes:
            raise FlashPipeError(
                f"flashpipe.tied_weight is set, but under {self.schedule} the first stage trains it. Leave it out."
            )
        if isinstance(self.slice_tokens, int) and not SCHEDULES.get(self.schedule, DEFAULT_SCHEDULE).flushes:
            raise FlashPipeError(
                f"flashpipe.slice_tokens is {self.slice_tokens}, but slices need a flush, which the {self.schedule} "
                "schedule lacks. Use 1f1b, or leave it out."
            )
        if not isinstance(self.replicas, str | None) and self.num_stages not in (None, "auto", len(self.replicas)):
            raise FlashPipeError(
                f"flashpipe.replicas is {self.replicas}. Give one number for each of the {self.num_stages} stages."
            )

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

    def to_yaml(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `from_yaml`."""
        Path(with_home(path)).write_text(yaml.safe_dump({"flashpipe": self.to_section()}, sort_keys=False), "utf-8")

    def to_section(self) -> dict[str, Any]:
        """The fields that were chosen, as plain values."""
        chosen = {field.name: getattr(self, field.name) for field in fields(self)}
        defaults = {field.name: field.default for field in fields(self)} | {"schedule": None}
        return {
            name: os.fspath(value) if isinstance(value, os.PathLike) else list(value) if _is_list(value) else value
            for name, value in chosen.items()
            if value != defaults[name] and not isinstance(value, _Unchosen)
        }

    @classmethod
    def from_section(cls, section: object, hints: Mapping[str, str] | None = None) -> Self:
        values, known = as_mapping(section, "flashpipe"), [field.name for field in fields(cls)]
        with Mistakes() as mistakes:
            with mistakes.noted():
                refuse_unknown_keys(values, known, "flashpipe", hints)
            return cls(**{key: value for key, value in values.items() if key in known})

    @classmethod
    def or_default(cls, plugin: object) -> Self:
        """`plugin` itself; for None, the file that FLASHPIPE_CONFIG names, or else the defaults."""
        if plugin is None:
            return cls.from_yaml(path) if (path := os.environ.get("FLASHPIPE_CONFIG")) else cls()
        if not isinstance(plugin, cls):
            raise FlashPipeError(f"The plugin is {plugin!r}. Pass a FlashPipePlugin.")
        return plugin

    def _require_schedule(self, name: str, takers: list[str]) -> None:
        if getattr(self, name) and self.schedule not in takers:
            raise FlashPipeError(
                f"flashpipe.{name} is set, but belongs to the {takers[0]} schedule, not to {self.schedule}. "
                f"Set flashpipe.schedule to {takers[0]}, or leave it out."
            )


def _is_list(value: object) -> TypeGuard[Sequence[int]]:
    return isinstance(value, Sequence) and not isinstance(value, str)
