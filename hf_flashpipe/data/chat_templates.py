"""Finds the assistant's turns in what a chat template renders, with or without generation markers.

A turn starts where the prompt that asks for it ends, and ends with its end token:

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                                                          ^^^^^^^^^^^^^^^
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from jinja2 import TemplateError

from hf_flashpipe.data.conversations import Message
from hf_flashpipe.data.formats import Example
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.errors import FlashPipeError

# Plain text and the end token, which are all that a base model has been trained on.
DEFAULT_TEMPLATE = """\
{%- if tools %}{{ '### Tools:\\n' }}{% for tool in tools %}{{ tool | tojson + '\\n' }}{% endfor %}{{ '\\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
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


class ChatTemplate:
    """The tokenizer's template, and what one short exchange shows of it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special | {tokenizer.eos_token}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)))
        try:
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
        last, earlier = self._special.search(ending), self._special.search(continued)
        self._last_end, self._trailer = (last[0], ending[last.end() :]) if last else ("", "")
        self._earlier_end = earlier[0] if last and earlier else ""
        self.end_tokens = sorted({self._last_end, self._earlier_end} - {""})

    def render(self, example: Example) -> str:
        messages, tools = example["messages"], example["tools"]
        text = self._render(messages, tools)
        # Templates pass over what they don't know, and the model would learn to answer a call with nothing.
        functions = [call["function"] for turn in messages for call in turn.get("tool_calls", ())]
        without_calls = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in messages]
        if (functions and self._renders_as(text, without_calls, tools)) or (
            tools and self._renders_as(text, messages, None)
        ):
            raise BadRow(
                f"has tools or tool calls, which the chat template leaves out. Remove them, {_OTHER_TEMPLATE}."
            )
        return text

    def trained_spans(self, example: Example, text: str) -> Iterator[tuple[int, int]]:
        """Character ranges of `text`, in order. Each costs two renderings, so take only those that are needed."""
        messages, tools = example["messages"], example["tools"]
        stop = 0
        for index in (index for index, turn in enumerate(messages) if is_trained(turn)):
            # Nothing asks for a greeting that opens the chat, and no template renders an empty one.
            prompt = self._render(messages[:index], tools, prompt=True) if index else self._opening(text)
            is_last = index + 1 == len(messages)
            answered = (text if is_last else self._render(messages[: index + 1], tools)).removesuffix(self._trailer)
            if not is_last and answered.endswith(self._last_end):
                answered = answered.removesuffix(self._last_end) + self._earlier_end
            previous, start, stop = stop, self._find_end(prompt, text), self._find_end(answered, text)
            following = "" if is_last else messages[index + 1]["content"].strip()
            if not previous <= start < stop or (following in text[start:stop] and following not in answered):
                raise BadRow(_LOST_TURN)
            yield start, stop

    def _opening(self, text: str) -> str:
        before, header, _ = text.partition(self._header) if self._header else ("", "", "")
        if not header:
            raise BadRow(_LOST_TURN)
        return before + header

    def _find_end(self, part: str, text: str) -> int:
        """Where the rendering of a chat's first turns ends in that of the whole chat.

        It is seldom anything but a prefix. But Qwen3 drops the reasoning of earlier turns, and Mistral moves the system
        prompt to the last question. The special tokens that frame the turns stay, so those are counted.
        """
        if text.startswith(part):
            return len(part)
        for last in reversed(list(self._special.finditer(part))):
            matches = [match for match in self._special.finditer(text) if match[0] == last[0]]
            if len(matches) >= (count := part.count(last[0])):
                position, tail = matches[count - 1].end(), part[last.end() :]
                shared = _shared_length(tail, text[position:])
                # Whole lines only, or the "<t" of a prompt's "<think>" would be taken off a "<tool_call>".
                return position + (shared if shared == len(tail) else tail.rfind("\n", 0, shared) + 1)
        raise BadRow(_LOST_TURN)

    def _renders_as(self, text: str, messages: list[Message], tools: Any) -> bool:
        try:
            return self._render(messages, tools) == text
        except BadRow:
            return False

    def _render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"is refused by the chat template ({error}). Mend the row, {_OTHER_TEMPLATE}.") from error


def is_trained(turn: Message) -> bool:
    """An empty answer would teach the model to say nothing."""
    has_content = turn["content"].strip() or turn.get("tool_calls")
    return turn["role"] == "assistant" and turn.get("weight", 1) == 1 and bool(has_content)


def _shared_length(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))
