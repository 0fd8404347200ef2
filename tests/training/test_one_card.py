"""Two stages that share one GPU, joined by gloo through the host. Without a GPU the same calls run on the CPU."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.ranks import Ranks
from tests.tiny import ragged_batch, relative_error
from tests.training.pipelines import accelerator_for, assert_same_step


def steps_on_a_shared_card(source, target):
    torch.distributed.init_process_group("gloo")  # NCCL refuses two ranks on one card
    for recompute in ("none", "layer", "stage"):
        accelerator = accelerator_for(partition="profile", num_microbatches=3, recompute=recompute)
        assert accelerator.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
        stage = accelerator.prepare(accelerator.load_model(source))
        whole = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager").to(accelerator.device)
        batch = {name: values.to(accelerator.device) for name, values in ragged_batch().items()}
        assert_same_step(stage, whole, batch)

    norm = accelerator.clip_grad_norm_(stage.parameters(), 1.0)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0))
    with torch.autocast(accelerator.device.type, torch.bfloat16):
        loss = stage(**batch).loss
    loss.backward()
    assert 0 < relative_error(loss, whole(**batch).loss) < 2**-8

    accelerator.save_model(stage, target)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(target).state_dict(), whole.cpu().state_dict())


@pytest.mark.timeout(300)
def test_two_stages_on_one_card_match_the_unsplit_model(checkpoints, tmp_path):
    with Ranks(2, gpus=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0], timeout=240) as ranks:
        ranks.run(steps_on_a_shared_card, checkpoints[True], tmp_path)
