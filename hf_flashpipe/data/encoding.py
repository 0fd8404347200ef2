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
from hf_flashpipe.data.chats.parts import PICTURES
from hf_flashpipe.data.chats.templates import ChatTemplate, Rendered, is_trained
from hf_flashpipe.data.examples import OnError, stop
from hf_flashpipe.data.formats.plain_text import PlainText
from hf_flashpipe.data.formats.readers import NO_LABEL, Example
from hf_flashpipe.data.lengths import Context, Lengths
from hf_flashpipe.data.pictures import files
from hf_flashpipe.data.pictures.processor import PictureProcessor
from hf_flashpipe.data.rows import BadRow, naming_the_row
from hf_flashpipe.data.settings import DataSettings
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
        "pictures": files.FEATURE,
        "tiles": Value("int32"),  # that the tower sees, in both documents of a pair
        "picture_tokens": Value("int32"),
    }
)
_CHARACTERS_PER_CALL = 100_000  # a tokenizer needs some hundred bytes for each
_ANSWERS_PER_CHECK = 8  # of whether a chat has passed max_length
# What a chat template may drop only with consent: the word for it in data.allow_dropped, and what the row then has.
_LOSSES = {
    notes.REASONING: ("reasoning", "reasoning, which the chat template never writes"),
    notes.EARLIER_REASONING: ("reasoning", "reasoning in an earlier answer, which the chat template drops"),
    notes.ANSWER_TEXT: ("text", "text in an answer that the chat template leaves out, as many do beside a call"),
}


