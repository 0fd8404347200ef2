"""The unsplit model under eager attention is the oracle."""

import json
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlavaConfig

from hf_flashpipe import FlashPipeError
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.models.batches import documents_of
from hf_flashpipe.models.exactness.check import find_family
from hf_flashpipe.models.pictures.pixels import Pixels
from hf_flashpipe.pipeline.profiling.model import ModelProfiler
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.slices import Chain
from tests.models.exactness.architectures import assert_same_gradients, assert_same_step
from tests.models.pictures.seeing import FAMILIES, PICTURE, ROWS, picture_batch, tiny_seeing
from tests.pipelines import accelerator_for
from tests.stand_in_card.faults import allow_waits
from tests.tiny import accepted, tiny_model


def without_labels(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def every_kind_of_call(family, plugin):
    stage, whole = accelerator_for(num_microbatches=3, **plugin).prepare(tiny_seeing(family)), tiny_seeing(family)
    assert_same_step(stage, whole, picture_batch(family))
    assert own_rank() or any(p.grad.any() for name, p in stage.named_parameters() if "patch_" in name)
    assert_same_step(stage, whole, picture_batch(family, side="left"), reads_logits=True)
    assert_same_step(stage, whole, picture_batch(family, [[7], [4]]))
    prompts, options = without_labels(picture_batch(family, side="left")), {"max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": [PICTURE]}
    torch.testing.assert_close(*(model.eval().generate(**prompts, **options).logits for model in (stage, whole)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(4)
def test_steps_logits_and_generation_are_the_unsplit_model_s(family, ranks):
    ranks(2).run(every_kind_of_call, family, {"partition": [1, 3] if family == "gemma4" else [1.5, 2.5]})


@pytest.mark.parametrize("family", FAMILIES[::-1])
@pytest.mark.sample(2)
def test_they_are_so_in_slices(family, ranks):
    ranks(2).run(every_kind_of_call, family, {"slice_tokens": 5, "recompute": "stage"})


@pytest.mark.parametrize(
    "plugin", [{"schedule": "zero_bubble_v"}, {"schedule": "interleaved", "recompute": "layer"}], ids=str
)
@pytest.mark.exhaustive
def test_they_are_so_with_several_chunks_on_a_rank(plugin, ranks):
    ranks(2).run(every_kind_of_call, "qwen3_vl", plugin)


def searching_beams():
    stage, whole = accelerator_for().prepare(tiny_seeing("qwen3_vl")), tiny_seeing("qwen3_vl")
    prompts = without_labels(picture_batch("qwen3_vl", ROWS[1:3], seed=own_rank(), side="left"))
    for options in ({"num_beams": 2}, {"use_cache": False}):
        options |= {"max_new_tokens": 3, "suppress_tokens": [PICTURE]}
        assert torch.equal(*(model.eval().generate(**prompts, **options) for model in (stage, whole)))


def test_each_rank_may_generate_from_pictures_of_its_own(ranks):
    ranks(2).run(searching_beams)


def on_two_pipelines():
    """The second has text alone. Returns how many pictures' pixels this rank was sent."""
    accelerator = accelerator_for(num_stages=2)
    stage, whole = accelerator.prepare(tiny_seeing("mistral3")), tiny_seeing("mistral3")
    batches = [picture_batch("mistral3"), picture_batch("mistral3", [[8], [6]])]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    sum(whole(**batch).loss * count / sum(counts) for batch, count in zip(batches, counts, strict=True)).backward()
    with mock.patch.object(Pixels, "arguments", autospec=True, side_effect=Pixels.arguments) as taken:
        stage(**batches[own_rank() % 2]).loss.backward()
    assert_same_gradients(stage, whole)
    stage.zero_grad()
    stage(**batches[1]).loss.backward()
    assert all(weight.grad is None for name, weight in stage.named_parameters() if "vision_tower" in name)
    return sum(len(call.args[1]) for call in taken.call_args_list)


def test_pixels_go_to_the_first_stage_only_and_text_gives_the_tower_no_gradient(ranks):
    assert ranks(4).run(on_two_pipelines) == [5, 5, 0, 0]


def with_adapters_on_the_tower():
    def adapted():
        model = tiny_seeing("idefics3")
        config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["connector"], init_lora_weights=False)
        return get_peft_model(model, config)

    accelerator = accelerator_for(partition="profile")
    accelerator.cutter.workload = Workload(5, 12, pictures=1.0)
    stage, whole = accelerator.prepare(adapted()), adapted()
    assert_same_step(stage, whole, picture_batch("idefics3"))
    return [name for name, weight in stage.named_parameters() if weight.grad is not None and "text_model" not in name]


def test_the_tower_takes_adapters_and_the_projector_trains_as_the_user_has_them(ranks):
    first, second = ranks(2).run(with_adapters_on_the_tower)
    assert len(first) == 5 and not second


def step_on_a_card(family, plugin):
    stage, whole = accelerator_for(num_microbatches=2, **plugin).prepare(tiny_seeing(family)), tiny_seeing(family)
    batch = picture_batch(family, ROWS[:3])
    (loss := stage(**{name: value.cuda() for name, value in batch.items()}).loss).backward()
    torch.testing.assert_close(loss.cpu(), whole(**batch).loss)
    prompts = {name: value.cuda() for name, value in without_labels(picture_batch(family, ROWS[1:2])).items()}
    assert stage.generate(**prompts, max_new_tokens=2, suppress_tokens=[PICTURE]).is_cuda
    if own_rank() == 0:
        allow_waits()  # of the tower's own code


@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl", "idefics3"])
@pytest.mark.sample(1)
def test_pictures_train_on_a_card(family, cards):
    cards.run(step_on_a_card, family, {})


def test_no_slice_splits_a_picture():
    model = accepted(tiny_seeing("gemma3"))
    documents = documents_of(model, picture_batch("gemma3", [[2, (2, 2), 1, (2, 2), (2, 2), 6]]))
    assert documents.keeping_pictures_whole(Chain([0], (4, 4, 4, 4, 5))).sizes == (2, 5, 9, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_values_videos": torch.ones(4, 96)}, r"no video \(pixel_values_videos\)"),
        ({"input_features": torch.ones(1, 8)}, r"no sound \(input_features\)"),
        ({"mm_token_type_ids": None}, "has pictures, but no mm_token_type_ids"),
        ({"image_grid_thw": torch.tensor([[1, 2, 2]])}, "pixel_values has 64 entries, but .* need 4"),
        ({"input_ids": torch.full((5, 27), 3)}, "5 pictures or tiles don't match its 0 picture tokens"),
    ],
)
def test_a_batch_that_is_not_as_a_processor_gives_it_is_refused(change, message):
    with pytest.raises(FlashPipeError, match=message):
        documents_of(accepted(tiny_seeing("qwen2_5_vl")), picture_batch("qwen2_5_vl") | change)


def test_a_model_without_a_tower_refuses_pictures():
    with pytest.raises(FlashPipeError, match="LlamaForCausalLM has no vision tower"):
        documents_of(accepted(tiny_model()), picture_batch("llava"))


def test_a_model_that_uses_its_pictures_in_an_unknown_way_trains_on_text_alone():
    stock = type(tiny_seeing("llava"))

    class Brightened(stock):
        def forward(self, pixel_values=None, **inputs):
            return super().forward(pixel_values=None if pixel_values is None else pixel_values + 1, **inputs)

    family = find_family(Brightened, tiny_seeing("llava").config)
    assert family.sight is None and "pictures would not be exact" in family.picture_fault
    assert family.unused_modules == ("model.vision_tower", "model.multi_modal_projector")


def test_the_profile_counts_the_tower_by_the_pictures():
    model = accepted(tiny_seeing("llava"))
    none, one, three = (
        ModelProfiler(model, Workload(2, 16, pictures=count), torch.device("cpu")).measure().embedding[0]
        for count in (0.0, 1.0, 3.0)
    )
    assert (none.forward_ms, none.trained, none.saved) == (0, 0, 0)
    assert one.backward_ms > 0 and one.trained == none.parameter_bytes and three.saved == 3 * one.saved > 0


def layers_on_the_first_stage(folder, capsys, *flags):
    run_plan([str(folder), "--workers=2", "--num_stages=2", "--device=a100-80gb", "--lora", "--json", *flags])
    return sum(".layers." in name for name in json.loads(capsys.readouterr().out)["stages"][0]["modules"])


def test_the_planner_gives_the_tower_a_stage_s_share(tmp_path, capsys):
    LlavaConfig(text_config={"num_hidden_layers": 8}).save_pretrained(tmp_path)
    assert layers_on_the_first_stage(tmp_path, capsys, "--pictures=3", "--train_tower") < layers_on_the_first_stage(
        tmp_path, capsys
    )
