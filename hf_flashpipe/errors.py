"""The error for mistakes that a user can mend."""


class FlashPipeError(ValueError):
    """Bad input. The message names the cause and the fix, so commands print it without a traceback."""
