"""`recompute: selective` changes no gradient, repeats no product, and keeps little."""

import contextlib
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_flashpipe.models.layer_kernels.liger import TESTED_TYPES
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.observers import Operators, PeakBytes
from tests.pipelines import accelerator_for, assert_same_step
from tests.tiny import assert_same_gradients, ragged_batch, tiny_model

ALL_LINEAR = {"target_modules": "all-linear"}


def model_with(lora, family="llama", dtype=torch.float32, **config):
    model = tiny_model(family, **config).to(dtype)
    return model if lora is None else get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **lora))


def selective_steps(cases):
    for family, lora, schedule in cases:
        accelerator = accelerator_for(recompute="selective", schedule=schedule, num_microbatches=3)
        assert_same_step(accelerator.prepare(model_with(lora, family)), model_with(lora, family), ragged_batch())


def test_every_family_gets_the_unsplit_model_s_gradients(ranks):
    ranks(2).run(selective_steps, [(family, lora, "1f1b") for family in TESTED_TYPES for lora in (None, ALL_LINEAR)])


@pytest.mark.exhaustive
def test_so_does_every_schedule_that_flushes_and_every_kind_of_adapter(ranks):
    adapters = (None, ALL_LINEAR, {"target_modules": ["v_proj"]}, {**ALL_LINEAR, "use_dora": True})
    schedules = [name for name, schedule in SCHEDULES.items() if schedule.flushes]
    ranks(2).run(selective_steps, [("llama", lora, schedule) for schedule in schedules for lora in adapters])


def gradients_under_dropout():
    models = []
    for recompute in ("none", "selective"):
        model = model_with({**ALL_LINEAR, "lora_dropout": 0.3}, attention_dropout=0.3)
        models.append(accelerator_for(recompute=recompute, num_microbatches=2).prepare(model).train())
        models[-1](**ragged_batch()).loss.backward()
    assert_same_gradients(*models, tolerance=0)


def test_dropout_is_replayed(ranks):
    ranks(2).run(gradients_under_dropout)


def products_attentions_and_activations(lora, recompute):
    stage = accelerator_for(recompute=recompute, num_microbatches=1).prepare(model_with(lora))
    with Operators() as seen:
        stage(**ragged_batch())
    return sum(seen.counts[name] for name in ("mm", "addmm", "addmm_")), seen.counts["attention"], seen.counts["silu"]


@pytest.mark.parametrize("lora", [None, ALL_LINEAR, {"target_modules": ["v_proj"]}], ids=str)
def test_only_the_cheap_operators_run_again(lora, ranks):
    [kept], [selective] = (ranks(1).run(products_attentions_and_activations, lora, m) for m in ("none", "selective"))
    assert selective == (kept[0], kept[1], 2 * kept[2]) and all(kept)


LIKE_LLAMA_3 = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 32, "num_key_value_heads": 1}


def kept_bytes(forward, autocast):
    with PeakBytes() as memory, torch.autocast("cpu") if autocast else contextlib.nullcontext():
        output = forward()
        gc.collect()
        held = sum(memory.alive.values())
    return held - output.nbytes


def share_of_peft_s_bytes(dtype, autocast):
    """For each further token, so that what a layer keeps whatever its length doesn't count."""

    def per_token(model, embed):
        def forward(tokens):
            return (
                type(model)
                .forward(model, inputs_embeds=embed.expand(1, tokens, -1).clone(), use_cache=False)
                .last_hidden_state
            )

        short, long = (kept_bytes(lambda: forward(tokens), autocast) for tokens in (8, 24))  # noqa: B023
        return long - short

    stock, ours = (model_with(ALL_LINEAR, dtype=dtype, attention="sdpa", **LIKE_LLAMA_3) for _ in range(2))
    pipeline = Pipeline.of(accelerator_for(recompute="selective").prepare(ours))
    pipeline.model(**ragged_batch((4,)))  # which decides what the layers recompute
    embed = torch.randn(1, 1, 128, dtype=dtype, requires_grad=True)
    return per_token(pipeline.model.model, embed) / per_token(stock.get_base_model().model, embed)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False)]
)
def test_with_fused_lora_it_keeps_at_most_six_tenths_of_peft_s_bytes(dtype, autocast, ranks):
    [share] = ranks(1).run(share_of_peft_s_bytes, dtype, autocast)
    assert 0.3 < share <= 0.6
