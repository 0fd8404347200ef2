"""`flashpipe plan`: the planner on an estimated profile, or on a file."""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from hf_flashpipe.commands.plan_arguments import parse_plan_arguments
from hf_flashpipe.commands.plan_recipe import ASSUMED_LENGTH, PlannedRecipe
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import TYPES, bitsandbytes_config, bytes_per_weight, stored_settings
from hf_flashpipe.pipeline.planning.plans import fixed_plan
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.planner.advice import explain_misfit
from hf_flashpipe.planner.estimate import Method, Shape, estimate_profile
from hf_flashpipe.planner.hardware import Cluster, Link, find_device, find_link
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.optimizers import EIGHT_BIT
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.stored import to_json
from hf_flashpipe.planner.summary import summarize
from hf_flashpipe.reports.plan_plot import plot_plan
from hf_flashpipe.reports.plan_table import format_forecast, format_plan, format_settings

_ROWS_PER_WORKER, _LORA_RANK = 4, 16
_KERNELS = "liger"  # as recipes take on a GPU


def run_plan(argv: Sequence[str]) -> int:
    planned = None
    if path := next((argument for argument in argv if argument.lower().endswith((".yaml", ".yml"))), None):
        overrides = [argument for argument in argv if re.match(r"[\w.]+=", argument) and argument != path]
        planned = PlannedRecipe.read(path, overrides)
        argv = [*planned.flags(), *(argument for argument in argv if argument not in (path, *overrides))]
    arguments = parse_plan_arguments(argv)
    if planned and not any(argument.startswith("--num_stages") for argument in argv):
        arguments.num_stages = len(arguments.replicas) if isinstance(arguments.replicas, list) else arguments.workers
    shape, arguments.quantized_size = _read_model(arguments) if arguments.model else (None, None)
    settings = Settings.resolve(_plugin(arguments), arguments.workers)
    job = _job(arguments, settings, shape)
    profile = job.cluster.profiles[0]
    fixed_plan(settings, job.cluster.layers, lambda span: (str(span),), profile.has_halves)  # refuses a bad cut
    prediction = search(job)
    if prediction.excess > 0:
        raise FlashPipeError(explain_misfit(prediction, *_other_ways(arguments, shape)))

    plan = summarize(prediction, basis="estimate" if shape else "profile file")
    if shape:
        plan = replace(plan, hidden_size=shape.hidden, vocab_size=shape.vocabulary)
    subject = _describe(arguments, job)
    if arguments.plot:
        plot_plan(plan, prediction.timeline, f"{subject} ({plan.basis})", arguments.plot)
        print(f"Drew {arguments.plot}", file=sys.stderr)
    if arguments.json:
        print(to_json(plan), end="")
    else:
        basis = f"the config and the device's peak rates, with {arguments.layer_kernels or _KERNELS} layer kernels"
        caveat = f"An estimate from {basis}: nothing was measured.\n" * bool(shape)
        print(f"{subject}\n{caveat}{format_settings(plan)}", format_plan(plan), format_forecast(plan), sep="\n\n")
        if shape and job.workload and plan.step_seconds:
            tokens = job.workload.documents * job.batches * job.workload.document_length
            whole_run = f" {planned.describe_run(plan)}" if planned else ""
            print(f"\nThat is {tokens / plan.step_seconds:,.0f} tokens a second.{whole_run}")
    return 0


def _other_ways(arguments: Namespace, shape: Shape | None) -> tuple[dict[str, Job], dict[str, Job]]:
    """To train fewer weights, and to train the same ones in fewer bits."""

    def changed(changes: dict[str, dict[str, object]]) -> dict[str, Job]:
        others = {text: Namespace(**vars(arguments) | change) for text, change in changes.items() if shape}
        return {text: _job(one, Settings.resolve(_plugin(one), one.workers), shape) for text, one in others.items()}

    leaner: dict[str, dict[str, object]] = {}
    if not arguments.lora and arguments.optimizer_states is None and not (arguments.optim or "").endswith("8bit"):
        leaner[f"keep the optimizer's state in 8 bits (--optim {EIGHT_BIT})"] = {"optim": EIGHT_BIT}
    if not arguments.lora and arguments.dtype != "bfloat16":
        leaner["keep the weights in 16 bits (--dtype bfloat16)"] = {"dtype": "bfloat16", "precision": None}
    if len(leaner) > 1:
        leaner[" and ".join(leaner)] = {key: value for change in leaner.values() for key, value in change.items()}

    fewer: dict[str, dict[str, object]] = {} if arguments.lora else {"train LoRA adapters": {"lora": _LORA_RANK}}
    if not arguments.quantized_size:
        in_4_bits = {"lora": arguments.lora or _LORA_RANK, "quantized_size": _quantized_size(TYPES[0])}
        fewer["train LoRA adapters on 4-bit weights"] = in_4_bits
    return changed(fewer), changed(leaner)


def _read_model(arguments: Namespace) -> tuple[Shape, float | None]:
    """Its shape, and the bytes of each quantized weight."""
    pretrained = Pretrained(arguments.model, trust_remote_code=arguments.trust_remote_code)
    size = bytes_per_weight(stored_settings(pretrained.config))
    size = size or (_quantized_size(arguments.quantization) if arguments.quantization else None)
    if size and not arguments.lora:
        raise FlashPipeError("Quantized weights can't be trained themselves. Add --lora.")
    model = pretrained.empty_model(quantized=False)
    shape = shape_of(model)
    if (note := Family.of(model).slicing_note) and arguments.slice_tokens != "none":
        print(note, file=sys.stderr)
    if size and any(layer.experts and (size >= 1 or not layer.groups_experts) for layer in shape.layers):
        print("These experts can't be quantized so, and are planned at their full size.", file=sys.stderr)
    if (arguments.pictures or arguments.train_tower) and shape.tower is None:
        reason = Family.of(model).picture_fault or "it has no vision tower"
        raise FlashPipeError(f"{arguments.model} takes no pictures: {reason}. Leave out --pictures and --train_tower.")
    return shape, size


