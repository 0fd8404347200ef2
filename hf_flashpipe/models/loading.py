"""Reads a pretrained model one stage at a time."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import Family, check_architecture, check_config
from hf_flashpipe.models.transformers_private import load_tensors

_VALUES_PER_READ = 2**24
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# What these ask for is what happens anyway, as only transformers' own classes and safetensors are ever loaded.
_ALWAYS_SATISFIED = {"trust_remote_code": (False, True), "use_safetensors": (True,), "low_cpu_mem_usage": (True, False)}


@dataclass(frozen=True)
class _Unread:
    """In the place of a safetensors slice, whose shard would have to be downloaded first."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, _: object) -> torch.Tensor:
        return self.read()


class Pretrained:
    """A model's folder or hub name, with `from_pretrained`'s keywords. Building one reads the config alone."""

    def __init__(self, name: str | os.PathLike[str], **options: Any) -> None:
        self.name = os.fspath(name)
        self._paths: dict[str, str | None] = {}
        options = {
            key: value
            for key, value in options.items()
            if value is not None and value not in _ALWAYS_SATISFIED.get(key, ())
        }
        self._hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
        dtype = options.pop("dtype", options.pop("torch_dtype", torch.float32))
        if (attention := options.pop("attn_implementation", NAME)) != NAME:
            warnings.warn(f"A pipeline packs documents, so it uses {NAME} attention, not {attention}.", stacklevel=3)

        self.config = options.pop("config", None)
        if self.config is None:
            self.config, options = self._read_config(options)
        if options:
            raise FlashPipeError(
                f"load_model can't honour {', '.join(options)}. Leave that out, or load the whole model with "
                "from_pretrained and pass it to prepare."
            )
        check_architecture(self.name, self.config.model_type, self.config.architectures)
        check_config(self.config)
        self.dtype = _resolve_dtype(dtype, self.config)

    def empty_model(self) -> PreTrainedModel:
        model = build_empty_model(self.config, self.dtype)
        model.name_or_path = self.name
        if self._find(GENERATION_CONFIG_NAME) is not None:
            model.generation_config = GenerationConfig.from_pretrained(self.name, **self._hub_options)
        return model

    def load_into(self, model: PreTrainedModel, device: torch.device) -> None:
        """Fill the parameters that `model` still has. No other tensor is read, and no other shard downloaded."""
        family, files = Family.of(self.config), self._files_by_tensor()
        tensors = {name: _Unread(functools.partial(self._read, file, name, device)) for name, file in files.items()}
        embedding, retie = f"{family.embedding}.weight", family.is_tied(model)
        tied_copy = tensors.pop(f"{family.head}.weight", None) if self.config.tie_word_embeddings else None
        if tied_copy and embedding not in tensors:
            tensors[embedding], tied_copy = tied_copy, None

        for name, stored, expected in sorted(load_tensors(model, tensors, device)):
            raise FlashPipeError(
                f"{name} is {tuple(stored)} in {self.name}, but the config makes it {tuple(expected)}. "
                "Check that the config fits the weights."
            )
        if retie:
            model.get_submodule(family.head).weight = model.get_parameter(embedding)
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise FlashPipeError(f"{self.name} has no tensor {name}. Check that its config fits its weights.")
            if name == embedding and tied_copy and not torch.equal(parameter, tied_copy.read()):
                raise FlashPipeError(
                    f"The config of {self.name} ties the head to the embedding, but their weights differ. "
                    "Set tie_word_embeddings to false."
                )
        nn.Module.to(model, device)

    def _read_config(self, overrides: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
        try:
            if not (stored := PreTrainedConfig.get_config_dict(self.name, **self._hub_options)[0]):
                raise FlashPipeError(f"{self.name} has no config.json. Give a folder that save_pretrained wrote.")
            # Before AutoConfig, which would offer to run an unknown architecture's remote code.
            check_architecture(self.name, stored.get("model_type"), stored.get("architectures"))
            config, unused = AutoConfig.from_pretrained(
                self.name, return_unused_kwargs=True, trust_remote_code=False, **self._hub_options, **overrides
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
        raise FlashPipeError(
            f"Found neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME} in {self.name}. If its weights are "
            "in another format, convert them with from_pretrained and save_pretrained."
        )

    def _read(self, file: str, name: str, device: torch.device) -> torch.Tensor:
        with self._open(file) as tensors:
            values = torch.empty(tensors.get_slice(name).get_shape(), dtype=self.dtype, device=device)
        rows = max(1, _VALUES_PER_READ * len(values) // values.numel())
        for start in range(0, len(values), rows):
            # Opened anew each time, so that the pages already copied don't stay mapped: 1 GB for Llama-3's head.
            with self._open(file) as tensors:
                values[start : start + rows] = tensors.get_tensor(name)[start : start + rows]
        return values

    @contextlib.contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        if (path := self._find(file)) is None:
            raise FlashPipeError(f"{self.name} lacks {file}, which its index names. Download or copy it again.")
        try:
            with safe_open(path, framework="pt") as tensors:
                yield tensors
        except SafetensorError as error:
            raise FlashPipeError(f"{path} is damaged ({error}). Download or copy it again.") from error


def find_file(name: str, file: str, **options: Any) -> str | None:
    """None only for a file that is known to be absent. transformers says the same when the hub doesn't answer."""
    try:
        return cached_file(name, file, **options)
    except OSError as error:
        if error.__cause__ is None and error.errno is None:  # the folder or the hub lacks it
            return None
        if not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise
        answer = getattr(error.__cause__.__cause__, "response", None)
        if answer is not None and answer.status_code == HTTPStatus.NOT_FOUND:  # a mirror's, without the hub's headers
            return None
        path = "/".join(filter(None, (options.get("subfolder"), file)))
        is_known_absent = try_to_load_from_cache(name, path, options.get("cache_dir"), options.get("revision"))
        if is_known_absent or is_offline_mode() or options.get("local_files_only"):
            return None
        raise OSError(
            f"The hub gave no answer about {file}: {error.__cause__.__cause__ or error}. Try again, or set "
            "HF_HUB_OFFLINE=1 to go by the cache alone."
        ) from error


def _resolve_dtype(dtype: torch.dtype | str, config: PreTrainedConfig) -> torch.dtype:
    resolved: object = (config.dtype or torch.float32) if dtype == "auto" else dtype
    resolved = getattr(torch, resolved, None) if isinstance(resolved, str) else resolved
    if not isinstance(resolved, torch.dtype) or not resolved.is_floating_point:
        raise FlashPipeError(f'dtype is {dtype!r}. Use a floating type such as torch.float32, or "auto".')
    return resolved
