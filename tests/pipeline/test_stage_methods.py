"""On our own classes a process holds a stage. What concerns the whole model covers all stages, or is refused."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.nn.utils import clip_grad_norm_
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.pipeline.stage.freezing import is_frozen_by_position
from tests.integrations.launch.idioms import SharedStepSize
from tests.pipelines import accelerator_for, with_lora
from tests.ranks import Ranks
from tests.tiny import assert_same_weights, ragged_batch, tiny_model


def clip_at_once(parameters):
    return clip_grad_norm_(parameters, 1.0)  # imported before any model was cut


def clip_in_two_calls(parameters):
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, norm)
    return norm


def trained_beside_the_whole(build, clip=clip_at_once, **plugin):
    accelerator = accelerator_for(**plugin)
    models = accelerator.prepare(build()), build()
    optimizers = [torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01) for model in models]
    optimizers[0] = accelerator.prepare(optimizers[0])

    def step():
        norms = []
        for model, optimizer in zip(models, optimizers, strict=True):
            model(**ragged_batch()).loss.backward()
            norms.append(clip(list(model.parameters())))
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*norms)

    step()
    return accelerator, *models, step


def tied():
    return tiny_model(tie_word_embeddings=True)


def last_layer_alone():
    model = tiny_model().requires_grad_(False)
    model.model.layers[-1].requires_grad_(True)
    return model


def clip_with_torch(build, clip):
    _, stage, whole, _ = trained_beside_the_whole(build, clip)
    assert_same_weights(stage, whole)


@pytest.mark.parametrize("clip", [clip_at_once, clip_in_two_calls])
@pytest.mark.parametrize("build", [tied, last_layer_alone])
def test_torch_s_clipping_goes_by_the_norm_over_all_stages(build, clip, ranks):
    ranks(3).run(clip_with_torch, build, clip)


def keep_the_best(folder, **plugin):
    accelerator, stage, whole, step = trained_beside_the_whole(tied, **plugin)
    best, expected = copy.deepcopy(stage.state_dict()), copy.deepcopy(whole.state_dict())
    torch.testing.assert_close(best, expected)
    step()
    if accelerator.is_main_process:
        torch.save(accelerator.get_state_dict(stage), folder / "last.pt")
        torch.testing.assert_close(torch.load(folder / "last.pt"), whole.state_dict())
    stage.save_pretrained(folder / "best", state_dict=best)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder / "best").state_dict(), expected)
    accelerator.drain()
    stage.load_state_dict(best)
    whole.load_state_dict(expected)
    assert_same_weights(stage, whole)


@pytest.mark.parametrize("plugin", [{}, {"partition": [2.5, 1, 1.5], "tied_weight": "last"}], ids=str)
def test_a_state_dict_is_the_whole_model_s_and_can_be_saved_and_loaded_later(plugin, ranks, tmp_path):
    ranks(3).run(keep_the_best, tmp_path, **plugin)


def save_adapters(folder):
    accelerator, stage, whole, step = trained_beside_the_whole(with_lora)
    best, expected = copy.deepcopy(stage.state_dict()), copy.deepcopy(get_peft_model_state_dict(whole))
    own = {name: parameter.detach().clone() for name, parameter in stage.named_parameters() if "lora_" in name}
    if accelerator.is_main_process:
        save_file(get_peft_model_state_dict(stage), folder / "adapter_model.safetensors")
        stage.save_pretrained(folder / "copies", state_dict=own)
    step()
    stage.save_pretrained(folder / "best", state_dict=best)
    for name in (".", "copies", "best"):
        torch.testing.assert_close(load_file(folder / name / "adapter_model.safetensors"), expected)
    with pytest.raises(FlashPipeError, match="only a part of the model"):
        stage.save_pretrained(folder / "stale", state_dict=own)

    if accelerator.is_main_process:
        stage.merge_and_unload().save_pretrained(folder / "merged")
    accelerator.wait_for_everyone()
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
    torch.testing.assert_close(merged.state_dict(), whole.merge_and_unload().state_dict())


def test_adapters_are_saved_and_merged_whole_from_the_first_process(ranks, tmp_path):
    ranks(2).run(save_adapters, tmp_path)


def use_transformers_own_adapters(source, folder):
    accelerator = accelerator_for()
    stage, again = (accelerator.load_model(source) for _ in range(2))
    stage.add_adapter(LoraConfig(r=2, init_lora_weights=False))
    accelerator.prepare(stage).save_pretrained(folder)
    again.load_adapter(str(folder))
    whole = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), folder)
    with torch.no_grad():
        for model in (stage, accelerator.prepare(again)):
            torch.testing.assert_close(model(**ragged_batch()).loss, whole(**ragged_batch()).loss)


def test_transformers_own_adapters_are_saved_and_loaded(ranks, checkpoints, tmp_path):
    ranks(2).run(use_transformers_own_adapters, checkpoints[False], tmp_path)


def mistakes():
    accelerator = accelerator_for()
    stage = accelerator.prepare(tiny_model())
    with pytest.raises(FlashPipeError, match="SharedStepSize works out each update from all the gradients"):
        accelerator.prepare(SharedStepSize(stage.parameters()))
    for go_on in (accelerator.wait_for_everyone, dist.barrier, lambda: stage(**ragged_batch())):
        if accelerator.is_main_process:
            with pytest.raises(FlashPipeError, match="reached by only some processes"), torch.no_grad():
                stage(**ragged_batch())
        go_on()


def test_a_lone_evaluation_and_a_shared_step_size_are_refused(ranks):
    ranks(2).run(mistakes)


def fail_inside_generate():
    stage = accelerator_for().prepare(tiny_model())
    if dist.get_rank() == 0:
        ModelChunk.infer = mock.Mock(side_effect=ValueError("a bad layer"))
    stage.generate(torch.tensor([[1, 9]]), max_new_tokens=2)


def test_an_error_inside_a_stage_ends_generate():
    with Ranks(2, timeout=30) as fresh, pytest.raises(pytest.fail.Exception, match="A stage failed in generate"):
        fresh.run(fail_inside_generate)


def freeze_a_slice(choose):
    stage = accelerator_for().prepare(tiny_model())
    for parameter in choose(list(stage.parameters())):
        parameter.requires_grad_(False)
    with pytest.raises(FlashPipeError, match="Freeze by name"):
        stage(**ragged_batch())


def first_twelve(parameters):
    return parameters[:12]


def all_but_the_last_five(parameters):
    return parameters[:-5]


def second_half(parameters):
    return parameters[len(parameters) // 2 :]


@pytest.mark.parametrize("choose", [first_twelve, all_but_the_last_five, second_half])
def test_freezing_a_slice_of_a_stage_s_parameters_is_refused(choose, ranks):
    ranks(2).run(freeze_a_slice, choose)


@pytest.mark.parametrize(
    ("layers", "frozen"),
    [
        pytest.param([[0, 1, 2, 3], [4, 5, 6, 7]], {"embed"}, id="a tied embedding"),
        pytest.param([[0, 1, 2, 3], [4, 5, 6, 7]], {"embed", 0, 1, 2, 4, 5, 6, 7}, id="all but one layer"),
        pytest.param([[0, 1, 2, 3], [4, 5, 6, 7]], {"embed", 0, 2, 4, 6}, id="every other layer"),
        pytest.param([[0, 1, 6, 7], [2, 3, 4, 5]], {"embed", 0, 1, 2, 3}, id="the lower half of a V"),
    ],
)
def test_freezing_by_name_is_not_taken_for_a_slice(layers, frozen):
    stages = [
        {"embed.weight": "embed" not in frozen} | {f"layers.{layer}.weight": layer not in frozen for layer in own}
        for own in layers
    ]
    assert not is_frozen_by_position(stages)


def share_a_weight():
    model = tiny_model()
    model.model.layers[-1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    with pytest.raises(FlashPipeError, match=r"layers.0.mlp.up_proj.weight and .* are one trained weight"):
        accelerator_for().prepare(model)


def test_a_trained_weight_that_layers_share_is_refused(ranks):
    ranks(2).run(share_a_weight)
