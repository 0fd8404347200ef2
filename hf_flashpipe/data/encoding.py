"""From examples to token ids and labels."""

import bisect
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from datasets import Features, List, Value
from datasets.fingerprint import Hasher

from hf_flashpipe.data import notes
from hf_flashpipe.data.chats.templates import ChatTemplate, Rendered, is_trained
from hf_flashpipe.data.examples import OnError, stop
from hf_flashpipe.data.formats import NO_LABEL, Example
from hf_flashpipe.data.rows import BadRow, naming_the_row
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tokenizer import start_tokens
from hf_flashpipe.errors import FlashPipeError

FEATURES = Features(
    {
        "row": Value("int64"),
        "place": Value("string"),
        "input_ids": List(Value("int32")),
        "labels": List(Value("int32")),
        "length": Value("int32"),  # the name that the Trainer's group_by_length looks for
        "uncut_length": Value("int32"),
        "trained": Value("int32"),  # labels that the loss covers: the first token's is never predicted
        "second": Value("int32"),  # in a preference pair, where the rejected document starts; else 0
        "desirable": Value("bool"),  # for KTO
        "notes": List(Value("string")),
    }
)
_CHARACTERS_PER_CALL = 100_000  # a tokenizer needs some hundred bytes for each
_ANSWERS_PER_CHECK = 8  # of whether a chat has passed max_length


@dataclass
class _Draft:
    """A row on its way to the tokenizer."""

    origin: dict[str, Any]  # its `row` and `place`
    example: Example
    notes: list[str]
    texts: list[str] = field(default_factory=list)  # none for ready ids, and for a row with nothing to learn
    chat: Rendered | None = None
    rejected: "_Draft | None" = None

    @property
    def all_texts(self) -> list[str]:
        return self.texts + (self.rejected.texts if self.rejected else [])


