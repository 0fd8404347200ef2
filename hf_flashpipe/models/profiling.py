"""Profiles a model from its config, with random weights for one part at a time."""

import torch
from transformers import PreTrainedConfig

from hf_flashpipe.models.batches import NO_LABEL, Microbatch, split_documents
from hf_flashpipe.models.cutting import keep_only
from hf_flashpipe.models.empty import build_empty_model, fill
from hf_flashpipe.models.families import EMBEDDING, HEAD, LAYER, NORM
from hf_flashpipe.models.stage import ModelStage
from hf_flashpipe.planner.profile import Profile, Timing, Workload
from hf_flashpipe.runtime.profiler import time_stage
from hf_flashpipe.runtime.ranks import private_randomness


def profile_model(
    config: PreTrainedConfig,
    workload: Workload,
    *,
    dtype: torch.dtype,
    autocast_dtype: torch.dtype | None,
    device: torch.device,
) -> Profile:
    """Times for a micro-batch that holds `workload`. Collective: all ranks get the same profile."""

    def time_part(*modules: str) -> Timing:
        stage = ModelStage(build_empty_model(config, dtype), modules, device)
        keep_only(stage.model, modules)
        stage.autocast_dtype = autocast_dtype
        for parameter in stage.model.parameters():
            fill(parameter, torch.empty_like(parameter, device=device).uniform_(-0.02, 0.02))
        stage.model.to(device)
        timing = time_stage(stage, microbatch, is_first=stage.is_first)
        stage.model.to("meta")  # frees the weights now; the stage is in a reference cycle
        return timing

    # Layers of one type cost the same, so the first of each type stands for the rest.
    types = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    with private_randomness(0, device), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        microbatch = _random_microbatch(workload, config.vocab_size, device)
        by_type = {kind: time_part(LAYER.format(types.index(kind))) for kind in dict.fromkeys(types)}
        return Profile(time_part(EMBEDDING), tuple(by_type[kind] for kind in types), time_part(NORM, HEAD))


def _random_microbatch(workload: Workload, vocabulary: int, device: torch.device) -> Microbatch:
    input_ids = torch.randint(vocabulary, (workload.documents, workload.document_length))
    labels = input_ids.clone()
    labels[:, : round(workload.document_length * (1 - workload.labelled_share))] = NO_LABEL
    documents = split_documents({"input_ids": input_ids, "labels": labels}, vocabulary)
    return documents.pack([list(range(workload.documents))], 1 / input_ids.numel(), device)[0]
