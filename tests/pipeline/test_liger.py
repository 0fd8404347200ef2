"""Liger's kernels, in Triton's interpreter."""

from collections import Counter
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainingArguments
from transformers.models.llama import modeling_llama

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.models.layer_kernels.liger import TESTED_TYPES
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import DEVICES
from hf_flashpipe.planner.profile import Workload
from tests.kernels.interpreter import interpreter_fit_for_liger
from tests.kernels.reference import interpreted, needs_triton
from tests.pipeline.test_speed_features import saved_layer
from tests.pipelines import assert_same_step
from tests.ranks import Ranks
from tests.tiny import accepted, assert_same_gradients, ragged_batch, tiny_model


def step_with_liger(source, target):
    """Its backward passes write over their inputs, which a weight gradient that was deferred may still need."""
    whole = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    batch = ragged_batch((4, 3), unlabelled=())
    whole(**batch).loss.backward()
    plugin = FlashPipePlugin(partition="even", recompute="none", schedule="zero_bubble", num_microbatches=2)
    with interpreter_fit_for_liger():
        stage = FlashPipeTrainer(source, TrainingArguments(target, use_liger_kernel=True), flashpipe=plugin).model
        stage(**batch).loss.backward()
    assert_same_gradients(stage, whole)
    assert "liger" in modeling_llama.apply_rotary_pos_emb.__module__
    patched = (name for name, module in stage.named_modules() if "Liger" in module._get_name())
    return Counter(name.rpartition(".")[2] for name in patched)


@needs_triton
@interpreted
def test_liger_takes_over_each_stage_s_layers(checkpoints, tmp_path):
    with Ranks(2) as fresh:  # Liger patches transformers for good
        first, last = fresh.run(step_with_liger, checkpoints[False], tmp_path)
    in_a_layer = ("mlp", "input_layernorm", "post_attention_layernorm")
    assert first == dict.fromkeys(in_a_layer, 3) and last == dict.fromkeys(in_a_layer, 2) | {"norm": 1}


def selective_step_with_liger(target, family, config, profiled, **plugin):
    """It rotates queries and keys in place, over results that a selective checkpoint keeps."""

    def adapted():
        model = tiny_model(family, num_hidden_layers=1, **config)
        return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    whole, batch = adapted(), ragged_batch((4, 3), unlabelled=())
    whole(**batch).loss.backward()
    plugin, args = (
        FlashPipePlugin(partition="even", recompute="selective", **plugin),
        TrainingArguments(target, use_liger_kernel=True),
    )
    with (
        interpreter_fit_for_liger(),
        mock.patch.multiple("hf_flashpipe.pipeline.profiling.chunk", _LEAST_REPEATS=1, _MOST_MS=0),
    ):
        rows = [{"input_ids": [1] * 4}] if profiled else None
        stage = FlashPipeTrainer(adapted(), args, train_dataset=rows, flashpipe=plugin).model
        stage(**batch).loss.backward()
    assert_same_gradients(stage, whole)
    assert {"rope", "rms_norm"} <= set(LayerKernels.of(stage.get_base_model()).liger)
    if profiled:
        method = Method(4, 4, lora_rank=2, layer_kernels="liger")
        estimate = (
            estimate_profile(shape_of(accepted(whole.get_base_model())), method, DEVICES["l40s"], Workload(1, 4))
            .at(4)
            .layers[0]
        )
        return estimate.saved, saved_layer(stage).saved


@needs_triton
@interpreted
@pytest.mark.parametrize(
    ("family", "config", "profiled"),
    [
        ("llama", {"hidden_size": 64, "intermediate_size": 224, "head_dim": 16}, True),
        ("llama", {"hidden_act": "relu"}, False),
        *(pytest.param(family, {}, False, marks=pytest.mark.exhaustive) for family in TESTED_TYPES),
        pytest.param("phi3", {"partial_rotary_factor": 0.5}, False, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@pytest.mark.sample(1)
def test_liger_is_exact_under_selective_recomputation_and_is_what_gets_profiled(family, config, profiled, tmp_path):
    with Ranks(1) as fresh:
        [saved] = fresh.run(selective_step_with_liger, tmp_path, family, config, profiled)
    if profiled:
        assert saved[0] == pytest.approx(saved[1], rel=0.05)


def step_with_an_older_liger(target):
    """Before 0.8.5, its rotation turned the whole head, whatever share of it the model's turns."""

    def turning_the_whole_head(query, key, cos, sin, *_, stock=modeling_llama.apply_rotary_pos_emb, **__):
        return stock(query, key, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))

    model, whole = (tiny_model("phi3", num_hidden_layers=1, partial_rotary_factor=0.5) for _ in range(2))
    args = TrainingArguments(target, use_liger_kernel=True, liger_kernel_config={"rms_norm": False})
    with (
        interpreter_fit_for_liger(),
        mock.patch("liger_kernel.transformers.monkey_patch.liger_rotary_pos_emb", turning_the_whole_head),
    ):
        with pytest.warns(UserWarning, match=r"without Liger's rope, .* gradient of \S+ errs by \d"):
            stage = FlashPipeTrainer(model, args, flashpipe=FlashPipePlugin(partition="even")).model
        assert_same_step(stage, whole, ragged_batch((4, 3), unlabelled=()))
    return LayerKernels.of(stage).names


@needs_triton
@interpreted
def test_a_kernel_that_is_wrong_for_this_model_is_left_out_and_the_others_stay(tmp_path):
    with Ranks(1) as fresh:
        assert fresh.run(step_with_an_older_liger, tmp_path) == [["Liger's swiglu"]]


@needs_triton
def test_liger_s_own_loss_is_refused(tmp_path):
    options = {"use_liger_kernel": True, "liger_kernel_config": {"fused_linear_cross_entropy": True}}
    with pytest.raises(FlashPipeError, match="fuses its own loss"):
        FlashPipeTrainer("never read", TrainingArguments(tmp_path, **options))


@needs_triton
@interpreted
def test_its_rotation_in_place_leaves_the_keys_of_earlier_slices_alone(tmp_path):
    with Ranks(1) as fresh:
        fresh.run(selective_step_with_liger, tmp_path, "llama", {}, profiled=False, slice_tokens=2)
