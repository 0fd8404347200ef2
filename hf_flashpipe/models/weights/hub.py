"""Finds a model's files, in a folder or on the hub."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.utils import cached_file


def find_file(name: str, file: str, **options: Any) -> str | None:
    """None only for a file that is known to be absent. transformers says the same when the hub doesn't answer."""
    if Path(name).is_file():  # a config alone, to plan with
        return None
    try:
        return cached_file(name, file, **options)
    except OSError as error:
        if error.__cause__ is None and error.errno is None:  # the folder or the hub lacks it
            return None
        if not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise
        answer = getattr(error.__cause__.__cause__, "response", None)
        if answer is not None and answer.status_code == HTTPStatus.NOT_FOUND:  # a mirror's, without the hub's headers
            return None
        path = "/".join(filter(None, (options.get("subfolder"), file)))
        is_known_absent = try_to_load_from_cache(name, path, options.get("cache_dir"), options.get("revision"))
        if is_known_absent or is_offline_mode() or options.get("local_files_only"):
            return None
        raise OSError(
            f"The hub gave no answer about {file}: {error.__cause__.__cause__ or error}. Try again, or set "
            "HF_HUB_OFFLINE=1 to go by the cache alone."
        ) from error
