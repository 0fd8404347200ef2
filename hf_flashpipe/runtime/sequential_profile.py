"""Times each child of an `nn.Sequential`, on a copy, so that its weights and statistics stay as they are."""

import copy

import torch
from torch import Tensor, nn

from hf_flashpipe.planner.profile import Profile, Timing
from hf_flashpipe.runtime.batch_norm import BatchStatistics
from hf_flashpipe.runtime.profiler import time_stage
from hf_flashpipe.runtime.ranks import private_randomness
from hf_flashpipe.runtime.sequential import Rows, SequentialStage, shapes_between_children, without_weights


def profile_sequential(model: nn.Sequential, example: Tensor, device: torch.device) -> Profile:
    """Collective. `example` is one micro-batch's input."""
    shapes = list(shapes_between_children(without_weights(model), example.shape, example.dtype).values())
    timings = []
    with private_randomness(0, device), torch.enable_grad():
        for index, child in enumerate(model):
            # The second child keeps the stage from being the last, which would run a loss.
            alone = nn.Sequential(copy.deepcopy(child).to(device), nn.Identity())
            inputs = example.detach().requires_grad_(example.is_floating_point())
            rows = Rows(inputs, example, 1.0, {"0": shapes[index], "1": shapes[index + 1]}, BatchStatistics())
            stage = SequentialStage(alone.requires_grad_(), ["0"], nn.functional.mse_loss, device)
            timings.append(time_stage(stage, rows, is_first=index == 0))
    return Profile(Timing(0, 0), tuple(timings), Timing(0, 0))
