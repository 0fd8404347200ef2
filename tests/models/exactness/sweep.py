"""Tries every causal and vision architecture of transformers on two stages, and writes docs/architectures.md.

It fails if one is accepted and wrong, or crashes where it should have been refused.
"""

import argparse
import itertools
import logging
import re
import sys
import tempfile
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.weights.loading import Pretrained
from tests.models.exactness.architectures import (
    assert_attention_matches,
    assert_saved_as_it_came,
    tiny_whole,
    train_and_save,
    train_on_pictures,
)
from tests.ranks import Ranks

PAGE = Path(__file__).parents[3] / "docs/architectures.md"
MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
_LEAST_ACCEPTED = 60
_NAMES_IN_ONE_BULLET = 20
_UNBUILT = "not tried: no small test model could be built, or it failed before it was cut"
_TEMPLATE = """\
# Architectures

To see whether your model can be trained, look up the `model_type` from its `config.json` below. Or ask the planner,
which needs no weights. It prints a plan, or says why the model is refused:

```sh
flashpipe plan HuggingFaceTB/SmolLM2-135M --workers 2 --device rtx-4090
```

`make architectures` wrote this page for transformers {version}, from small models with random weights on a CPU.
[Models](models.md#how-a-model-is-checked) gives the method, and what each outcome means.

## In a pipeline

{exact} of {total} architectures train exactly on two stages.

{pipeline}

## With pictures

These are the architectures above that train, and have a vision tower.

{pictures}

## Under `attn_implementation="flashpipe"`

{attention}
"""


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
    if family.slicing_fault:
        way += "; no slices"
    else:
        train_and_save(folder, (plugin or {}) | {"slice_tokens": 6, "recompute": "stage"})
    if not family.routers:
        return way
    if family.balancing_fault:
        return f"{way}; balancing loss refused"
    train_and_save(folder, plugin, output_router_logits=True)
    return f"{way}; with the balancing loss"


def outcome_with_pictures(folder):
    family = Pretrained(folder / "model").family
    if family.sight is None:
        is_unknown = "doesn't know" in (family.picture_fault or "")
        cause = (
            "the check could make no picture that its small model takes" if is_unknown else "they would not be exact"
        )
        return family.picture_fault and f"refused, and trains on text: {cause}"
    train_on_pictures(folder, None)
    if not family.slicing_fault:
        train_on_pictures(folder, {"slice_tokens": 6, "recompute": "stage"})
    return "exact" + ", with a picture's tokens seeing each other both ways" * bool(family.sight.both_ways)


def build(model_type, folder):
    """A tiny model that transformers itself can save there and load again."""
    whole = tiny_whole(model_type)
    whole.save_pretrained(folder / "model")
    _, report = type(whole).from_pretrained(folder / "model", output_loading_info=True)
    assert not report["missing_keys"], "not loaded again"
    return whole


def try_pipeline(folder, ranks, pictures):
    """The outcome with pictures is added to `pictures`."""
    outcome, other = ranks.run(outcome_on_rank, folder)
    assert outcome == other
    if not outcome.startswith("refused"):
        assert_saved_as_it_came(folder)
        pictures += filter(None, ranks.run(outcome_with_pictures, folder)[:1])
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


def as_lists(outcomes):
    """A heading for each outcome, and its model types below."""
    by_outcome = defaultdict(list)
    for model_type, outcome in sorted(outcomes.items()):
        by_outcome[outcome].append(model_type)
    groups = sorted(by_outcome.items(), key=lambda group: (group[0].startswith(("refused", "not")), -len(group[1])))
    return "\n\n".join(
        f"### {outcome[0].upper()}{outcome[1:]} ({len(names)})\n\n" + "\n".join(map(bullet, by_initial(names)))
        for outcome, names in groups
    )


def by_initial(names):
    """A short list stays whole."""
    if len(names) <= _NAMES_IN_ONE_BULLET:
        return [names]
    return [list(group) for _, group in itertools.groupby(names, key=lambda name: name[0])]


def bullet(names):
    listed = ", ".join(f"`{name}`" for name in names)
    return textwrap.fill(listed, 120, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="only these, and write nothing")
    chosen, pipeline, attention, pictures = parser.parse_args().model_types, {}, {}, {}
    be_quiet()
    with Ranks(2, timeout=300) as ranks:
        for name in chosen or MODEL_TYPES:
            with tempfile.TemporaryDirectory() as folder:
                if isinstance(whole := attempt(build, name, Path(folder)), str):
                    pipeline[name] = attention[name] = _UNBUILT
                    print(name, "|", whole.replace("FAILED", "unbuilt")[:200], flush=True)
                    continue
                pipeline[name] = attempt(try_pipeline, Path(folder), ranks, seen := [])
            attention[name] = attempt(try_attention, whole)
            if seen:
                pictures[name] = seen[0]
            print(name, pipeline[name], *seen, attention[name], sep=" | ", flush=True)

    counts = Counter(re.match(r"FAILED|refused|not|", outcome)[0] for outcome in pipeline.values())
    has_failed = counts["FAILED"] or any(outcome.startswith("FAILED") for outcome in attention.values())
    if not (chosen or has_failed):
        lists = {"pipeline": as_lists(pipeline), "attention": as_lists(attention), "pictures": as_lists(pictures)}
        page = _TEMPLATE.format(version=transformers.__version__, exact=counts[""], total=len(pipeline), **lists)
        PAGE.write_text(page, "utf-8")
    return int(has_failed or (not chosen and counts[""] < _LEAST_ACCEPTED))


if __name__ == "__main__":
    sys.exit(main())
