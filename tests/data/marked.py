"""Data as the text that is trained on, with the labelled tokens between ⟦ and ⟧."""

import json

from hf_flashpipe.data.corpus import load_corpus
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.preview import mark_trained
from hf_flashpipe.data.settings import DataSettings
from tests.tiny import tiny_tokenizer

ROTARY = Context(2048, can_be_passed=True)


def corpus_of(path, tokenizer=None, context=ROTARY, **settings):
    tokenizer = tokenizer or tiny_tokenizer()
    return load_corpus(DataSettings(str(path), **settings), tokenizer, len(tokenizer), context)


def marked(path, tokenizer=None, **settings):
    tokenizer = tokenizer or tiny_tokenizer()
    return [mark_trained(row, tokenizer) for row in corpus_of(path, tokenizer, **settings).parts["train"].tokens]


def write_jsonl(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def chat(*turns, **columns):
    """Turns alternate, from the user's. One that is not text stands as it is."""
    roles = ("user", "assistant")
    messages = [
        {"role": roles[index % 2], "content": turn} if isinstance(turn, str) else turn
        for index, turn in enumerate(turns)
    ]
    return {"messages": messages, **columns}


def call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "call12345", "type": "function", "function": function}]}
