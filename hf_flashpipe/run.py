"""Runs an unchanged script on this rank: `accelerate launch ... -m hf_flashpipe.run script.py ARGS`."""

import argparse
import atexit
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from hf_flashpipe.commands.run_recipe import report_once
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.launch.takeover import take_over
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.whole.saving import rescue_unsaved_models


def argument_parser(prog: str | None = None) -> argparse.ArgumentParser:
    description = "Run a script that was written for DDP as a pipeline, with the same meaning."
    parser = argparse.ArgumentParser(prog, description=description, allow_abbrev=False)
    parser.add_argument("--config", help="a YAML file with a `flashpipe:` section; by default FLASHPIPE_CONFIG's")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def checked_plugin(arguments: argparse.Namespace) -> FlashPipePlugin:
    """Refuses what can be told without running the script."""
    try:
        compile(Path(arguments.script).read_bytes(), arguments.script, "exec")
    except (OSError, SyntaxError) as error:
        raise FlashPipeError(f"Can't read the script {arguments.script}: {error}. Give a Python file.") from error
    return FlashPipePlugin.from_yaml(arguments.config) if arguments.config else FlashPipePlugin.or_default(None)


def run_script(script: str) -> None:
    """A rank that has finished stays, as the others may still read its part of the model."""
    atexit.register(stand_by)  # which runs after the script's own threads and exit handlers
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            atexit.unregister(stand_by)
            for sentence in rescue_unsaved_models():
                print(f"flashpipe: {sentence}", file=sys.stderr, flush=True)
                error.add_note(sentence)
            raise
    stand_by()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = argument_parser().parse_args(argv)
    script = arguments.script
    try:
        take_over(checked_plugin(arguments))
        sys.argv = [script, *arguments.arguments]
        sys.path[0] = str(Path(script).resolve().parent)
        run_script(script)
    except FlashPipeError as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
        report_once(f"{script}, line {frames[-1].lineno}, `{frames[-1].line}`: {error}" if frames else str(error))
        sys.last_value = error  # as for an uncaught error, after which nobody waits at exit
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
