"""The flags of `flashpipe plan`."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_BATCH_ROWS, MAX_LENGTH, MAX_WORKERS, require_within
from hf_flashpipe.models.weights.quantization import TYPES
from hf_flashpipe.paths import with_home
from hf_flashpipe.planner.estimate import LAYER_KERNELS
from hf_flashpipe.planner.hardware import DEVICES, LINKS
from hf_flashpipe.planner.optimizers import OPTIMIZERS
from hf_flashpipe.planner.plan import RECOMPUTE_MODES
from hf_flashpipe.planner.profile import OUTPUTS
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE, SCHEDULES
from hf_flashpipe.validation import Count, Counts, LayerCounts, Rate, checked, must_be


def _parser(kind: object, *words: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = text.strip("[]").split(",") if kind in (Counts, LayerCounts) else text
        try:
            return text if text in words else checked(kind, value, "it", strict=False, show=lambda _: text)
        except FlashPipeError as error:
            raise argparse.ArgumentTypeError(f"{error} Or give {' or '.join(words)}." if words else error) from None

    return parse


_count, _amount = _parser(Count), _parser(Rate)
_share = _parser(Annotated[float, Field(gt=0, le=1), must_be("a number above 0 and up to 1")])


def parse_plan_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """A flag that was not given is None, so that one which doesn't apply can be refused."""
    description = "Say how to run a model, whether it fits and how fast, with no GPU and no weights."
    parser = argparse.ArgumentParser(prog="flashpipe plan", description=description)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a hub name, a folder, a config.json, or a recipe with any key=value")
    source.add_argument("--profile", type=_path, help="a profile file, in place of a model")
    parser.add_argument("--trust_remote_code", action="store_true", default=None, help="run the model's own code")
    parser.add_argument("--json", action="store_true", help="print a plan file, which training takes as partition")
    parser.add_argument(
        "--plot", type=_path, nargs="?", const=Path("plan.png"), help="draw the timeline and the memory"
    )

    add = parser.add_argument_group("hardware").add_argument
    add("--workers", type=_count, required=True, help="the number of devices")
    add("--device", help=f"{', '.join(DEVICES)}, or a JSON file")
    add("--memory", type=_amount, help="bytes on each device, in place of its own")
    add("--link", help=f"{', '.join(LINKS)}, or a JSON file; pcie4 by default")
    add("--bandwidth", type=_amount, help="bytes per second each way, in place of --link")
    add("--workers_per_node", type=_count, help="by default all are in one node")
    add("--node_link", help="between nodes, as for --link; ethernet-100g by default")

    add = parser.add_argument_group("training").add_argument
    add("--max_length", type=_count, help="the tokens of each row; 2048 by default")
    add("--longest_row", type=_count, help="in tokens, where --max_length is their mean; memory must suffice for it")
    add("--batch_size", type=_count, help="as per_device_train_batch_size; by default 4 rows for each worker")
    add("--labelled_share", type=_share, help="of the tokens; 1 by default")
    add("--pictures", type=_amount, help="in a row, on average; each tile that the processor makes counts as one")
    add("--picture_tokens", type=_count, help="of each, within --max_length; by default the model's usual size")
    add("--train_tower", action="store_true", default=None, help="and the projector, or their adapters")
    add("--reads", choices=OUTPUTS, help="where each process computes a loss of its own from these, as in GRPO")
    add("--lora", type=_count, nargs="?", const=16, metavar="RANK", help="adapters on all linear layers; rank 16 alone")
    add("--quantization", choices=TYPES, help="4-bit or 8-bit frozen weights; with --lora")
    add("--whole_experts", action="store_true", default=None, help="leave fused experts out of the quantization")
    add("--precision", choices=("bf16", "float32"), help="of the arithmetic; bf16 by default")
    add("--layer_kernels", choices=LAYER_KERNELS, help="for norms, rotation and activation; liger by default")
    add("--optim", choices=OPTIMIZERS, metavar="NAME", help="as the Trainer's, such as adamw_8bit; AdamW by default")
    add("--optimizer_states", type=int, choices=range(4), help="copies of the trainable weights, in place of --optim")
    add("--gradient_accumulation", action="store_true", default=None, help="which keeps one more copy")

    add = parser.add_argument_group("the plugin's fields").add_argument
    add("--num_stages", type=_parser(Count, "auto"), default="auto")
    add("--replicas", type=_parser(Counts, "auto", "equal"), default="auto", help="auto, equal, or like 3,1")
    add("--num_microbatches", type=_parser(Count, "auto"), default="auto")
    add("--slice_tokens", type=_parser(Count, "auto", "none"), default="auto", help="auto, none, or like 2048")
    add("--schedule", choices=[*SCHEDULES, "auto"], default=DEFAULT_SCHEDULE.name)
    add(
        "--partition",
        type=_parser(LayerCounts, "profile", "even"),
        default="profile",
        help="profile, even, or like 18.5,11.5",
    )
    add("--recompute", choices=RECOMPUTE_MODES, default="auto")
    add("--num_chunks", type=_count, help="with interleaved")
    add("--vertical_sync", action="store_true", help="with pipedream")
    add(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="of the weights; float32 by default, or as --precision with --lora",
    )
    add("--shard_optimizer", action=argparse.BooleanOptionalAction, default=True, help="among replicas")
    add("--tied_weight", choices=("both", "last"), help="the end stages that train a tied embedding")

    arguments = parser.parse_args(argv)
    if problem := _conflict(arguments):
        parser.error(problem)
    return arguments


def _conflict(arguments: argparse.Namespace) -> str | None:
    limits = {"workers": MAX_WORKERS, "batch_size": MAX_BATCH_ROWS, "max_length": MAX_LENGTH, "longest_row": MAX_LENGTH}
    for flag, limit in limits.items():
        require_within(limit, getattr(arguments, flag) or 0, f"--{flag}")
    if arguments.model and not arguments.device:
        return f"a model needs --device: one of {', '.join(DEVICES)}, or a JSON file"
    if arguments.optim and arguments.optimizer_states is not None:
        return "give --optim or --optimizer_states, not both"
    if arguments.dtype == "bfloat16" and arguments.precision == "float32":
        return "weights in bfloat16 are multiplied in it too. Leave out --precision or --dtype"
    if arguments.link and arguments.bandwidth:
        return "give --link or --bandwidth, not both"
    if arguments.node_link and not arguments.workers_per_node:
        return "--node_link needs --workers_per_node"
    if arguments.profile and arguments.device and arguments.memory:
        return "with --profile, --device gives the memory alone, so give it or --memory, not both"
    if (arguments.picture_tokens or arguments.train_tower) and not arguments.pictures:
        return "--picture_tokens and --train_tower need --pictures"
    if arguments.whole_experts and not arguments.quantization:
        return "--whole_experts needs --quantization"
    of_the_model = "lora", "quantization", "trust_remote_code", "precision", "layer_kernels", "dtype"
    for flag in (*of_the_model, "labelled_share", "pictures"):
        if arguments.profile and getattr(arguments, flag) is not None:
            return f"--{flag} can't change a --profile. Leave it out, or give a model"
    return None


def _path(text: str) -> Path:
    return Path(with_home(text))
