"""From the plugin's `partition` to a plan."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import LAYER, module_names
from hf_flashpipe.models.profiling import profile_model
from hf_flashpipe.planner.microbatches import count_microbatches
from hf_flashpipe.planner.partition import balanced_partition, even_partition, spans
from hf_flashpipe.planner.plan import Plan, StagePlan, estimate_step_seconds
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.ranks import count_ranks
from hf_flashpipe.training.plugin import FlashPipePlugin

# By whether the device is a CPU: the step assumed when the data is unknown, and the most tokens that are timed.
_ASSUMED_WORKLOAD = {True: Workload(16, 256), False: Workload(32, 1024)}
_MAX_PROFILED_TOKENS = {True: 512, False: 8192}


def fixed_plan(plugin: FlashPipePlugin, layers: int, stages: int) -> Plan | None:
    """The plan that the plugin dictates, or None if it asks for a profile. Refuses one that doesn't fit the model."""
    if stages > layers:
        raise FlashPipeError(
            f"{stages} stages were asked for, but the model has only {layers} layers and each stage needs one. "
            f"Launch with --num_processes {layers} or fewer, and set flashpipe.num_stages to match."
        )
    if not isinstance(plugin.replicas, str | None) and len(plugin.replicas) != stages:
        raise FlashPipeError(f"flashpipe.replicas is {plugin.replicas}. Give one number for each of {stages} stages.")

    partition = plugin.partition
    if partition == "profile":
        return None
    if partition == "even":
        return _plan(even_partition(layers, stages))
    if isinstance(partition, str | os.PathLike):
        return _stored_plan(Path(partition), layers, stages)
    if len(partition) != stages or sum(partition) != layers:
        raise FlashPipeError(
            f"flashpipe.partition is {partition}, but there are {stages} stages and {layers} layers. "
            f"Give {stages} numbers that add up to {layers}."
        )
    return _plan(spans(partition))


def profiled_plan(
    plugin: FlashPipePlugin,
    config: PreTrainedConfig,
    workload: Workload | None,
    *,
    recompute: str,
    dtype: torch.dtype,
    autocast_dtype: torch.dtype | None,
    device: torch.device,
) -> Plan:
    """Collective: time a typical micro-batch of `workload`, and cut so that the slowest stage is fastest."""
    on_cpu, stages = device.type == "cpu", count_ranks()
    workload = workload or _ASSUMED_WORKLOAD[on_cpu]
    tokens = workload.documents * workload.document_length
    microbatches = count_microbatches(
        plugin.num_microbatches, documents=workload.documents, tokens=tokens, stages=stages, on_cpu=on_cpu
    )
    length = min(workload.document_length, _MAX_PROFILED_TOKENS[on_cpu])
    documents = min(round(workload.documents / microbatches), _MAX_PROFILED_TOKENS[on_cpu] // length)
    timed = replace(workload, documents=documents, document_length=length)
    profile = profile_model(config, timed, dtype=dtype, autocast_dtype=autocast_dtype, device=device)

    cut = balanced_partition(len(profile.layers), stages, lambda span: profile.stage_seconds(span, recompute))
    scale = tokens / microbatches / (documents * length)
    seconds = [profile.stage_seconds(span, recompute) * scale for span in cut]
    timed_stages = (replace(stage, seconds=time) for stage, time in zip(_plan(cut).stages, seconds, strict=True))
    return Plan(tuple(timed_stages), estimate_step_seconds(seconds, microbatches))


def _plan(cut: list[range]) -> Plan:
    return Plan(tuple(StagePlan(module_names(span, cut[-1].stop)) for span in cut))


def _stored_plan(path: Path, layers: int, stages: int) -> Plan:
    if not path.is_file():
        raise FlashPipeError(
            f'flashpipe.partition is "{path}", but there is no such plan file. Correct the path, or use "profile", '
            '"even" or a list of layers per stage.'
        )
    plan = Plan.load(path)
    counts = [sum(str(name).startswith(LAYER.format("")) for name in stage.modules) for stage in plan.stages]
    fits = len(counts) == stages and sum(counts) == layers and all(counts)
    if not fits or [StagePlan(stage.modules, stage.replicas) for stage in plan.stages] != [
        *_plan(spans(counts)).stages
    ]:
        raise FlashPipeError(
            f"The stages in {path} hold {counts} layers, and don't list this model's {layers} layers in order on "
            f'{stages} stages of one replica each. Use a plan made for this model and launch, or partition: "profile".'
        )
    return plan