@dataclass
class Encoder:
    """`vocabulary` is the model's, which may be larger or smaller than the tokenizer's."""

    tokenizer: Any
    vocabulary: int
    settings: DataSettings

    def encode(self, source: str, examples: Iterable[dict[str, Any]], on_error: OnError = stop) -> Iterator[Any]:
        """Rows of `FEATURES`. Those with no label stay, so that they can be counted from the cache."""
        for drafts in self._groups(source, examples, on_error):
            encodings = iter(self._tokenise([text for draft in drafts for text in draft.all_texts]))
            for draft in drafts:
                own = [(side, [next(encodings) for _ in side.texts]) for side in (draft, draft.rejected) if side]
                try:
                    with naming_the_row(source, draft.origin["place"]):
                        rows = [row for side, found in own for row in self._rows(side, *self._label(side, found))]
                        yield from [_as_pair(*rows)] if draft.rejected else rows
                except FlashPipeError as error:
                    on_error(error)

    @functools.cached_property
    def identity(self) -> object:
        """All that the tokens depend on, besides the examples."""
        tokenizer, settings = self.tokenizer, self.settings
        vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        of_chats = tokenizer.chat_template, settings.template_keywords, settings.row_per_answer
        of_rows = self.vocabulary, settings.max_length, settings.windows, settings.separator
        return Hasher.hash(json.dumps([vocabulary, tokenizer.special_tokens_map, of_chats, of_rows], default=str))

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.settings.template_keywords)

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        return start_tokens(self.tokenizer), [self.tokenizer.eos_token_id]

    def _tokenise(self, texts: list[str]) -> list[Any]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options).encodings if texts else []

    def _groups(self, source: str, examples: Iterable[dict[str, Any]], on_error: OnError) -> Iterator[list[_Draft]]:
        """As many at a time as the tokenizer should take."""
        group, size = [], 0
        for stored in examples:
            origin = {"row": stored["row"], "place": stored["place"]}
            try:
                with naming_the_row(source, stored["place"]):
                    for draft in self._drafts(origin, json.loads(stored["example"])):
                        group.append(draft)
                        size += sum(map(len, draft.all_texts)) or len(stored["example"])
                        if size >= _CHARACTERS_PER_CALL:
                            yield group
                            group, size = [], 0
            except FlashPipeError as error:
                on_error(error)
        yield group

    def _drafts(self, origin: dict[str, Any], example: Example) -> Iterator[_Draft]:
        found, answers = example["notes"], [i for i, turn in enumerate(example.get("messages", ())) if is_trained(turn)]
        if notes.UNWANTED in found:
            yield _Draft(origin, {}, found)
        elif rejected := example.pop("rejected", None):
            [first], [second] = self._drafts(origin, example), self._drafts(origin, rejected | {"notes": []})
            yield replace(first, rejected=second)
        elif answers and self.settings.row_per_answer:
            yield from self._draft_per_answer(origin, example, answers)
        elif answers:
            chat = self.template.render(example)
            yield _Draft(origin, example, found + chat.notes, [chat.text], chat)
        elif example.get("completion", "").strip():
            # A prompt is tokenised apart from its completion, as it will be when the model generates.
            prompt = (
                []
                if example["prompt"] is None
                else [example["prompt"] + example.get("separator", self.settings.separator)]
            )
            yield _Draft(origin, example, found, [*prompt, example["completion"]])
        else:
            yield _Draft(origin, example, found)

    def _draft_per_answer(self, origin: dict[str, Any], example: Example, answers: list[int]) -> Iterator[_Draft]:
        messages, found = example["messages"], example["notes"]
        context = [turn | {"weight": 0, "is_trained_elsewhere": is_trained(turn)} for turn in messages]
        for count, index in enumerate(answers, 1):
            chat = self.template.render(example | {"messages": [*context[:index], messages[index]]})
            yield _Draft(origin, example, found * (count == 1) + chat.notes, [chat.text], chat)
            if count % _ANSWERS_PER_CHECK == 0:
                before = self.template.render(example | {"messages": context[: index + 1]}).text
                if len(self._tokenise([before])[0].ids) >= 2 * self.settings.max_length:  # so later prompts fill it
                    yield from (_Draft(origin, {}, [notes.ALL_PROMPT]) for _ in answers[count:])
                    return

    def _label(self, draft: _Draft, encodings: list[Any]) -> tuple[list[int], list[int]]:
        if not encodings:
            ids, labels = draft.example.get("input_ids", []), draft.example.get("labels", [])
            return (ids, labels) if labels[1:].count(NO_LABEL) < len(labels[1:]) else ([], [])
        if draft.chat:
            return self._label_chat(draft.chat, encodings[0])
        (start, end), completion = self._frame, encodings[-1].ids
        prompt = encodings[0].ids if len(encodings) == 2 else []
        prompt = prompt if (prompt or completion)[:1] == start else start + prompt
        completion = completion if completion[-1:] == end else completion + end
        return prompt + completion, [NO_LABEL] * len(prompt) + completion

    def _label_chat(self, chat: Rendered, encoding: Any) -> tuple[list[int], list[int]]:
        """The chat is tokenised whole, and the template alone decides on a BOS, as in `apply_chat_template`."""
        ids, offsets = encoding.ids, encoding.offsets
        labels = [NO_LABEL] * len(ids)
        for start, end in chat.trained_spans:
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
            labels[first:last] = ids[first:last]
            if last >= self.settings.max_length and not self.settings.windows:
                break
        return ids, labels

    def _rows(self, draft: _Draft, ids: list[int], labels: list[int]) -> list[dict[str, Any]]:
        length, rows = self.settings.max_length, list[dict[str, Any]]()
        for window, targets in (
            self._windows(ids, labels) if self.settings.windows else [(ids[:length], labels[:length])]
        ):
            self._require_known((set(targets) - {NO_LABEL}).union(window))
            targets[:1] = [NO_LABEL] * len(targets[:1])
            trained, found = len(targets) - targets.count(NO_LABEL), [] if rows else draft.notes
            if not trained and (window or {notes.UNWANTED, notes.ALL_PROMPT}.isdisjoint(found)):
                found = [*found, notes.ALL_PROMPT if window else notes.UNANSWERED]
            sizes = {"length": len(window), "uncut_length": len(window if self.settings.windows else ids)}
            rows.append(
                {
                    **draft.origin,
                    "input_ids": window,
                    "labels": targets,
                    **sizes,
                    "second": 0,
                    "desirable": draft.example.get("desirable", True),
                    "trained": trained,
                    "notes": found,
                }
            )
        return rows

    def _windows(self, ids: list[int], labels: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """Each repeats the BOS and the last token of the one before, so that every label is trained on once."""
        length, bos = self.settings.max_length, ids[:1] * (ids[:1] == [self.tokenizer.bos_token_id])
        yield ids[:length], labels[:length]
        for start in range(length, len(ids), step := length - len(bos) - 1):
            yield bos + ids[start - 1 : start + step], [NO_LABEL] * (len(bos) + 1) + labels[start : start + step]

    def _require_known(self, tokens: set[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise BadRow(
                    f"has the token id {token}, but the model's vocabulary has {self.vocabulary} tokens. "
                    "Use the model's own tokenizer."
                )


def _as_pair(chosen: dict[str, Any], rejected: dict[str, Any]) -> dict[str, Any]:
    """One row, so that the two are kept, left out or held out together."""
    joined = {
        name: chosen[name] + rejected[name] for name in ("input_ids", "labels", "length", "uncut_length", "trained")
    }
    joined["trained"] *= bool(chosen["trained"] and rejected["trained"])
    found = chosen["notes"] + [note for note in rejected["notes"] if joined["trained"] or note not in chosen["notes"]]
    return chosen | joined | {"second": chosen["length"], "notes": found}
