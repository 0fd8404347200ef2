"""Reads a pretrained model one stage at a time."""

import contextlib
import copy
import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_flashpipe.distributed.ranks import draw_seed, private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.empty import build_empty_model, use_attention
from hf_flashpipe.models.exactness.check import agree_on_family, find_family
from hf_flashpipe.models.experts.four_bits import has_4_bit_experts
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.layer_kernels.hub import ask_for_hub_kernels
from hf_flashpipe.models.transformers_private import (
    initialize,
    load_tensors,
    takes_hub_kernels_unasked,
)
from hf_flashpipe.models.weights.classes import model_class, other_model_class, require_known
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.models.weights.inheritance import PROCESSOR_FILES, Inheritance
from hf_flashpipe.models.weights.quantization import prepare_to_load, settings_to_load_with, stored_settings
from hf_flashpipe.models.weights.resizing import with_rows
from hf_flashpipe.paths import with_home

_VALUES_PER_READ = 2**24
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# What these ask for is what happens anyway.
_ALWAYS_SATISFIED = {"use_safetensors": (True,), "low_cpu_mem_usage": (True, False)}
_FLOATING = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Unread:
    """In the place of a safetensors slice, whose shard would have to be downloaded first."""

    read: Callable[[], torch.Tensor]
    get_dtype: Callable[[], str]

    def __getitem__(self, _: object) -> torch.Tensor:
        return self.read()


