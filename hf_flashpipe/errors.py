"""The error for mistakes that a user can mend, and the wording that such errors share."""

import difflib
from collections.abc import Collection, Iterable


class FlashPipeError(ValueError):
    """Bad input. The message names the cause and the fix, so commands print it without a traceback."""


def refuse_unknown_keys(keys: Iterable[object], known: Collection[str], section: str = "") -> None:
    """Raise for the first key that is not `known`, suggesting the nearest one that is."""
    prefix = f"{section}." if section else ""
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {prefix}{nearest[0]}?" if nearest else f"Remove it, or use: {', '.join(known)}."
            raise FlashPipeError(f"Unknown key {prefix}{key}. {advice}")
