"""Tries every causal architecture of transformers on two stages, and writes the table in docs/architectures.md.

It fails if one is accepted and wrong, or crashes where it should have been refused.
"""

import argparse
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.reports.tables import format_table
from tests.models.exactness.architectures import (
    assert_attention_matches,
    assert_saved_as_it_came,
    tiny_whole,
    train_and_save,
)
from tests.ranks import Ranks

PAGE = Path(__file__).parents[3] / "docs/architectures.md"
VISION = ("llava", "mistral3", "qwen2_5_vl", "qwen3_vl")  # which are no causal models to AutoModelForCausalLM
_LEAST_ACCEPTED = 60
_UNBUILT = "not tried: no tiny model could be built, or its loss fails even whole"


def be_quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")


def outcome_on_rank(folder):
    be_quiet()
    try:
        layers = len(halves := Pretrained(folder / "model").family.halves)
        plugin = {"partition": [layers // 2 + 0.5, layers - layers // 2 - 0.5]} if halves else None
        family = train_and_save(folder, plugin)
    except FlashPipeError as error:
        if not (refusal := re.search(r"exactly: (.*)\. Choose", str(error))):
            raise
        return "refused: " + re.sub(r" \(.*| of [\d.]+ whole.*| of \S+ by .*", "", refusal[1]).replace(
            "a loss", "another loss"
        )
    way = "own attention" if family.keeps_attention else "packed" if family.packs else "a row for each document"
    way += "" if halves else "; cut between layers only"
    if not family.routers:
        return way
    if family.balancing_fault:
        return f"{way}; balancing loss refused"
    train_and_save(folder, plugin, output_router_logits=True)
    return f"{way}; with the balancing loss"


def try_pipeline(whole, ranks):
    with tempfile.TemporaryDirectory() as name:
        whole.save_pretrained((folder := Path(name)) / "model")
        outcome, other = ranks.run(outcome_on_rank, folder)
        assert outcome == other
        if not outcome.startswith("refused"):
            assert_saved_as_it_came(folder)
    return outcome


def try_attention(whole):
    try:
        assert_attention_matches(whole)
    except ValueError as error:  # ours, or the model's own
        if not re.search("flashpipe|Flash Attention", str(error)):
            raise
        return "refused, with the cause"
    return "matches eager attention"


def attempt(trial, *arguments):
    try:
        return trial(*arguments)
    except (Exception, pytest.fail.Exception) as error:
        return f"FAILED: {type(error).__name__} {' '.join(str(error).split())[-400:]}"


def table(outcomes):
    by_outcome = defaultdict(list)
    for model_type, outcome in sorted(outcomes.items()):
        by_outcome[outcome].append(model_type)
    rows = sorted(by_outcome.items(), key=lambda row: (row[0].startswith(("refused", "not")), -len(row[1])))
    return format_table(
        ("Outcome", "Count", "`model_type`"), [(text, len(names), ", ".join(names)) for text, names in rows]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="only these, and write nothing")
    chosen, pipeline, attention = parser.parse_args().model_types, {}, {}
    be_quiet()
    with Ranks(2, timeout=300) as ranks:
        for name in chosen or (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION):
            if isinstance(whole := attempt(tiny_whole, name), str):
                pipeline[name] = attention[name] = _UNBUILT
                print(name, "|", whole.replace("FAILED", "unbuilt")[:200], flush=True)
                continue
            pipeline[name], attention[name] = attempt(try_pipeline, whole, ranks), attempt(try_attention, whole)
            print(name, pipeline[name], attention[name], sep=" | ", flush=True)

    counts = Counter(re.match(r"FAILED|refused|not|", outcome)[0] for outcome in pipeline.values())
    has_failed = counts["FAILED"] or any(outcome.startswith("FAILED") for outcome in attention.values())
    if not (chosen or has_failed):
        PAGE.write_text(
            f"# Architectures\n\nWritten by `make architectures`, for transformers {transformers.__version__}. "
            "[Models](models.md) gives the method, and what each outcome means.\n\n"
            f"## In a pipeline\n\n{counts['']} of {len(pipeline)} train exactly on two stages.\n\n{table(pipeline)}\n\n"
            f'## Under `attn_implementation="flashpipe"`\n\n{table(attention)}\n',
            "utf-8",
        )
    return int(has_failed or (not chosen and counts[""] < _LEAST_ACCEPTED))


if __name__ == "__main__":
    sys.exit(main())
