"""From a data file to the job of each heat."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.race.job import Job, Row, count_tokens
from hf_flashpipe.data.corpus import load_corpus
from hf_flashpipe.data.formats.readers import NO_LABEL
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tokenizer import load_tokenizer

_WARM_UP_TOKENS = 4
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def plain_job(arguments: argparse.Namespace, folder: str) -> Job:
    settings = DataSettings(arguments.data, prompt=arguments.prompt, completion=arguments.completion)
    vocabulary, size = AutoConfig.from_pretrained(arguments.model).vocab_size, arguments.rows
    tokens = load_corpus(settings, load_tokenizer(arguments.model), vocabulary, Context()).parts["train"].tokens
    rows = [{key: list(row[key]) for key in ("input_ids", "labels")} for row in tokens]
    rows = _recut(rows, arguments.length) if arguments.length else rows
    if len(rows) < size * arguments.steps:
        raise SystemExit(f"{arguments.data} has {len(rows)} rows, too few for {arguments.steps} steps of {size}.")
    rows = rows[: size * arguments.steps]
    warm_up = [_row({key: values[-_WARM_UP_TOKENS:] for key, values in row.items()}) for row in rows[:size]]
    batches = [warm_up, *(rows[start : start + size] for start in range(0, len(rows), size))]
    sizes = arguments.rows_per_pass, arguments.rows_per_microbatch
    return Job(_on_disk(arguments.model), batches, arguments.bf16, *sizes, arguments.checkpointing, folder)


def _on_disk(model: str) -> str:
    """The ranks on a slow link can't reach the hub."""
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=_MODEL_FILES)


def _row(row: Row) -> Row:
    return {"input_ids": row["input_ids"], "labels": [NO_LABEL, *row["labels"][1:]]}


def _recut(rows: Sequence[Row], length: int) -> list[Row]:
    """The same tokens, end to end, cut into rows of one length."""
    joined = {key: [value for row in rows for value in row[key]] for key in rows[0]}
    starts = range(0, count_tokens(rows) - length + 1, length)
    return [_row({key: values[start : start + length] for key, values in joined.items()}) for start in starts]


def with_equal_rows(job: Job) -> Job:
    return replace(job, batches=[_recut(rows, count_tokens(rows) // len(rows))[: len(rows)] for rows in job.batches])


def untied(job: Job, folder: str) -> Job:
    if not AutoConfig.from_pretrained(job.model).tie_word_embeddings:
        return job
    model = AutoModelForCausalLM.from_pretrained(job.model)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(job.model).save_pretrained(folder)
    return replace(job, model=folder)
