from unittest import mock

import pytest
import torch

from hf_flashpipe.models.chunk import ModelChunk
from tests.pipelines import accelerator_for
from tests.tiny import ragged_batch, tiny_model

FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def message_in_a_step(recompute):
    stage = accelerator_for(recompute=recompute, device_memory=2**30).prepare(tiny_model())
    with mock.patch.object(ModelChunk, "forward", side_effect=FULL), pytest.raises(torch.OutOfMemoryError) as caught:
        stage(**ragged_batch())
    return str(caught.value)


@pytest.mark.parametrize(
    ("recompute", "fix"),
    [
        ("selective", 'Set flashpipe.recompute to "auto"'),
        ("auto", "Set flashpipe.device_memory to 913_000_000"),
        ("layer", "Raise flashpipe.num_microbatches"),
    ],
)
def test_the_error_gives_the_plan_s_figure_and_the_setting_to_change(recompute, fix, ranks):
    [message] = ranks(1).run(message_in_a_step, recompute)
    assert "The plan expected a peak of " in message and " of 1.00 GiB" in message
    assert fix in message and str(FULL) in message


def message_in_the_optimizer():
    accelerator = accelerator_for()
    stage = accelerator.prepare(tiny_model())
    optimizer = accelerator.prepare(accelerator.prepare(torch.optim.AdamW(stage.parameters())))
    torch.optim.lr_scheduler.LinearLR(optimizer.optimizer)  # which wraps `step` in its turn
    accelerator.backward(stage(**ragged_batch()).loss)
    with mock.patch.object(torch, "zeros_like", side_effect=FULL), pytest.raises(torch.OutOfMemoryError) as caught:
        optimizer.step()
    return str(caught.value)


def test_so_does_one_in_the_optimizer_s_first_step(ranks):
    [message] = ranks(1).run(message_in_the_optimizer)
    assert message.count("The plan expected a peak") == 1 and "use a fused optimizer" in message
