"""Paths as people type them."""

import os


def with_home(name: str | os.PathLike[str]) -> str:
    """With a leading ~ written out. Anything else, such as a name on the hub, stays as it is."""
    return os.path.expanduser(name)  # noqa: PTH111 (Path's method raises on an unknown user, and drops a "./")
