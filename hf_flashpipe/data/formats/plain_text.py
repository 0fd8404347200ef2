"""The tokens around text that no chat template is applied to. Text that one has rendered already has them."""

import re
from typing import Any

from hf_flashpipe.data.formats.readers import NO_LABEL, Example
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tokenizer import start_tokens

_END_OF_TURN = re.compile("end|eo[mst]|turn")  # in a special token's name


class PlainText:
    def __init__(self, tokenizer: Any, separator: str) -> None:
        self._start = start_tokens(tokenizer)
        self._eos = tokenizer.eos_token_id
        self._separator = separator
        special = {token.content: n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        framing = {tokenizer.bos_token, tokenizer.unk_token} - {tokenizer.eos_token}
        ends = {text: n for text, n in special.items() if text not in framing and _END_OF_TURN.search(text)}
        ends[tokenizer.eos_token] = self._eos
        self._ends = tuple(ends)
        self.end_ids = set(ends.values())

    def is_rendered(self, example: Example) -> bool:
        """Whether a turn ends inside it."""
        inner = example["prompt"] or example["completion"].rstrip()[:-1]
        return any(end in inner for end in self._ends)

    def texts(self, example: Example) -> list[str]:
        """A prompt is tokenised apart from its completion, as it will be when the model generates."""
        prompt, completion = example["prompt"], example["completion"]
        if completion.rstrip().endswith(self._ends):
            completion = completion.rstrip()
        if prompt is None:
            return [completion]
        separator = example.get("separator", self._separator)
        is_ready = prompt.endswith(separator) or (separator == DataSettings.separator and self.is_rendered(example))
        return [prompt if is_ready else prompt + separator, completion]

    def label(self, example: Example, encodings: list[Any]) -> tuple[list[int], list[int]]:
        """`encodings` are those of `texts`."""
        prompt, completion = encodings[0].ids if len(encodings) == 2 else [], encodings[-1].ids
        if (prompt or completion)[:1] != self._start:
            prompt = self._start + prompt
        if not example.get("goes_on") and self.end_ids.isdisjoint(completion[-1:]):
            completion = [*completion, self._eos]
        return prompt + completion, [NO_LABEL] * len(prompt) + completion
