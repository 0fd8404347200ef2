"""Starts the `flashpipe` command. It stands outside the package, whose import takes seconds, to speak before that."""

import sys

_SLOW_COMMANDS = ("train", "launch", "chat", "merge", "preview")


def main() -> int:
    if sys.argv[1:2] and sys.argv[1] in _SLOW_COMMANDS:
        print("flashpipe: importing torch and transformers", file=sys.stderr, flush=True)
    try:
        from hf_flashpipe import cli
    except KeyboardInterrupt:
        return 130
    return cli.main()
