"""The most that a user may ask for, each far above real use. Beyond it, work would only seem to hang."""

from hf_flashpipe.errors import FlashPipeError

MAX_WORKERS = 4096
MAX_BATCH_ROWS = 16_384
MAX_LENGTH = 2**24  # tokens in a row
MAX_SLICES = 16_384  # in a step
MAX_PICTURES = 1_000  # in a row
MAX_PICTURE_PIXELS = 64_000_000
MAX_PICTURE_BYTES = 2**27
MAX_TURNS = 20_000  # in a chat
MAX_ROW_CHARACTERS = 4_000_000  # about a million tokens, for which a tokenizer takes hundreds of megabytes
MAX_YAML_BYTES = 500_000
MAX_YAML_VALUES = 100_000  # with each alias written out
MAX_MIXED_ROWS = 50_000_000  # in an epoch of weighted sources


def require_within(limit: int, value: int, name: str) -> None:
    if value > limit:
        raise FlashPipeError(f"{name} is {value:,}, which is above the limit of {limit:,}. Make it smaller.")