@dataclass
class _Draft:
    """A row on its way to the tokenizer."""

    origin: dict[str, Any]  # its `row`, `place` and `pictures`
    example: Example
    notes: list[str]
    texts: list[str] = field(default_factory=list)  # none for ready ids, and for a row with nothing to learn
    chat: Rendered | None = None
    pictures: list[files.Picture] = field(default_factory=list)  # that the chat shows
    tiles: int = 0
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
    context: Context
    processor: PictureProcessor | None = None

    @property
    def picture_fault(self) -> str | None:
        return picture_fault(self.processor)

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
        of_chats = tokenizer.chat_template, settings.template_keywords, settings.row_per_answer, settings.allow_dropped
        of_rows = self.vocabulary, self.lengths.limit, settings.max_length, settings.windows, settings.separator
        return Hasher.hash(json.dumps([vocabulary, tokenizer.special_tokens_map, of_chats, of_rows], default=str))

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.settings.template_keywords, self._placeholder)

    @functools.cached_property
    def plain(self) -> PlainText:
        return PlainText(self.tokenizer, self.settings.separator)

    @functools.cached_property
    def lengths(self) -> Lengths:
        return Lengths(self.settings, self.context, self.tokenizer.bos_token_id)

    def _placeholder(self) -> str:
        assert self.processor is not None
        return str(self.processor.stock.image_token)

    def _tokenise(self, texts: list[str]) -> list[Any]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options).encodings if texts else []

    def _groups(self, source: str, examples: Iterable[dict[str, Any]], on_error: OnError) -> Iterator[list[_Draft]]:
        """As many at a time as the tokenizer should take."""
        group, size = [], 0
        for stored in examples:
            origin = {name: stored[name] for name in ("row", "place", "pictures")}
            try:
                with naming_the_row(source, stored["place"]):
                    for draft in self._drafts(origin, json.loads(stored["example"])):
                        group.append(draft)
                        size += sum(map(len, draft.all_texts)) or len(stored["example"])
                        size += sum(len(picture["bytes"] or b"") for picture in draft.pictures)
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
            if notes.EARLIER_REASONING in chat.notes and self.settings.may_split_chats:
                yield from self._draft_per_answer(origin, example | {"notes": [*found, notes.SPLIT]}, answers)
            else:
                yield self._draft_chat(origin, example, found, chat)
        elif example.get("completion", "").strip():
            rendered = [notes.RENDERED] * self.plain.is_rendered(example)
            yield _Draft(origin, example, found + rendered, self.plain.texts(example))
        else:
            yield _Draft(origin, example, found)

    def _draft_per_answer(self, origin: dict[str, Any], example: Example, answers: list[int]) -> Iterator[_Draft]:
        messages, found = example["messages"], example["notes"]
        context = [turn | {"weight": 0, "is_trained_elsewhere": is_trained(turn)} for turn in messages]
        for count, index in enumerate(answers, 1):
            own = example | {"messages": [*context[:index], messages[index]]}
            yield self._draft_chat(origin, own, found * (count == 1), self.template.render(own))
            if count % _ANSWERS_PER_CHECK == 0 and not self.settings.windows:
                before = self.template.render(example | {"messages": context[: index + 1]}).text
                if len(self._tokenise([before])[0].ids) >= 2 * self.lengths.limit:  # so later prompts fill it
                    yield from (_Draft(origin, {}, [notes.ALL_PROMPT]) for _ in answers[count:])
                    return

    def _draft_chat(self, origin: dict[str, Any], example: Example, found: list[str], chat: Rendered) -> _Draft:
        for note in chat.notes:
            word, problem = _LOSSES.get(note, ("", ""))
            is_meant = note == notes.EARLIER_REASONING and self.settings.row_per_answer is False
            if word and not is_meant and word not in self.settings.allow_dropped:
                allowed = ",".join([*self.settings.allow_dropped, word])
                raise BadRow(
                    f"has {problem}. Set data.chat_template=default, or name another template that keeps it. To train "
                    f"without it, set data.allow_dropped=[{allowed}]."
                )
        shown = [origin["pictures"][number] for turn in example["messages"] for number in turn.get(PICTURES, ())]
        return _Draft(origin, example, found + chat.notes, [chat.text], chat, shown)

    def _label(self, draft: _Draft, encodings: list[Any]) -> tuple[list[int], list[int]]:
        if not encodings:
            ids, labels = draft.example.get("input_ids", []), draft.example.get("labels", [])
            return (ids, labels) if labels[1:].count(NO_LABEL) < len(labels[1:]) else ([], [])
        if draft.chat and draft.pictures:
            assert self.processor is not None
            encoded = self.processor.encode(draft.chat.text, draft.pictures)
            draft.tiles = self.processor.count_tiles(encoded)
            return self.processor.label(encoded, *self._label_chat(draft.chat, encodings[0]))
        if draft.chat:
            return self._label_chat(draft.chat, encodings[0])
        return self.plain.label(draft.example, encodings)

    def _label_chat(self, chat: Rendered, encoding: Any) -> tuple[list[int], list[int]]:
        """The chat is tokenised whole, and the template alone decides on a BOS, as in `apply_chat_template`."""
        ids, offsets = encoding.ids, encoding.offsets
        labels = [NO_LABEL] * len(ids)
        for start, end in chat.trained_spans:
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
            labels[first:last] = ids[first:last]
            if last >= self.lengths.limit and not self.settings.windows:
                break
        return ids, labels

    def _rows(self, draft: _Draft, ids: list[int], labels: list[int]) -> list[dict[str, Any]]:
        rows, has_windows = list[dict[str, Any]](), self.lengths.goes_on_in_windows(draft.example)
        token: Any = self.processor.token_id if self.processor and not self.picture_fault else None
        picture_tokens = 0 if token is None else ids.count(token)
        if picture_tokens and not draft.pictures:
            raise BadRow(
                f"has {self.tokenizer.decode([token])} in its text, but no picture for it. Give one in 'images'."
            )
        for window, targets in self.lengths.fit(draft.example, ids, labels):
            if picture_tokens and window.count(token) != picture_tokens:
                raise BadRow(
                    f"has {len(ids):,} tokens, and a cut at {len(window):,} would part its pictures from their text. "
                    "Raise data.max_length, or make the pictures smaller with data.image_options."
                )
            self._require_known((set(targets) - {NO_LABEL}).union(window) - {token})
            targets[:1] = [NO_LABEL] * len(targets[:1])
            trained, found = len(targets) - targets.count(NO_LABEL), [] if rows else draft.notes
            if not trained and (window or {notes.UNWANTED, notes.ALL_PROMPT}.isdisjoint(found)):
                found = [*found, notes.ALL_PROMPT if window else notes.UNANSWERED]
            rows.append(
                {
                    **draft.origin,
                    "input_ids": window,
                    "labels": targets,
                    "length": len(window),
                    "uncut_length": len(window if has_windows else ids),
                    "second": 0,
                    "desirable": draft.example.get("desirable", True),
                    "trained": trained,
                    "notes": found,
                    "pictures": draft.pictures,
                    "tiles": draft.tiles,
                    "picture_tokens": picture_tokens,
                }
            )
        return rows

    def _require_known(self, tokens: set[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise BadRow(
                    f"has the token id {token}, but the model's vocabulary has {self.vocabulary} tokens. "
                    "Use the model's own tokenizer."
                )


def picture_fault(processor: PictureProcessor | None) -> str | None:
    """Why the model takes no pictures."""
    return "the model has no vision tower" if processor is None else processor.fault


def _as_pair(chosen: dict[str, Any], rejected: dict[str, Any]) -> dict[str, Any]:
    """One row, so that the two are kept, left out or held out together."""
    added = ("input_ids", "labels", "length", "uncut_length", "trained", "tiles", "picture_tokens")
    joined = {name: chosen[name] + rejected[name] for name in added}
    joined["trained"] *= bool(chosen["trained"] and rejected["trained"])
    found = chosen["notes"] + [note for note in rejected["notes"] if joined["trained"] or note not in chosen["notes"]]
    if joined["trained"] and chosen["input_ids"] == rejected["input_ids"]:
        joined["trained"], found = 0, [*chosen["notes"], notes.EQUAL_SIDES]
    return chosen | joined | {"second": chosen["length"], "notes": found}
