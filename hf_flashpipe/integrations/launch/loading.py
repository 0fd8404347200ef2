"""A script's own `from_pretrained` reads one stage on each rank."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import PartialState
from transformers import GenerationMixin, PreTrainedModel, TrainingArguments

from hf_flashpipe.console import report
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.loading import PLACEMENT_OPTIONS, Pretrained
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline

# What the Auto classes add, and what older scripts pass to no effect.
_OF_NO_USE = ("_from_auto", "_from_pipeline", "_commit_hash", "name_or_path", "adapter_kwargs", "from_tf", "from_flax")


class StageLoader:
    """It takes over until training starts. A model that is loaded later is for the script's own use, and whole."""

    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._in_turns = False

    def install(self) -> None:
        stock = vars(PreTrainedModel)["from_pretrained"].__func__

        @functools.wraps(stock)
        def from_pretrained(kind: Any, *args: Any, **options: Any) -> Any:
            has_trained = any(pipeline.tokens_trained for pipeline in Pipeline.by_name.values())
            if has_trained or not issubclass(kind, GenerationMixin):
                return stock(kind, *args, **options)
            return self._load(functools.partial(stock, kind), kind, *args, **options)

        PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]
        for owner, name in ((PartialState, "_goes_first"), (TrainingArguments, "main_process_first")):
            setattr(owner, name, self._noting_turns(getattr(owner, name), is_generator=owner is PartialState))

    def _load(
        self, stock: Callable[..., Any], kind: type[PreTrainedModel], pretrained_model_name_or_path: Any, **options: Any
    ) -> Any:
        name = pretrained_model_name_or_path
        try:
            if (options.get("adapter_kwargs") or {}).get("_adapter_model_path") or name is None:
                raise FlashPipeError("It comes with an adapter, or from a state dict.")
            own = {key: value for key, value in options.items() if key not in _OF_NO_USE}
            dtype = own.pop("dtype", None) or own.pop("torch_dtype", None) or "auto"
            pretrained = Pretrained(name, dtype=dtype, kind=kind, is_placed=True, **own)
            pretrained.require_loadable()
        except FlashPipeError as error:
            warnings.warn(f"Every process loads {name} whole, into host memory. {error}", stacklevel=3)
            return stock(name, **{key: value for key, value in options.items() if key not in PLACEMENT_OPTIONS})
        if self._in_turns:
            raise FlashPipeError(
                f"{os.fspath(name)} is loaded inside main_process_first, but the stages are planned together. Move "
                "from_pretrained out of that block: each process reads only its own part."
            )
        model = self._cutter.load_pretrained(pretrained, None).model
        if own_rank() == 0:
            report(
                "That plan is for training all weights. Memory is planned anew for the script's batches and adapters."
            )
        return model

    def _noting_turns(self, method: Callable[..., Any], is_generator: bool) -> Callable[..., Any]:
        manager = contextlib.contextmanager(method) if is_generator else method

        def noting(*args: Any, **kwargs: Any) -> Iterator[None]:
            with manager(*args, **kwargs):
                before = self._in_turns
                self._in_turns = True
                try:
                    yield
                finally:
                    self._in_turns = before

        return noting if is_generator else contextlib.contextmanager(noting)
