"""`flashpipe merge`: an adapter and its base become one ordinary model."""

import argparse
import functools
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, PROCESSOR_NAME

from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.result_folder import replacing, saving_to
from hf_flashpipe.console import progress
from hf_flashpipe.data.prompt_format import PROMPT_FORMAT
from hf_flashpipe.data.tokenizer import TOKENIZER_CONFIG, read_tokenizer
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import EXPERTS
from hf_flashpipe.models.weights.classes import loader_of
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.models.weights.inheritance import save_tokenizer
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.merging import Merger
from hf_flashpipe.models.weights.quantization import TYPES, bitsandbytes_config, fields_for, type_of
from hf_flashpipe.models.weights.stock_merging import merge_whole, stock_loader
from hf_flashpipe.models.weights.stored_adapter import StoredAdapter
from hf_flashpipe.models.weights.writing import weight_files
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline.saving import require_room
from hf_flashpipe.recipes.output_folder import files_beside_weights
from hf_flashpipe.reports.merged_card import Merge, write_merged_card
from hf_flashpipe.reports.model_card import CARD, PICTURE


def run_merge(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    adapter, folder = StoredAdapter(arguments.adapter), Path(arguments.output)
    if adapter.config().is_prompt_learning:
        raise FlashPipeError(f"{adapter.name} is a learned prompt, which no weights can hold. Load it with PEFT.")
    name = adapter.base_name(arguments.model)
    _refuse_to_overwrite(folder, name, arguments.overwrite)

    quantization = _quantization(adapter, arguments.quantization)
    options = {"dtype": arguments.dtype, "trust_remote_code": arguments.trust_remote_code}
    options["quantization_config"] = quantization and bitsandbytes_config(quantization, torch.float32)
    write_weights, size, loader = _choose_way(name, adapter, arguments.max_shard_size, options)
    tokenizer = _tokenizer(adapter.name, name, arguments.trust_remote_code)
    kind = type_of(quantization) if quantization else None
    progress(f"merging into {name}" + f", rounded to {kind} as the adapter met it" * bool(kind))
    stale = weight_files(folder) + files_beside_weights(folder) if arguments.overwrite else []
    with holding(folder), replacing(folder, stale) as new, saving_to(folder):
        require_room(folder, size)
        write_weights(new)
        if tokenizer is not None:
            save_tokenizer(tokenizer, new)
        # The first knows the template's end of turn.
        for file in (GENERATION_CONFIG_NAME, PROCESSOR_NAME, PROMPT_FORMAT, PICTURE):
            if path := adapter.find(file):
                shutil.copyfile(path, new / file)
        earlier = Path(path).read_text("utf-8", "replace") if (path := adapter.find(CARD)) else ""
        write_merged_card(new, Merge(name, adapter.name, loader, kind, arguments.trust_remote_code, earlier))
    print(f"Saved the merged model to {folder}")
    return 0


def _refuse_to_overwrite(folder: Path, base: str, overwrite: bool) -> None:
    if (folder / ADAPTER_CONFIG_NAME).exists() or folder.resolve() == Path(base).resolve():
        raise FlashPipeError(f"{folder} holds an adapter, or the base model. Choose another folder for the result.")
    if (weight_files(folder) or (folder / CONFIG_NAME).exists() or (folder / CARD).exists()) and not overwrite:
        raise FlashPipeError(f"{folder} already holds a model or a card. Choose another folder, or add --overwrite.")


def _quantization(adapter: StoredAdapter, asked: str | None) -> dict[str, Any] | None:
    if asked is None:
        return adapter.base_quantization()
    met = {name: value for name, value in (adapter.base_quantization() or {}).items() if name != "load_in_8bit"}
    return None if asked == "none" else {EXPERTS: False} | met | fields_for(asked)  # as stock QLoRA has them


def _choose_way(
    name: str, adapter: StoredAdapter, max_shard_size: str, options: dict[str, Any]
) -> tuple[Callable[[Path], None], int, str]:
    """What writes the weights, their size if that is known, and the class that loads them."""
    config, reason = adapter.config(), "the adapter changes the model's head or its layers."
    if config.task_type in (None, "CAUSAL_LM") and not getattr(config, "layer_replication", None):
        try:
            (base := Pretrained(name, **options)).require_loadable()
        except FlashPipeError as error:
            reason = str(error)
        else:
            merger = Merger(base, adapter, max_shard_size)
            return merger.write, merger.bytes, loader_of(base.kind, base.config)
    progress(f"leaving the merge to PEFT, with the whole model in memory, because {reason}")
    return (
        functools.partial(merge_whole, name, adapter, max_shard_size=max_shard_size, **options),
        0,
        stock_loader(adapter),
    )


def _tokenizer(adapter: str, base: str, trust_remote_code: bool) -> Any:
    """The adapter's, which may have more tokens or another template."""
    try:
        owner = next((owner for owner in (adapter, base) if find_file(owner, TOKENIZER_CONFIG)), None)
        return owner and read_tokenizer(owner, trust_remote_code)
    except (OSError, ValueError) as error:
        raise FlashPipeError(
            f"Can't read {base} or the tokenizer. Give the base with --model. The cause: {error}"
        ) from error


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    description = "Fold an adapter into its base model. With LoRA, one shard is in memory at a time."
    parser = argparse.ArgumentParser(prog="flashpipe merge", description=description)
    add = parser.add_argument
    add("adapter", help="its folder or hub name")
    add("output", type=with_home, help="a folder for the merged model")
    add("--model", type=with_home, help="the base model; by default the one that the adapter names")
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto", help="by default the base's")
    add("--quantization", choices=(*TYPES, "none"), help="round the base to that and back; by default as in training")
    add("--max_shard_size", default="2GB", help="2GB by default")
    add("--trust_remote_code", action="store_true", help="run the model's own code")
    add("--overwrite", action="store_true", help="replace a model in the output folder")
    arguments = parser.parse_args(argv)
    if not re.fullmatch(r"\d+(\.\d+)?[KMGT]B", arguments.max_shard_size):
        parser.error(f"--max_shard_size is {arguments.max_shard_size}, but must be like 500MB or 2GB")
    return arguments
