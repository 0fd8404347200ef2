"""The `flashpipe` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.training.demo import run_demo
from hf_flashpipe.training.launch import default_processes, launch
from hf_flashpipe.training.recipe import Recipe


def _train(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="flashpipe train", description="Fine-tune a model on this machine.")
    parser.add_argument("recipe", nargs="?", help="a YAML file; without one, the built-in demo runs")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example training.max_steps=4")
    parser.add_argument(
        "--num_processes", type=int, help="one per stage; by default the recipe's stages, else one per GPU, else 2"
    )
    arguments = parser.parse_intermixed_args(argv)
    recipe, overrides, processes = arguments.recipe, arguments.overrides, arguments.num_processes
    if processes is not None and processes < 1:
        parser.error(f"--num_processes is {processes}, but must be at least 1")

    if recipe is None:
        return run_demo([], processes)
    if "=" in recipe and not Path(recipe).exists():
        return run_demo([recipe, *overrides], processes)
    plugin = Recipe.from_file(recipe, overrides).flashpipe
    return launch(Path(recipe), overrides, processes or default_processes(plugin))


_COMMANDS = {"train": _train}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flashpipe", description="Pipeline-parallel fine-tuning.")
    parser.add_argument("command", choices=_COMMANDS, help="train: fine-tune from a recipe, or run the demo")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see flashpipe COMMAND --help")
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command](arguments.arguments)
    except FlashPipeError as error:
        print(f"flashpipe: error: {error}", file=sys.stderr)
        return 1