class Pretrained:
    """A model's folder or hub name, with `from_pretrained`'s keywords. Building one reads the config alone."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        **options: Any,
    ) -> None:
        self.name = with_home(name)
        self._paths: dict[str, str | None] = {}
        self._stored_config: dict[str, Any] = {}
        self.tensors_read: set[str] = set()
        options = {
            key: value
            for key, value in options.items()
            if value is not None and value not in _ALWAYS_SATISFIED.get(key, ())
        }
        self._hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
        self.is_trusted = options.pop("trust_remote_code", False)
        quantization = options.pop("quantization_config", None)
        dtype = options.pop("dtype", options.pop("torch_dtype", torch.float32))
        vocabulary = options.pop("vocabulary", None)
        auto_class = options.pop("auto_class", None)
        self._freezes_tower = options.pop("freeze_tower", False)
        self._uses_hub_kernels = bool(options.pop("use_kernels", takes_hub_kernels_unasked()))
        if (attention := options.pop("attn_implementation", NAME)) != NAME:
            warnings.warn(f"A pipeline packs documents, so it uses {NAME} attention, not {attention}.", stacklevel=3)

        # Layers that were left out on purpose stay out.
        self._keeps_unread = not ("config" in options or "num_hidden_layers" in options)
        self.config = options.pop("config", None)
        if self.config is None:
            self.config, options = self._read_config(options)
        else:
            self.config = copy.deepcopy(self.config)
            self.config.update({key: options.pop(key) for key in list(options) if hasattr(self.config, key)})
        if options:
            raise FlashPipeError(
                f"load_model can't honour {', '.join(options)}. Leave that out, or load the whole model with "
                "from_pretrained and pass it to prepare."
            )
        if auto_class is None:
            self.kind = model_class(self.name, self.config, self.is_trusted, **self._hub_options)
        else:
            self.kind = other_model_class(self.name, self.config, auto_class)
            self._keeps_unread &= self.kind.can_generate()  # or it would keep the language model's head
        self.dtype = _resolve_dtype((self.config.dtype or self._dtype_of_the_weights()) if dtype == "auto" else dtype)
        self.quantization = settings_to_load_with(self.config, quantization)
        if self.kind.config_class is type(text := self.config.get_text_config()) and text is not self.config:
            self.config = text
            self._stored_config = {}
            self._keeps_unread = False
        self._stored_vocabulary = self.vocabulary
        self.resize(vocabulary)

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    def resize(self, vocabulary: int | None) -> None:
        """The embedding and the head will be loaded with this many rows. New ones are the mean of the others."""
        if vocabulary not in (None, self.vocabulary):
            self.config = copy.deepcopy(self.config)
            self.config.get_text_config().vocab_size = vocabulary

    @property
    def is_offline(self) -> bool:
        """Whether it is a model on the hub, of which only the cache may be read."""
        return not Path(self.name).exists() and bool(is_offline_mode() or self._hub_options.get("local_files_only"))

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or stored_settings(self.config))

    @functools.cached_property
    def family(self) -> Family:
        return find_family(self.kind, self.config)

    def agree_on_family(self) -> None:
        """Collective."""
        self.family = agree_on_family(self.kind, self.config)

    def require_loadable(self) -> None:
        """Reads no weights."""
        self.require_weights()
        assert self.family

    def require_weights(self) -> None:
        """Where they can't be downloaded, some must be here. A machine may hold the shards of its own stages alone."""
        files = sorted(set(self._files_by_tensor().values()))
        if self.is_offline and not any(map(self._find, files)):
            raise self._not_cached("its weights")

    def unread_tensors(self, read: Collection[str]) -> dict[str, torch.Tensor]:
        """Mapped. `read` are those that any stage has read. The rest, such as next-token layers, no module takes."""
        is_tied, unread = getattr(self.config, "tie_word_embeddings", False), {}
        if self._keeps_unread:
            for name, file in self._files_by_tensor().items():
                if name not in read and not (is_tied and name.endswith(f"{self.family.head}.weight")):
                    with self._open(file) as tensors:
                        unread[name] = tensors.get_tensor(name)
        return unread

    def empty_model(self, device: torch.device = _CPU, *, quantized: bool = True) -> PreTrainedModel:
        """`device` is where its weights will go."""
        family, model = self.family, build_empty_model(self.kind, self.config, self.dtype)
        family.attach_to(model)
        use_attention(model)
        ask_for_hub_kernels(model, self._uses_hub_kernels)
        if quantized and self.is_quantized:
            prepare_to_load(model, copy.deepcopy(self.quantization), device)
        self.freeze_tower(model)
        model.name_or_path = self.name
        if family.predicts_tokens and self._find(GENERATION_CONFIG_NAME) is not None:
            model.generation_config = GenerationConfig.from_pretrained(self.name, **self._hub_options)
        return model

    def load_into(self, model: PreTrainedModel, device: torch.device, *, has_bar: bool = False) -> None:
        """Fill the parameters that `model` still has. No other tensor is read, and no other shard downloaded."""
        family, retie = self.family, self.family.is_tied(model)
        read_to = _CPU if has_4_bit_experts(model.config) else device
        tensors = {
            name: _Unread(
                functools.partial(self._read, file, name, read_to), functools.partial(self._stored_dtype, file, name)
            )
            for name, file in self._files_by_tensor().items()
        }
        embedding, head = f"{family.embedding}.weight", f"{family.head}.weight"
        is_stored = any(name.endswith(f"{family.embedding.rpartition('.')[2]}.weight") for name in tensors)
        if not is_stored and head in tensors and self.config.tie_word_embeddings:
            tensors[embedding] = tensors.pop(head)

        if mismatched := load_tensors(model, tensors, self.dtype, device, has_bar):
            name, stored, expected = min(mismatched)
            raise FlashPipeError(
                f"{name} is {tuple(stored)} in {self.name}, but the config makes it {tuple(expected)}. "
                "Check that the config fits the weights."
            )
        if retie:
            shared, second = model.get_parameter(embedding), model.get_parameter(head)
            if not (shared.is_meta or second.is_meta or torch.equal(shared, second)):
                raise FlashPipeError(
                    f"The config of {self.name} ties the head to the embedding, but their weights differ. "
                    "Set tie_word_embeddings to false."
                )
            model.get_submodule(family.head).weight = shared
        new_head = model.get_submodule(family.head)
        if not family.predicts_tokens:
            with private_randomness(draw_seed(), device):  # every stage draws, which keeps their generators in step
                if all(parameter.is_meta for parameter in new_head.parameters()):
                    initialize(model, new_head.to_empty(device=device))
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise FlashPipeError(f"{self.name} has no tensor {name}. Check that its config fits its weights.")
        nn.Module.to(model, device)
        self.freeze_tower(model)
        found = map(Path, filter(None, map(self._find, PROCESSOR_FILES if family.non_text_modules else ())))
        files = {path.name: path.read_bytes() for path in found}
        was_resized = self.vocabulary != self._stored_vocabulary
        Inheritance(self._stored_config, files, was_resized=was_resized).attach_to(model)

    def freeze_tower(self, model: PreTrainedModel) -> None:
        """If that was asked for. Adapters that are added to it later need this again."""
        if self._freezes_tower:
            for name in self.family.picture_modules:
                model.get_submodule(name).requires_grad_(False)

    def _read_config(self, overrides: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
        try:
            if not (stored := PreTrainedConfig.get_config_dict(self.name, **self._hub_options)[0]):
                raise FlashPipeError(
                    f"{self.name} has no config.json. Give a folder that save_pretrained wrote. To go on from an "
                    "adapter, give its base model here, and the adapter in a recipe's lora.adapter."
                )
            require_known(self.name, stored, self.is_trusted)
            self._stored_config = {key: value for key, value in stored.items() if key not in overrides}
            config, unused = AutoConfig.from_pretrained(
                self.name,
                return_unused_kwargs=True,
                trust_remote_code=self.is_trusted,
                **self._hub_options,
                **overrides,
            )
        except FlashPipeError:
            raise
        except Exception as error:  # a bad field raises whatever its check does
            raise self._unreadable(error, "Give a valid config.json, its folder, or a hub name open to you") from error
        return config, {key: value for key, value in unused.items() if key in overrides}

    def _find(self, file: str) -> str | None:
        """The file's local path, after downloading it if need be, or None if the model has no such file."""
        if file not in self._paths:
            try:
                self._paths[file] = find_file(self.name, file, **self._hub_options)
            except OSError as error:
                raise self._unreadable(error, f"Check the connection and the free space for {file}") from error
        return self._paths[file]

    def _not_cached(self, what: str) -> FlashPipeError:
        mode = "HF_HUB_OFFLINE" if is_offline_mode() else "local_files_only"
        return FlashPipeError(
            f"{self.name} is read in offline mode, as {mode} is set, and the cache lacks {what}. Unset that, or run "
            f"`hf download {self.name}` while online."
        )

    def _unreadable(self, error: Exception, advice: str) -> FlashPipeError:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            return FlashPipeError(
                f"{self.name} is gated, and you have no access yet. Accept its licence at "
                f"https://huggingface.co/{self.name} and wait for the approval. Then run `hf auth login`, or set "
                "HF_TOKEN, on every machine. A fine-grained token must allow reading gated repositories."
            )
        return FlashPipeError(f"Can't read the model {self.name}. {advice}. The cause: {' '.join(str(error).split())}")

    def _files_by_tensor(self) -> dict[str, str]:
        if self._find(SAFE_WEIGHTS_NAME) is not None:
            with self._open(SAFE_WEIGHTS_NAME) as tensors:
                return dict.fromkeys(tensors.keys(), SAFE_WEIGHTS_NAME)
        if (index := self._find(SAFE_WEIGHTS_INDEX_NAME)) is not None:
            return json.loads(Path(index).read_text("utf-8"))["weight_map"]
        if self.is_offline:
            raise self._not_cached("its weights")
        raise FlashPipeError(
            f"Found neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME} in {self.name}. If its weights are "
            "in another format, convert them with from_pretrained and save_pretrained."
        )

    def _read(self, file: str, name: str, device: torch.device) -> torch.Tensor:
        self.tensors_read.add(name)
        values, tables = self._read_stored(file, name, device), (self.family.embedding, self.family.head)
        is_a_table = name.split(".")[-2:-1] in [table.split(".")[-1:] for table in tables]
        if self.vocabulary == self._stored_vocabulary or not is_a_table or len(values) != self._stored_vocabulary:
            return values
        return with_rows(values, self.vocabulary)

    def _read_stored(self, file: str, name: str, device: torch.device) -> torch.Tensor:
        with self._open(file) as tensors:
            if math.prod(shape := tensors.get_slice(name).get_shape()) <= _VALUES_PER_READ:
                return tensors.get_tensor(name).clone()  # transformers knows which dtype each is to have
            dtype = tensors.get_tensor(name).dtype if stored_settings(self.config) else self.dtype
        values = torch.empty(shape, dtype=dtype, device=device)
        rows = max(1, _VALUES_PER_READ * len(values) // values.numel())
        for start in range(0, len(values), rows):
            # Opened anew each time, so that the pages already copied don't stay mapped: 1 GB for Llama-3's head.
            with self._open(file) as tensors:
                values[start : start + rows] = tensors.get_tensor(name)[start : start + rows]
        return values

    def _dtype_of_the_weights(self) -> str:
        """As `from_pretrained` finds it: that of the first shard's first floating tensor."""
        stored = (
            self._stored_dtype(file, name) for file, name in sorted((f, n) for n, f in self._files_by_tensor().items())
        )
        return next(filter(None, map(_FLOATING.get, stored)), "float32")

    def _stored_dtype(self, file: str, name: str) -> str:
        with self._open(file) as tensors:
            return tensors.get_slice(name).get_dtype()

    @contextlib.contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        if (path := self._find(file)) is None and self.is_offline:
            raise self._not_cached(file)
        if path is None:
            raise FlashPipeError(f"{self.name} lacks {file}, which its index names. Download or copy it again.")
        try:
            with safe_open(path, framework="pt") as tensors:
                yield tensors
        except SafetensorError as error:
            raise FlashPipeError(f"{path} is damaged ({error}). Download or copy it again.") from error


def _resolve_dtype(dtype: torch.dtype | str) -> torch.dtype:
    resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(resolved, torch.dtype) or not resolved.is_floating_point:
        raise FlashPipeError(f'dtype is {dtype!r}. Use a floating type such as torch.float32, or "auto".')
    return resolved
