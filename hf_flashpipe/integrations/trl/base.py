"""What TRL's trainers share: TRL prepares the model and the data, and our Trainer does the rest."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.setup import settings_for, step_workload, trainer_cutter
from hf_flashpipe.integrations.trainer.options import Case, loading_options, refuse_unsupported_options
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.head import overriding
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin


@contextlib.contextmanager
def building(
    trainer: FlashPipeTrainer,
    given: dict[str, Any],
    plugin: FlashPipePlugin | None,
    *,
    rows_per_item: int = 1,
    reads: str | None = None,
    loads_whole: bool = False,
    for_trl: dict[str, Any] | None = None,
    unsupported: Iterable[Case] = (),
    **for_ours: Any,
) -> Iterator[None]:
    """Around the constructor of TRL's trainer, which calls ours once it has added the adapters and tokenised the data.

    `given` are its arguments, and are changed in place. It alone sees the settings `for_trl`, and ours gets `for_ours`.
    """
    model, args, for_trl = given["model"], given["args"], dict(for_trl or {})
    checkpointing = args.gradient_checkpointing_kwargs or {}
    cases = [
        ("activation_offloading", getattr(args, "activation_offloading", False), "use flashpipe.recompute instead"),
        ("gradient_checkpointing_kwargs['selective']", checkpointing.get("selective"), "use flashpipe.recompute"),
        ("peft_config", getattr(given.get("peft_config"), "is_prompt_learning", False), "it adds virtual tokens"),
        *loading_options(model, quantization_config=given.get("quantization_config")),
        *unsupported,
    ]
    settings = settings_for(plugin, use_cpu=args.use_cpu)
    refuse_unsupported_options(args, given, cases, settings.schedule)
    cutter = trainer_cutter(settings, args)
    if not isinstance(model, nn.Module):
        given["model"] = os.fspath(model)
    if not cutter.batch_per_process:  # a script's model is loaded by TRL, and cut when it trains
        if (length := getattr(args, "max_length", None)) and (rows_per_item > 1 or not isinstance(model, nn.Module)):
            workload = step_workload(args, length, rows_per_item=rows_per_item)  # before it is tokenised
            cutter.workload = dataclasses.replace(workload, reads=reads)
        if not (isinstance(model, nn.Module) or loads_whole):
            given["model"] = _load_own_part(cutter, given)
            for_trl["model_init_kwargs"] = None  # or TRL would warn that they are ignored
    if changed := {name: vars(args).get(name) for name, value in for_trl.items() if vars(args).get(name) != value}:
        given["args"] = copy.copy(args)
        vars(given["args"]).update(for_trl)
    with overriding(trainer, keywords_from_subclass={"flashpipe": cutter, **for_ours}):
        yield
    vars(trainer.args).update(changed)


class UnderTRL(FlashPipeTrainer):
    """The parent that a trainer of TRL's calls. It adds the keywords which TRL can't pass on."""

    keywords_from_subclass: dict[str, Any]

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__(model, **keywords, **self.keywords_from_subclass)


def _load_own_part(cutter: Cutter, given: dict[str, Any]) -> nn.Module:
    args = given["args"]
    loading = dict(vars(args).get("model_init_kwargs") or {})
    quantization = given.pop("quantization_config", None)
    if quantization is not None and loading.setdefault("quantization_config", quantization) is not quantization:
        raise FlashPipeError("quantization_config is in model_init_kwargs too. Give it once.")
    if getattr(args, "trust_remote_code", False):
        loading.setdefault("trust_remote_code", True)
    return without_adapters(cutter.load(given["model"], given.get("peft_config"), **loading).model)


def short_name(model: Any) -> str:
    return Path(model.config.name_or_path if hasattr(model, "config") else model).name
