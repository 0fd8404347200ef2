"""Measures each child of an `nn.Sequential`, on a copy, so that its weights and statistics stay as they are."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.models.sequential.batch_norm import BatchStatistics
from hf_flashpipe.models.sequential.chunk import Rows, SequentialChunk, child_names
from hf_flashpipe.models.sequential.cutting import shapes_between_children, without_weights
from hf_flashpipe.pipeline.profiling.chunk import ChunkProfiler, update_ms_per_byte
from hf_flashpipe.planner.profile import Profile


def profile_sequential(model: nn.Sequential, example: Tensor, device: torch.device) -> Profile:
    """On this rank's device. `example` is one micro-batch's input."""
    shapes = list(shapes_between_children(without_weights(model), example.shape, example.dtype).values())
    layers = []
    with private_randomness(0, device), torch.enable_grad():
        update_rate = update_ms_per_byte(sum(parameter.nbytes for parameter in model.parameters()), device)
        for index, (name, child) in enumerate(zip(child_names(model), model, strict=True)):
            # The second child keeps the chunk from being the last, which would run a loss.
            alone = nn.Sequential(copy.deepcopy(child).to(device), nn.Identity())
            rows = Rows(example.detach(), example, 1.0, {"0": shapes[index], "1": shapes[index + 1]}, BatchStatistics())
            chunk = SequentialChunk(alone, ["0"], device)
            [layer] = ChunkProfiler(chunk, alone, is_first=index == 0, layers=1).measure([rows])
            layers.append(replace(layer, name=name, update_ms=update_rate * layer.trained))
    return Profile(tuple(layers))