def _quantized_size(kind: str) -> float | None:
    return bytes_per_weight(bitsandbytes_config(kind, torch.bfloat16).to_dict())


def _job(arguments: Namespace, settings: Settings, shape: Shape | None) -> Job:
    workers, device = arguments.workers, find_device(arguments.device) if arguments.device else None
    rows = arguments.batch_size or _ROWS_PER_WORKER * workers // settings.pipelines
    length, share = arguments.max_length or ASSUMED_LENGTH, arguments.labelled_share or 1.0
    accumulates = bool(arguments.gradient_accumulation)
    workload = Workload(rows, length, share, arguments.longest_row or 0).with_optimizer(arguments.optim, accumulates)
    workload = replace(workload, pictures=arguments.pictures or 0.0, picture_tokens=arguments.picture_tokens or 0)
    if arguments.reads:  # as under `flashpipe launch`, where each process has its share of the rows
        workload = replace(workload, reads=arguments.reads, rows_read=-(-rows * settings.pipelines // workers))
    if (states := arguments.optimizer_states) is not None:
        workload = replace(workload, optimizer_states=states + accumulates)
    if shape and device:
        size, kernels = 4 if arguments.precision == "float32" else 2, arguments.layer_kernels or _KERNELS
        method = Method(
            getattr(torch, arguments.dtype).itemsize if arguments.dtype else size if arguments.lora else 4,
            size,
            arguments.lora,
            layer_kernels=kernels,
            quantized_size=arguments.quantized_size,
            quantizes_experts=0 < (arguments.quantized_size or 0) < 1 and not arguments.whole_experts,
            trains_tower=bool(arguments.train_tower),
            splits_backward=settings.may_split_backward,
        )
        profile = estimate_profile(shape, method, device, workload)
    else:
        profile = Profile.load(arguments.profile)
        workload = replace(workload, document_length=arguments.max_length or profile.tokens or 1)
    if settings.recompute == "selective" and not profile.has_selective:
        raise FlashPipeError(
            f"--recompute is selective, but no layer in {arguments.profile} has `selective_saved_bytes`. Add that key, "
            "or choose another mode."
        )
    if settings.slice_tokens and not shape and not (profile.slicer and profile.tokens):
        raise FlashPipeError(
            f"--slice_tokens is set, but {arguments.profile} needs `slicer` and `tokens` to say what a slice costs. "
            "Add those keys, or leave the flag out."
        )
    for flag in ("max_length", "longest_row", "batch_size", "optim", "optimizer_states", "gradient_accumulation"):
        if profile.tokens is None and getattr(arguments, flag) is not None:
            raise FlashPipeError(
                f"--{flag} is set, but {arguments.profile} has no `tokens` to say what its micro-batch holds. "
                "Add that key, or leave the flag out."
            )

    memory = round(arguments.memory) if arguments.memory else device.memory_bytes if device else None
    link = Link(arguments.bandwidth) if arguments.bandwidth else find_link(arguments.link or "pcie4")
    nodes = (arguments.workers_per_node or workers, find_link(arguments.node_link or "ethernet-100g"))
    cluster = Cluster.uniform(profile, workers, memory, link, nodes)
    return settings.job(cluster, workload if profile.tokens else None)


def _plugin(arguments: Namespace) -> FlashPipePlugin:
    workers, stages, replicas = arguments.workers, arguments.num_stages, arguments.replicas
    if isinstance(replicas, list) and sum(replicas) != workers:
        raise FlashPipeError(f"--replicas adds up to {sum(replicas)}, but --workers is {workers}. Make them agree.")
    if stages != "auto" and stages > workers:
        raise FlashPipeError(f"--num_stages is {stages}, but --workers is {workers}, and each stage needs one.")
    if stages != "auto" and replicas == "equal" and workers % stages:
        raise FlashPipeError(f"{workers} workers can't be shared equally by {stages} stages. Use --replicas auto.")
    names = ("num_stages", "num_microbatches", "schedule", "partition", "recompute", "num_chunks", "vertical_sync")
    fields = {
        name: getattr(arguments, name) for name in (*names, "dtype", "shard_optimizer", "tied_weight", "slice_tokens")
    }
    return FlashPipePlugin(**fields, replicas=None if replicas == "equal" else replicas)


def _describe(arguments: Namespace, job: Job) -> str:
    path = Path(arguments.model or arguments.profile)
    name = path.resolve().parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    method = f", LoRA of rank {arguments.lora}" if arguments.lora else ", full fine-tuning" * bool(arguments.model)
    method += f" on {8 if arguments.quantized_size >= 1 else 4}-bit weights" if arguments.quantized_size else ""
    method += " in bfloat16" * (arguments.dtype == "bfloat16") + f" with {arguments.optim}" * bool(arguments.optim)
    link = f"{arguments.bandwidth:g} bytes/s" if arguments.bandwidth else arguments.link or "pcie4"
    if arguments.workers_per_node:
        link += f", in nodes of {arguments.workers_per_node} over {arguments.node_link or 'ethernet-100g'}"
    subject = f"{name}{method}, on {arguments.workers} x {arguments.device or 'worker'} over {link}"
    if workload := job.workload:
        rows = workload.documents * job.batches
        subject += f": {rows} row{'s' * (rows > 1)} of {workload.document_length:,} tokens a step"
        subject += f", with {workload.pictures:g} pictures in each" * bool(workload.pictures)
    return subject
