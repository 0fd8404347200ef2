from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_flashpipe import FlashPipeError
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.schedules.catalogue import SCHEDULES
from scripts import planned_card

CONFIGS = Path(__file__).parents[2] / "configs"
HARDWARE = {
    "gpt-oss-120b-qlora-4x24gb.yaml": (4, "--device rtx-4090"),
    "qwen3-30b-a3b-qlora-2x24gb.yaml": (2, "--device rtx-4090"),
    "llama-3-8b-lora-2x24gb.yaml": (2, "--device rtx-4090"),
    "llama-3.1-8b-lora-128k-4x24gb.yaml": (4, "--device rtx-4090"),
    "llama-3-8b-qlora-2x12gb.yaml": (2, "--device rtx-3060"),
    "llama-3-70b-qlora-4x24gb.yaml": (4, "--device rtx-4090"),
    "llama-3-8b-full-4x24gb.yaml": (4, "--device rtx-4090"),
    "llama-3-8b-full-4x80gb.yaml": (4, "--device a100-80gb"),
    "llama-3-8b-full-8x40gb.yaml": (8, "--device a100-40gb"),
    "llama-3-8b-full-2-nodes.yaml": (8, "--device a100-40gb --workers_per_node 4 --node_link ethernet-25g"),
}


@pytest.mark.parametrize(
    "path", sorted(set(CONFIGS.glob("llama-3*.yaml")) | set(CONFIGS.glob("*gb.yaml"))), ids=lambda path: path.name
)
@pytest.mark.sample(1)
def test_the_planner_confirms_that_each_large_recipe_fits_its_cards(path):
    cards, flags = HARDWARE[path.name]
    plan = planned_card.plan_recipe(Recipe.from_file(path), flags.split())
    assert Recipe.from_file(path).training["optim"] in ("adamw_torch_fused", "adamw_8bit")  # with no temporaries
    assert sum(stage.replicas for stage in plan.stages) == cards * (
        1 if SCHEDULES[plan.schedule].shape == "straight" else 2
    )
    assert all(0 < stage.peak_bytes <= stage.device_bytes for stage in plan.stages)


def test_the_lora_recipe_would_not_fit_without_lora():
    with pytest.raises(FlashPipeError, match="LoRA"):
        recipe = Recipe.from_file(CONFIGS / "llama-3-8b-lora-2x24gb.yaml", ["lora=null"])
        planned_card.plan_recipe(recipe, ["--device", "rtx-4090"])


def test_a_planned_card_says_so_and_shows_no_loss(tmp_path):
    planned_card.main([str(CONFIGS / "llama-3-8b-lora-2x24gb.yaml"), str(tmp_path), "--device", "rtx-4090"])
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "meta-llama/Meta-Llama-3-8B" and card.data.base_model_relation == "adapter"
    assert "All figures are planned" in card.text and "## Plan" in card.text and "## Loss" not in card.text
