"""What each process of a launch runs."""

import argparse
import os
import sys
import time
from collections.abc import Sequence

import torch

from hf_flashpipe.distributed.signals import exiting_at_once
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.recipes.finetune import finetune
from hf_flashpipe.recipes.recipe import Recipe

_SECONDS_FOR_FIRST_RANK = 15


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Fine-tune a model from a recipe. Start it with accelerate launch.")
    parser.add_argument("recipe", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example training.max_steps=4")
    arguments = parser.parse_args(argv)
    with exiting_at_once():
        return _run(arguments.recipe, arguments.overrides)


def report_once(error: str) -> None:
    if int(os.environ.get("LOCAL_RANK", "0")) > 0:
        # The first rank most likely has the same error. When it exits, the launcher ends us, so it is said once.
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    print(f"flashpipe: error: {error}", file=sys.stderr, flush=True)


def _run(recipe: str, overrides: Sequence[str]) -> int:
    try:
        finetune(Recipe.from_file(recipe, overrides))
    except FlashPipeError as error:
        report_once(str(error))
        return 1
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
