"""`flashpipe plan`: the planner on an estimated profile, or on a file."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from hf_flashpipe.commands.plan_arguments import parse_plan_arguments
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.loading import Pretrained
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.pipeline.planning import fixed_plan
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.planner.advice import explain_misfit
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import Cluster, Link, find_device, find_link
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.stored import to_json
from hf_flashpipe.planner.summary import summarize
from hf_flashpipe.reports.plan_plot import plot_plan
from hf_flashpipe.reports.plan_table import format_forecast, format_plan, format_settings

_ROWS_PER_WORKER, _LENGTH, _LORA_RANK = 4, 2048, 16
_KERNELS = "liger"  # as recipes take on a GPU


def run_plan(argv: Sequence[str]) -> int:
    arguments = parse_plan_arguments(argv)
    config = Pretrained(arguments.model).config if arguments.model else None
    settings = Settings.resolve(_plugin(arguments), arguments.workers)
    job = _job(arguments, settings, config)
    fixed_plan(settings, job.cluster.layers, lambda span: tuple(map(str, span)))  # refuses a cut that can't be made
    prediction = search(job)
    if prediction.excess > 0:
        with_lora = Namespace(**{**vars(arguments), "lora": _LORA_RANK})
        others = {"train LoRA adapters": _job(with_lora, settings, config)} if config and not arguments.lora else {}
        raise FlashPipeError(explain_misfit(prediction, others))

    plan = summarize(prediction, basis="estimate" if config else "profile file")
    if config:
        plan = replace(plan, hidden_size=config.hidden_size, vocab_size=config.vocab_size)
    subject = _describe(arguments, job)
    if arguments.plot:
        plot_plan(plan, prediction.timeline, f"{subject} ({plan.basis})", arguments.plot)
        print(f"Drew {arguments.plot}", file=sys.stderr)
    if arguments.json:
        print(to_json(plan), end="")
    else:
        basis = f"the config and the device's peak rates, with {arguments.layer_kernels or _KERNELS} layer kernels"
        caveat = f"An estimate from {basis}: nothing was measured.\n" * bool(config)
        print(f"{subject}\n{caveat}{format_settings(plan)}", format_plan(plan), format_forecast(plan), sep="\n\n")
    return 0


def _job(arguments: Namespace, settings: Settings, config: PreTrainedConfig | None) -> Job:
    workers, device = arguments.workers, find_device(arguments.device) if arguments.device else None
    rows = arguments.batch_size or _ROWS_PER_WORKER * workers // settings.pipelines
    states = Workload.optimizer_states if arguments.optimizer_states is None else arguments.optimizer_states
    workload = Workload(rows, arguments.max_length or _LENGTH, arguments.labelled_share or 1.0, optimizer_states=states)
    if config and device:
        size, kernels = 4 if arguments.precision == "float32" else 2, arguments.layer_kernels or _KERNELS
        method = Method(size if arguments.lora else 4, size, arguments.lora, layer_kernels=kernels)
        profile = estimate_profile(shape_of(config), method, device, workload)
    else:
        profile = Profile.load(arguments.profile)
        workload = replace(workload, document_length=arguments.max_length or profile.tokens or 1)
    if settings.recompute == "selective" and not profile.has_selective:
        raise FlashPipeError(
            f"--recompute is selective, but no layer in {arguments.profile} has `selective_saved_bytes`. Add that key, "
            "or choose another mode."
        )
    for flag in ("max_length", "batch_size", "optimizer_states"):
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
    fields = {name: getattr(arguments, name) for name in names}
    return FlashPipePlugin(**fields, replicas=None if replicas == "equal" else replicas)


def _describe(arguments: Namespace, job: Job) -> str:
    path = Path(arguments.model or arguments.profile)
    name = path.resolve().parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    method = f", LoRA of rank {arguments.lora}" if arguments.lora else ", full fine-tuning" * bool(arguments.model)
    link = f"{arguments.bandwidth:g} bytes/s" if arguments.bandwidth else arguments.link or "pcie4"
    if arguments.workers_per_node:
        link += f", in nodes of {arguments.workers_per_node} over {arguments.node_link or 'ethernet-100g'}"
    subject = f"{name}{method}, on {arguments.workers} x {arguments.device or 'worker'} over {link}"
    if workload := job.workload:
        subject += f": {workload.documents * job.batches} rows of {workload.document_length:,} tokens a step"
    return subject
