"""Where what was measured on this machine is kept."""

import hashlib
import os
from pathlib import Path

from hf_flashpipe.paths import with_home


def cache_folder() -> str:
    """Empty if FLASHPIPE_CACHE turns the cache off."""
    if (chosen := os.environ.get("FLASHPIPE_CACHE")) is not None:
        return with_home(chosen)
    return f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/hf_flashpipe"


def digest(key: object) -> str:
    """For a file's name."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]
