"""Loads a model's tokenizer, and chooses its chat template."""

from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer

from hf_flashpipe.data.chats.templates import DEFAULT_TEMPLATE
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.paths import with_home

TOKENIZER_CONFIG = "tokenizer_config.json"
# A tokenizer loads without any one of these, and is then another tokenizer.
_FILES = (TOKENIZER_CONFIG, "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    try:
        tokenizer = read_tokenizer(name, trust_remote_code)
    except (OSError, ValueError) as error:
        raise FlashPipeError(
            f"Can't load the tokenizer of {name}. Save one beside the model. The cause: {' '.join(str(error).split())}"
        ) from error
    # With no files to read, transformers may return a tokenizer that has special tokens only.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise FlashPipeError(f"{name} has no tokenizer files. Save the model's tokenizer beside it.")
    if not tokenizer.is_fast:
        raise FlashPipeError(f"The tokenizer of {name} can't map tokens to text. Save it with a tokenizer.json.")
    if tokenizer.eos_token_id is None:
        raise FlashPipeError(f"The tokenizer of {name} has no eos_token to end answers with. Set one and save it.")
    return tokenizer


def add_tokens(tokenizer: Any, tokens: list[str], vocabulary: int) -> int:
    """Returns the rows that the embedding then needs. Many models have some to spare."""
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in tokens if token not in tokenizer.get_added_vocab()]
    )
    return max([vocabulary, *(number + 1 for number in tokenizer.convert_tokens_to_ids(tokens))])


def start_tokens(tokenizer: Any) -> list[int]:
    """The BOS, if the tokenizer puts one before plain text. Many name one and never use it."""
    start = [tokenizer.bos_token_id]
    return start if tokenizer("")["input_ids"][:1] == start else []


def choose_chat_template(tokenizer: Any, choice: str | None) -> str:
    """Give the tokenizer the template that data.chat_template asks for, and say in words which that is."""
    if choice is None and tokenizer.chat_template:
        return "the model's own chat template"
    if choice in (None, "default"):
        tokenizer.chat_template = "{{- bos_token }}\n" * len(start_tokens(tokenizer)) + DEFAULT_TEMPLATE
        return "flashpipe's default chat template" + (", as the model has none" if choice is None else "")

    path = Path(with_home(choice))
    try:
        if path.is_file() or path.suffix == ".jinja":
            template = path.read_text("utf-8-sig")
        else:
            template = read_tokenizer(with_home(choice)).chat_template
    except (OSError, ValueError) as error:
        raise FlashPipeError(
            f'data.chat_template is {choice!r:.80}. Give a Jinja file, a model that you have access to, or "default". '
            f"The cause: {' '.join(str(error).split()):.400}"
        ) from error
    if not template:
        raise FlashPipeError(f"data.chat_template is {choice}, which has no chat template. Name an instruct model.")
    tokenizer.chat_template = template
    return f"the chat template of {path.resolve().name if path.exists() else choice}"


def read_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    for file in _FILES:
        find_file(name, file)
    return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
