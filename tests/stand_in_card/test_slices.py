"""Slices through the Triton kernels, on two ranks with a stand-in card each."""

import os
from unittest import mock

import pytest
import torch

from hf_flashpipe.models.objectives.preferences import DPO
from hf_flashpipe.models.objectives.sequences import SequenceObjective
from tests.pipeline.test_slices import FAMILIES, in_slices, stage_and_whole
from tests.pipelines import accelerator_for
from tests.stand_in_card.test_features import on_card
from tests.tiny import assert_same_gradients, ragged_batch

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "gemma2": SMALL | {"sliding_window": 8},
    "qwen3_5_text": SMALL | FAMILIES["qwen3_5_text"] | {"layer_types": ["linear_attention", "full_attention"]},
}


def loss_of(model, kind, batch):
    if kind == "labels":
        return model(**batch).loss
    if kind == "pair" and hasattr(model, "flashpipe_pipeline"):
        return model(**batch, objective=SequenceObjective(DPO(), DPO.data(torch.zeros(2), torch.ones(2)))).loss
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)
    return -torch.nn.functional.logsigmoid(0.1 * (losses[1] - losses[0]))


def sliced_step(family, kind, **plugin):
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=20, **plugin), family, **CONFIGS[family])
    batch = ragged_batch((50, 18), unlabelled=())
    batch["labels"][:, :-4] = -100  # so that the two rows' sums are near each other
    with in_slices(20), mock.patch.dict(os.environ, FLASHPIPE_BACKEND="triton"):
        loss_of(stage, kind, on_card(batch)).backward()
    loss_of(whole.cuda(), kind, on_card(batch)).backward()
    assert_same_gradients(stage, whole)


@pytest.mark.parametrize(
    ("family", "kind", "recompute"),
    [("gemma2", "pair", "stage"), ("gemma2", "logits", "selective"), ("qwen3_5_text", "labels", "layer")],
)
def test_a_step_in_slices_matches_the_unsplit_model_and_never_waits(family, kind, recompute, cards):
    cards.run(sliced_step, family, kind, recompute=recompute)
