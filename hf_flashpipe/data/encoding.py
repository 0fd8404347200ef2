"""From examples to token ids and labels."""

import bisect
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datasets import Features, List, Value

from hf_flashpipe.data.chat_templates import ChatTemplate, is_trained
from hf_flashpipe.data.formats import NO_LABEL, Example
from hf_flashpipe.data.rows import BadRow, naming_the_row
from hf_flashpipe.data.tokenizer import start_tokens

FEATURES = Features(
    {
        "place": Value("string"),
        "input_ids": List(Value("int32")),
        "labels": List(Value("int32")),
        "length": Value("int32"),  # the name that the Trainer's group_by_length looks for
        "uncut_length": Value("int32"),
        "trained": Value("int32"),  # labels that the loss covers: the first token's is never predicted
    }
)
_CHARACTERS_PER_CALL = 1_000_000  # a tokenizer needs some hundred bytes for each


@dataclass
class Encoder:
    """`vocabulary` is the model's, which may be larger or smaller than the tokenizer's."""

    source: str
    tokenizer: Any
    vocabulary: int
    max_length: int
    separator: str

    def __call__(self, batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        """A function for `Dataset.map`. Rows with no label stay, so that they can be counted from the cache."""
        columns: dict[str, list[Any]] = {name: [] for name in FEATURES}
        for rows in self._groups(batch):
            texts = [text for _, _, own in rows for text in own]
            options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
            encodings = iter(self.tokenizer(texts, **options).encodings if texts else ())
            for place, example, own in rows:
                with naming_the_row(self.source, place):
                    ids, labels = self._label(example, own, [next(encodings) for _ in own])
                    row = {"place": place, **self._cut(ids, labels)}
                for name, value in row.items():
                    columns[name].append(value)
        return columns

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        return start_tokens(self.tokenizer), [self.tokenizer.eos_token_id]

    def _groups(self, batch: dict[str, list[str]]) -> Iterator[list[tuple[str, Example, list[str]]]]:
        """Rows with their texts, as many at a time as the tokenizer should take."""
        group, size = [], 0
        for place, stored in zip(batch["place"], batch["example"], strict=True):
            example = json.loads(stored)
            with naming_the_row(self.source, place):
                group.append((place, example, self._texts(example)))
            if (size := size + len(stored)) >= _CHARACTERS_PER_CALL:
                yield group
                group, size = [], 0
        yield group

    def _texts(self, example: Example) -> list[str]:
        """What is to be tokenised: nothing for ready ids, and for a row with nothing to learn."""
        if "messages" in example:
            return [self._template.render(example)] if any(map(is_trained, example["messages"])) else []
        if not example.get("completion", "").strip():
            return []
        # A prompt is tokenised apart from its completion, as it will be when the model generates.
        return ([] if example["prompt"] is None else [example["prompt"] + self.separator]) + [example["completion"]]

    def _label(self, example: Example, texts: list[str], encodings: list[Any]) -> tuple[list[int], list[int]]:
        if not texts:
            ids, labels = example.get("input_ids", []), example.get("labels", [])
            return (ids, labels) if labels[1:].count(NO_LABEL) < len(labels[1:]) else ([], [])
        if "messages" in example:
            return self._label_chat(example, texts[0], encodings[0])
        (start, end), completion = self._frame, encodings[-1].ids
        prompt = encodings[0].ids if len(encodings) == 2 else []
        prompt = prompt if (prompt or completion)[:1] == start else start + prompt
        completion = completion if completion[-1:] == end else completion + end
        return prompt + completion, [NO_LABEL] * len(prompt) + completion

    def _label_chat(self, example: Example, text: str, encoding: Any) -> tuple[list[int], list[int]]:
        """The chat is tokenised whole, and the template alone decides on a BOS, as in `apply_chat_template`."""
        ids, offsets = encoding.ids, encoding.offsets
        labels = [NO_LABEL] * len(ids)
        for start, stop in self._template.trained_spans(example, text):
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])
            labels[first:last] = ids[first:last]
            if last >= self.max_length:
                break
        return ids, labels

    def _cut(self, ids: list[int], labels: list[int]) -> dict[str, Any]:
        uncut_length, ids, labels = len(ids), ids[: self.max_length], labels[: self.max_length]
        used = (set(labels) - {NO_LABEL}).union(ids)
        for token in (min(used, default=0), max(used, default=0)):
            if not 0 <= token < self.vocabulary:
                raise BadRow(
                    f"has the token id {token}, but the model's vocabulary has {self.vocabulary} tokens. "
                    "Use the model's own tokenizer."
                )
        labels[:1] = [NO_LABEL] * len(labels[:1])
        counts = {"length": len(ids), "uncut_length": uncut_length, "trained": len(labels) - labels.count(NO_LABEL)}
        return {"input_ids": ids, "labels": labels, **counts}
