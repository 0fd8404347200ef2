"""Finds the assistant's turns in what a chat template renders, with or without generation markers.

A turn starts where the prompt that asks for it ends, and ends with its end token:

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                                                          ^^^^^^^^^^^^^^^
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from hf_flashpipe.data import notes
from hf_flashpipe.data.chats.conversations import Message
from hf_flashpipe.data.chats.markers import MARKER, REASONING_KEYS, MarkedChat, MarkedText
from hf_flashpipe.data.chats.parts import PICTURE_MARK, PICTURES
from hf_flashpipe.data.formats.readers import Example
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.errors import FlashPipeError

# Plain text and the end token, which are all that a base model has been trained on.
DEFAULT_TEMPLATE = """\
{%- if tools %}{{ '### Tools:\\n' }}{% for tool in tools %}{{ tool | tojson + '\\n' }}{% endfor %}{{ '\\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
            {{- message.content or '' }}
            {%- for call in message.tool_calls or [] %}
                {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
            {%- endfor %}
            {{- eos_token }}
        {%- endgeneration %}
    {%- else %}
        {{- message.content }}
    {%- endif %}
    {{- '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"""

_QUESTION, _ANSWER = {"role": "user", "content": "Ping?"}, {"role": "assistant", "content": "Pong!"}
_OTHER_TEMPLATE = "or set data.chat_template to another template"
_LOST_TURN = f"has an assistant turn that can't be found in the chat template's text. Mend the row, {_OTHER_TEMPLATE}."
_KNOWN_KEYS = ("role", "content", "tool_calls", "weight", "is_trained_elsewhere", PICTURES, *REASONING_KEYS)
_OWN_KEYWORDS = ("messages", "tools", "add_generation_prompt", "tokenize", "chat_template", "conversation")
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")

_Render = Callable[..., str]


@dataclass(frozen=True)
class Rendered:
    text: str
    trained_spans: Iterator[tuple[int, int]]  # in order. Each costs two short renderings, so take only those needed
    notes: list[str]


class ChatTemplate:
    """The tokenizer's template, and what one short exchange shows of it."""

    def __init__(
        self, tokenizer: Any, keywords: Mapping[str, Any] | None = None, placeholder: Callable[[], str] = str
    ) -> None:
        """`placeholder` gives the text that a processor replaces with a picture's tokens."""
        self._placeholder = placeholder
        self._tokenizer = tokenizer
        self._keywords = dict(keywords or {})
        self._takes_parts = False
        self._words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        self._keeps_reasoning = functools.cache(self._writes_last_reasoning)
        if name := next(iter(self._unknown(self._keywords)), None):
            raise FlashPipeError(f"data.template_keywords has {name}, which the chat template doesn't take. Remove it.")
        try:
            self._takes_parts = not self._renders_answer()  # as vision models' templates do
            question, prompt = self._render([_QUESTION]), self._render([_QUESTION], prompt=True)
            _, answer, ending = self._render([_QUESTION, _ANSWER]).rpartition(_ANSWER["content"])
            continued = self._render([_QUESTION, _ANSWER, _QUESTION]).rpartition(_ANSWER["content"])[2]
            if not answer:
                raise BadRow("It leaves the answer out.")
        except BadRow as error:
            cause = error.__cause__ or error
            raise FlashPipeError(
                f"The chat template can't render a question and its answer. Set data.chat_template to one that "
                f"can. The cause: {cause}"
            ) from error

        self._header = prompt[_shared_length(question, prompt) :]
        # A chat's last turn may end with another token than the earlier ones (OLMo), or with a second one (Phi-3).
        ends = _end_pattern(tokenizer, ending)
        last, earlier = ends.search(ending), ends.search(continued)
        self._last_end, self._trailer = (last[0], ending[last.end() :]) if last else ("", "")
        self._earlier_end = earlier[0] if last and earlier else ""
        self.end_tokens = sorted({self._last_end, self._earlier_end} - {""})

    def render(self, example: Example) -> Rendered:
        """Refuses a chat that loses any of its context, its calls or a whole answer. Other losses are noted."""
        messages = list(map(self._with_its_reasoning_key, example["messages"]))
        tools, keywords = example["tools"], example["keywords"]
        text, chat = self._render(messages, tools, keywords), MarkedChat(messages, tools)
        render = functools.partial(self._render, tools=chat.tools, keywords=keywords)
        marked = MarkedText(render(chat.messages))
        keys = {key for turn in messages for key in turn}.difference(_KNOWN_KEYS, self._words)
        found = [notes.MESSAGE_KEY + key for key in sorted(keys)]
        found += [f"{notes.COLUMN}chat_template_kwargs.{name}" for name in self._unknown(keywords)]
        found += [notes.NOT_AN_ANSWER for turn in messages if turn["role"] != "assistant" and turn.get("weight")]
        locate = _locator(marked, text)
        spans = ((locate(start), locate(stop)) for start, stop in self._spans(messages, chat, marked, render))
        return Rendered(text, spans, found + self._losses(messages, chat, marked))

    def prompt(self, messages: list[Message]) -> str:
        """The text that asks for the next answer."""
        return self._render(messages, prompt=True)

    def _losses(self, messages: list[Message], chat: MarkedChat, marked: MarkedText) -> list[str]:
        written = {piece.turn for number, piece in enumerate(chat.pieces) if number in marked.positions}
        lost = dict.fromkeys(piece for number, piece in enumerate(chat.pieces) if number not in marked.positions)
        found = []
        for piece in lost:
            if piece.turn is None or piece.kind == "call":
                problem = "has tools or tool calls, which the chat template leaves out."
                raise BadRow(f"{problem} Remove them, {_OTHER_TEMPLATE}.")
            turn = messages[piece.turn]
            if piece.kind == "text" and (turn["role"] != "assistant" or piece.turn not in written):
                problem = f"has a turn by the {turn['role']} whose text the chat template leaves out."
                raise BadRow(f"{problem} Remove that turn, {_OTHER_TEMPLATE}.")
            if turn.get("is_trained_elsewhere"):
                continue
            if piece.kind == "text":
                found.append(notes.ANSWER_TEXT)
            elif not turn.get("weight", 1):
                found.append(notes.CONTEXT_REASONING)
            elif piece.turn + 1 < len(messages) and self._keeps_reasoning(piece.kind):
                found.append(notes.EARLIER_REASONING)
            else:
                found.append(notes.REASONING)
        return found

    def _with_its_reasoning_key(self, turn: Message) -> Message:
        """Each family's template reads reasoning under another name."""
        given = [key for key in REASONING_KEYS if turn.get(key) and isinstance(turn[key], str)]
        if len({turn[key] for key in given}) != 1:
            return turn
        own = next(filter(self._keeps_reasoning, (*given, *REASONING_KEYS)), given[0])
        return {key: value for key, value in turn.items() if key not in given} | {own: turn[given[0]]}

    def _spans(
        self, messages: list[Message], chat: MarkedChat, marked: MarkedText, render: _Render
    ) -> Iterator[tuple[int, int]]:
        """Only the chat's opening and the turns since the answer before are rendered, so that time stays linear."""
        answers, stop = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"], 0
        own = collections.Counter(chat.pieces[number].turn for number in marked.positions)
        for before, index in itertools.pairwise([answers[0], *answers]):
            if not is_trained(messages[index]):
                continue
            context, is_last = chat.messages[: answers[0]] + chat.messages[before:index], index + 1 == len(messages)
            # Nothing asks for a greeting that opens the chat, and no template renders an empty one.
            prompt = render(context, prompt=True) if context else self._opening(marked.text)
            answered = marked.text if is_last else render([*context, chat.messages[index]])
            answered = answered.removesuffix(self._trailer)
            if not is_last and answered.endswith(self._last_end):
                answered = answered.removesuffix(self._last_end) + self._earlier_end
            previous, start = stop, _find_end(prompt, marked)
            stop = len(answered) if is_last else _find_end(answered, marked)
            inside = set(marked.between(start, stop))
            is_all_and_only_own = [chat.pieces[number].turn for number in inside] == [index] * own[index]
            if not (previous <= start < stop and is_all_and_only_own):
                raise BadRow(_LOST_TURN)
            yield start, stop

    def _opening(self, text: str) -> str:
        before, header, _ = text.partition(self._header) if self._header else ("", "", "")
        if not header:
            raise BadRow(_LOST_TURN)
        return before + header

    def _unknown(self, keywords: Mapping[str, Any]) -> list[str]:
        return [name for name in keywords if name not in self._words or name in _OWN_KEYWORDS]

    def _renders_answer(self) -> bool:
        try:
            return _ANSWER["content"] in self._render([_QUESTION, _ANSWER])
        except BadRow:
            return False

    def _writes_last_reasoning(self, key: str) -> bool:
        reasoning = {key: "<think>Hmm.</think>Pong!" if key == "content" else "Hmm."}
        return key in self._words and "Hmm." in self._render([_QUESTION, _ANSWER | reasoning])

    def _render(self, messages: list[Message], tools: Any = None, keywords: Any = None, *, prompt: bool = False) -> str:
        return self._apply([turn | {"content": self._content(turn)} for turn in messages], tools, keywords, prompt)

    def _content(self, turn: Message) -> str | list[dict[str, str]]:
        if PICTURES not in turn:
            return [{"type": "text", "text": turn["content"]}] if self._takes_parts else turn["content"]
        if not self._shows_pictures:
            return turn["content"].replace(PICTURE_MARK, self._placeholder())
        pieces = filter(None, re.split(f"({PICTURE_MARK})", turn["content"]))
        return [{"type": "image"} if piece == PICTURE_MARK else {"type": "text", "text": piece} for piece in pieces]

    @functools.cached_property
    def _shows_pictures(self) -> bool:
        question = _QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": "Ping?"}]}
        try:
            return self._placeholder() in self._apply([question], None, None, prompt=False)
        except BadRow:
            return False

    def _apply(self, messages: list[Message], tools: Any, keywords: Any, prompt: bool) -> str:
        keywords = self._keywords | {k: v for k, v in (keywords or {}).items() if k not in self._unknown(keywords)}
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **keywords
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"is refused by the chat template ({error}). Mend the row, {_OTHER_TEMPLATE}.") from error


def is_trained(turn: Message) -> bool:
    """An empty answer would teach the model to say nothing."""
    has_content = turn["content"].strip() or turn.get("tool_calls")
    return turn["role"] == "assistant" and turn.get("weight", 1) == 1 and bool(has_content)


def _end_pattern(tokenizer: Any, ending: str) -> re.Pattern[str]:
    """The special tokens. Where `ending` has none, any that were added."""
    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
    tokens = {tokenizer.eos_token, *(token.content for token in added if token.special)}
    if not any(token in ending for token in tokens):
        tokens.update(token.content for token in added)
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _find_end(part: str, whole: MarkedText) -> int:
    """Where the rendering of some turns ends in that of the whole chat: on from their last marker, while both agree."""
    anchors = [marker for marker in MARKER.finditer(part) if int(marker[1]) in whole.positions]
    last = next((marker for marker in anchors if marker[0] == anchors[-1][0]), None)
    position, tail = (whole.positions[int(last[1])], part[last.end() :]) if last else (0, part)
    shared = tail[: _shared_length(tail, whole.text[position : position + len(tail)])]
    # Or the "<t" of a prompt's "<think>" would be taken off a "<tool_call>".
    return position + len(shared if shared == tail else _OPEN_TAG.sub("", shared))


def _locator(marked: MarkedText, text: str) -> Callable[[int], int]:
    """From a position among markers to one in `text`. A template may read a switch such as /no_think, and so differ."""
    plain = marked.unmarked()
    head = len(text) if plain == text else _shared_length(plain, text)
    tail = 0 if plain == text else _shared_length(plain[::-1], text[::-1])

    def locate(among_markers: int) -> int:
        if (position := marked.unmarked_position(among_markers)) <= head:
            return position
        if len(plain) - position > tail:
            raise BadRow(_LOST_TURN)
        return position + len(text) - len(plain)

    return locate


def _shared_length(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))
