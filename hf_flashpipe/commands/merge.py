"""`flashpipe merge`: an adapter and its base become one ordinary model."""

import argparse
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.result_folder import replacing, saving_to
from hf_flashpipe.data.tokenizer import TOKENIZER_CONFIG, load_tokenizer
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.saving import require_room
from hf_flashpipe.weights.hub import find_file
from hf_flashpipe.weights.loading import Pretrained
from hf_flashpipe.weights.merging import Merger
from hf_flashpipe.weights.quantization import TYPES, four_bit_config
from hf_flashpipe.weights.saving import weight_files
from hf_flashpipe.weights.stored_adapter import StoredAdapter


def run_merge(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    adapter, folder = StoredAdapter(arguments.adapter), arguments.output
    if not (name := arguments.model or adapter.config().base_model_name_or_path):
        raise FlashPipeError(f"{adapter.name} doesn't name its base model. Give it with --model.")
    if (folder / ADAPTER_CONFIG_NAME).exists() or folder.resolve() == Path(name).resolve():
        raise FlashPipeError(f"{folder} holds an adapter, or the base model. Choose another folder for the result.")
    if (weight_files(folder) or (folder / CONFIG_NAME).exists()) and not arguments.overwrite:
        raise FlashPipeError(f"{folder} already holds a model. Choose another folder, or add --overwrite.")

    four_bit = arguments.quantization and four_bit_config(arguments.quantization, torch.float32)
    trusts = arguments.trust_remote_code
    base = Pretrained(name, dtype=arguments.dtype, quantization_config=four_bit, trust_remote_code=trusts)
    merger = Merger(base, adapter, arguments.max_shard_size)
    owners = [owner for owner in (adapter.name, name) if find_file(owner, TOKENIZER_CONFIG)]
    tokenizer = load_tokenizer(owners[0], trusts) if owners else None
    with holding(folder), replacing(folder, weight_files(folder)) as new, saving_to(folder):
        require_room(folder, merger.bytes)
        merger.write(new)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        if generation := find_file(adapter.name, GENERATION_CONFIG_NAME):  # which knows the template's end of turn
            shutil.copyfile(generation, new / GENERATION_CONFIG_NAME)
    print(f"Saved the merged model to {folder}")
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    description = "Fold a LoRA adapter into its base model, with one shard in memory at a time."
    parser = argparse.ArgumentParser(prog="flashpipe merge", description=description)
    add = parser.add_argument
    add("adapter", help="its folder or hub name")
    add("output", type=Path, help="a folder for the merged model")
    add("--model", help="the base model; by default the one that the adapter names")
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto", help="by default the base's")
    add("--quantization", choices=TYPES, help="first round the base to 4 bits and back, as the adapter met it")
    add("--max_shard_size", default="2GB", help="2GB by default")
    add("--trust_remote_code", action="store_true", help="run the model's own code")
    add("--overwrite", action="store_true", help="replace a model in the output folder")
    arguments = parser.parse_args(argv)
    if not re.fullmatch(r"\d+(\.\d+)?[KMGT]B", arguments.max_shard_size):
        parser.error(f"--max_shard_size is {arguments.max_shard_size}, but must be like 500MB or 2GB")
    return arguments
