"""The `flashpipe` command. Each subcommand imports what it needs, so `doctor` works where training would not."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from hf_flashpipe.distributed.signals import exiting_at_once
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_WORKERS


def _train(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="flashpipe train", description="Fine-tune a model on this machine.")
    parser.add_argument("recipe", nargs="?", help="a YAML file; without one, the built-in demo runs")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example training.max_steps=4")
    parser.add_argument("--num_processes", type=int, help="by default the recipe's stages, else one per GPU, else 2")
    arguments = parser.parse_intermixed_args(argv)
    recipe, overrides, processes = arguments.recipe, arguments.overrides, arguments.num_processes
    _check_processes(parser, processes)

    with exiting_at_once():
        from hf_flashpipe.commands.demo import run_demo
        from hf_flashpipe.commands.launch import default_processes, launch
        from hf_flashpipe.recipes.recipe import Recipe

        if recipe is None or ("=" in recipe and not Path(recipe).exists()):
            return run_demo([recipe, *overrides] if recipe else [], processes)
        plugin = Recipe.from_file(recipe, overrides).flashpipe
        return launch(Path(recipe), overrides, processes or default_processes(plugin))


def _launch(argv: Sequence[str]) -> int:
    with exiting_at_once():
        from hf_flashpipe import run
        from hf_flashpipe.commands.launch import default_processes, launch_module

        parser = run.argument_parser("flashpipe launch")
        parser.add_argument(
            "--num_processes", type=int, help="by default the config's stages, else one per GPU, else 2"
        )
        arguments = parser.parse_args(argv)
        _check_processes(parser, arguments.num_processes)
        processes = default_processes(run.checked_plugin(arguments))
    config = [f"--config={arguments.config}"] if arguments.config else []
    return launch_module(run, [*config, arguments.script, *arguments.arguments], arguments.num_processes or processes)


def _check_processes(parser: argparse.ArgumentParser, processes: int | None) -> None:
    if processes is not None and not 1 <= processes <= MAX_WORKERS:
        parser.error(f"--num_processes is {processes}, but must be at least 1, and at most {MAX_WORKERS:,}")


def _preview(argv: Sequence[str]) -> int:
    description = "Tokenise a recipe's data, and show its first rows with the trained tokens marked, and its lengths."
    parser = argparse.ArgumentParser(prog="flashpipe preview", description=description)
    parser.add_argument("recipe", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example data.max_length=512")
    parser.add_argument("--rows", type=int, default=3, help="how many to show; 3 by default")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.rows < 0:
        parser.error(f"--rows is {arguments.rows}, but can't be negative")

    from hf_flashpipe.data.preview import preview
    from hf_flashpipe.models.weights.loading import Pretrained
    from hf_flashpipe.recipes.recipe import Recipe

    recipe = Recipe.from_file(arguments.recipe, arguments.overrides)
    print(preview(*recipe.load_data(Pretrained(recipe.model, **recipe.loading_options())), arguments.rows))
    return 0


def _plan(argv: Sequence[str]) -> int:
    from hf_flashpipe.commands.plan import run_plan

    return run_plan(argv)


def _merge(argv: Sequence[str]) -> int:
    from hf_flashpipe.commands.merge import run_merge

    return run_merge(argv)


def _chat(argv: Sequence[str]) -> int:
    with exiting_at_once():
        from hf_flashpipe.commands import chat
        from hf_flashpipe.commands.launch import launch_module

        processes = (parser := chat.argument_parser()).parse_args(argv).num_processes
        _check_processes(parser, processes)
        return launch_module(chat, argv, processes)


def _doctor(argv: Sequence[str]) -> int:
    description = "Print the versions and the device, and check the attention kernels on it."
    argparse.ArgumentParser(prog="flashpipe doctor", description=description).parse_args(argv)

    from hf_flashpipe.commands.doctor import run_doctor

    return run_doctor()


def _tune(argv: Sequence[str]) -> int:
    description = "Find this card's fastest attention tiles, and where cuDNN beats them. Later runs use the result."
    parser = argparse.ArgumentParser(prog="flashpipe tune", description=description)
    parser.add_argument("--head_dim", type=int, nargs="+", default=[128, 64], help="128 and 64 by default")
    parser.add_argument("--tokens", type=int, nargs="+", help="the lengths to time; 2048 and 8192 by default")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each candidate; the median counts")
    arguments = parser.parse_args(argv)
    if min(*arguments.head_dim, *(arguments.tokens or ()), arguments.rounds) < 1:
        parser.error("--head_dim, --tokens and --rounds must be at least 1")

    from hf_flashpipe.commands.tune import run_tune

    return run_tune(arguments.head_dim, arguments.tokens, arguments.rounds)


_COMMANDS = {
    "train": _train,
    "launch": _launch,
    "preview": _preview,
    "plan": _plan,
    "merge": _merge,
    "chat": _chat,
    "tune": _tune,
    "doctor": _doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flashpipe", description="Pipeline-parallel fine-tuning.")
    summary = (
        "train a recipe or launch a script; preview or plan a run; merge or talk to a result; tune or check a card"
    )
    parser.add_argument("command", choices=_COMMANDS, help=summary)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see flashpipe COMMAND --help")
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command](arguments.arguments)
    except FlashPipeError as error:
        print(f"flashpipe: error: {error}", file=sys.stderr)
        return 1
