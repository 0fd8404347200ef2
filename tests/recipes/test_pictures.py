"""Recipes on pictures. The oracle is the result as its card loads it, on what its own processor gives."""

import math

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoProcessor

from tests.commands.test_chat import talk
from tests.data.pictured import COLOURS, save_seeing_model, turns, write_rows
from tests.recipes.runs import loaded_as_the_card_says, read_lines, run_on

ROWS = [{"messages": turns("Hue?", colour), "images": [f"{colour}.png"]} for colour in COLOURS]
LORA = "lora.r=4", "lora.target_modules=all-linear", "training.bf16=false"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("model"))


def train(ranks, folder, model, rows, *overrides):
    (pictures := folder / "pictures").mkdir(exist_ok=True)
    data = write_rows(pictures, rows)
    return run_on(ranks(2), folder, model, f"data.train={data}", f"data.eval={data}", *overrides)


def encoded(out, colour, answer=""):
    image = Image.open(out.parent / "pictures" / f"{colour}.png")
    text = f"u:<image>Hue?</s>a:{answer}"
    return AutoProcessor.from_pretrained(out)(text=text, images=[image], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def held_out_loss(out):
    result, total = loaded_as_the_card_says(out).eval(), 0.0
    for colour in COLOURS:
        inputs = encoded(out, colour, f"{colour}</s>")
        (labels := inputs["input_ids"].clone())[:, : -len(colour) - 1] = -100
        total += float(result(**inputs, labels=labels).loss) * (len(colour) + 1)
    return total / sum(len(colour) + 1 for colour in COLOURS)


@pytest.mark.parametrize(("adapters", "trains_tower"), [((), False), (LORA, False), ((), True), (LORA, True)])
@pytest.mark.sample(2)
def test_a_result_has_the_logged_loss_and_its_tower_is_frozen_by_default(
    adapters, trains_tower, model, ranks, tmp_path
):
    settings = f"train_tower={trains_tower}", "data.image_options={do_image_splitting: true}", "training.save_steps=2"
    out = train(ranks, tmp_path, model, ROWS, *adapters, *settings)
    first, *_, last = (line["eval_loss"] for line in read_lines(out / "eval_metrics.jsonl"))
    assert held_out_loss(out) == pytest.approx(last, rel=1e-5) and last < first
    before, after = load_file(model / "model.safetensors"), {}
    for path in out.glob("*.safetensors"):
        after |= load_file(path)
    changed = [name for name in after if name not in before or not torch.equal(before[name], after[name])]
    assert (
        any("vision_model" in name for name in changed) == any("connector" in name for name in changed) == trains_tower
    )


def test_prompts_and_the_chat_take_pictures(model, ranks, tmp_path, capsys):
    prompts = f"prompts=[{{text: 'Hue?', images: [{tmp_path}/pictures/blue.png]}}]", "max_new_tokens=5"
    out = train(ranks, tmp_path, model, ROWS, *LORA, *prompts, "flashpipe.partition=profile")
    inputs = encoded(out, "blue")
    generated = loaded_as_the_card_says(out).generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
    answer, card = (
        AutoProcessor.from_pretrained(out).decode(generated, skip_special_tokens=True),
        (out / "README.md").read_text(),
    )
    assert "[blue.png] Hue?" in card and repr(answer) in card and str(tmp_path) not in card
    lines = f"/image gone.png\n/image '{tmp_path}/pictures/blue.png'\nHue?\n"
    assert talk(lines, out) == ranks(2).run(talk, lines, out)[0] == f"{answer}\n"
    assert "there is no file" in capsys.readouterr().err


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.sample(1)
def test_rows_that_differ_only_in_their_picture_have_references_of_their_own(objective, model, ranks, tmp_path):
    answers = {"chosen": "yes", "rejected": "no"} if objective == "dpo" else {"completion": "yes", "label": True}
    rows = [{"prompt": "Red?", "image": f"{colour}.png"} | answers for colour in COLOURS]
    out = train(ranks, tmp_path, model, rows, f"objective={objective}", "training.max_steps=1", "training.save_steps=1")
    [line] = read_lines(out / "metrics.jsonl")
    assert line["loss"] == pytest.approx(math.log(2) if objective == "dpo" else 0.5, abs=1e-6)
    assert len(load_file(out / "checkpoint-1" / "reference.safetensors")["keys"]) >= len(COLOURS)
