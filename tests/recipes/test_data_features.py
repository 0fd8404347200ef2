import itertools
import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_flashpipe import FlashPipeError, FlashPipeTrainer, cli
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.pipeline.yaml_files import parse_yaml
from hf_flashpipe.recipes.finetune import finetune
from tests.data.marked import pair, write_jsonl
from tests.recipes.runs import loaded_as_the_card_says, read_lines, recipe_in, run_on
from tests.tiny import VOCABULARY, ragged_batch

NEW = [f"<new{number}>" for number in range(3)]


def eval_losses(folder):
    return [line["eval_loss"] for line in read_lines(folder / "eval_metrics.jsonl")]


def test_a_stream_resumes_bit_for_bit_across_its_end(ranks, checkpoints, tmp_path):
    settings = "data.streaming=true", "training.max_steps=5", "training.save_steps=3", "data.eval=null"
    out = run_on(ranks(2), tmp_path, checkpoints[True], *settings)
    expected = AutoModelForCausalLM.from_pretrained(out).state_dict()
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    resume = f"training.resume_from_checkpoint={out / 'checkpoint-3'}"
    run_on(ranks(2), tmp_path, checkpoints[True], *settings, resume)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(pytest.fail.Exception, match="data"):
        run_on(ranks(2), tmp_path, checkpoints[True], *settings, resume, "data.seed=1")


def rows_trained_on(recipe):
    seen, step = [], FlashPipeTrainer.training_step

    def noting(trainer, model, inputs, *args):
        seen.extend(inputs["input_ids"].tolist())
        return step(trainer, model, inputs, *args)

    with mock.patch.object(FlashPipeTrainer, "training_step", noting):
        finetune(recipe)
    return seen


def test_a_stream_keeps_its_place_over_changes_of_the_batch_size(ranks, checkpoints, tmp_path):
    (tmp_path / "new").mkdir()
    data = write_jsonl(tmp_path / "new", *(pair(f"{row:02}", "good" + "!" * (row == 7)) for row in range(40)))
    common = f"data={{train: {data}, streaming: true, max_length: 9}}", "training.save_steps=2"

    def run(steps, size, *more):
        sizes = f"training.max_steps={steps}", f"training.per_device_train_batch_size={size}"
        return ranks(2).run(rows_trained_on, recipe_in(tmp_path, checkpoints[True], *common, *sizes, *more))[0]

    resumed = "training.resume_from_checkpoint=true"
    seen = run(2, 4) + run(4, 2, resumed) + run(6, 3, resumed, "training.gradient_accumulation_steps=2")
    recipe = recipe_in(tmp_path, checkpoints[True], *common)
    stream = recipe.load_data(Pretrained(recipe.model))[0].training_rows(warns=False)
    assert seen == [row["input_ids"] for row in itertools.islice(stream, 24)]
    assert "40 rows were read, of which 1 were cut" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(("tied", "lora"), [(False, True), (True, True), (True, False)], ids=str)
@pytest.mark.sample(1)
def test_added_tokens_are_trained_and_the_result_goes_on_and_merges(tied, lora, ranks, checkpoints, tmp_path):
    (tmp_path / "new").mkdir()
    data = write_jsonl(tmp_path / "new", *(pair(NEW[row % 2], NEW[row % 2 + 1]) for row in range(8)))
    settings = f"data={{train: {data}, eval_fraction: 0.25, added_tokens: {NEW}}}", "training.bf16=false"
    out = run_on(ranks(2), tmp_path, checkpoints[tied], *settings, *["lora.r=2"] * lora)
    ids, model = AutoTokenizer.from_pretrained(out).convert_tokens_to_ids(NEW), loaded_as_the_card_says(out)
    logits = model(input_ids=torch.tensor([[1, ids[0]]])).logits
    assert logits.shape[-1] == ids[-1] + 1 > VOCABULARY and len(set(logits[0, -1, ids].tolist())) == 3
    if not lora:
        return
    assert cli.main(["merge", str(out), str(tmp_path / "merged"), "--max_shard_size", "20KB"]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(**ragged_batch()).logits, model(**ragged_batch()).logits, rtol=1e-4, atol=1e-5)

    further = f"lora.adapter={out}", f"training.output_dir={tmp_path / 'further'}"
    run_on(ranks(2), tmp_path, checkpoints[tied], *settings, *further)
    before, after = eval_losses(tmp_path / "further")
    assert before == pytest.approx(eval_losses(out)[-1], rel=1e-6) and after < before


def test_a_file_s_name_stays_text_in_the_card(ranks, checkpoints, tmp_path):
    name = write_jsonl(tmp_path, pair("a", "b")).rename(tmp_path / "a`<img src=x>`.jsonl")
    settings = f"data={json.dumps({'train': [{'path': str(name), 'rows': 1}]})}", "training.max_steps=1"
    card = (run_on(ranks(2), tmp_path, checkpoints[True], *settings) / "README.md").read_text()
    assert f"Trained on `` {name.name} ``," in card and str(tmp_path) not in card


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.per_device_train_batch_size=1000000000"], "batch_size is 1,000,000,000, which is above the limit"),
        (["flashpipe.num_stages=1000000"], "num_stages is 1,000,000, which is above the limit"),
        (["data.streaming=true", "training.max_steps=-1"], r"Set training\.max_steps"),
        (["lora={adapter: folder, r: 4}"], r"lora\.r is set, but lora\.adapter"),
    ],
    ids=str,
)
def test_a_recipe_is_refused_at_once(overrides, message, tmp_path):
    with pytest.raises(FlashPipeError, match=message):
        recipe_in(tmp_path, "model", *overrides)


def test_yaml_may_use_aliases_up_to_a_limit():
    def nested(depth):
        return "- &0 [x]\n" + "".join(f"- &{n + 1} [{', '.join([f'*{n}'] * 9)}]\n" for n in range(depth))

    assert len(parse_yaml(nested(3), "text")[-1]) == 9
    for text in (nested(30), "&a [*a]", "[" * 5000, "a: " + "b" * 10**6):
        with pytest.raises(FlashPipeError, match=r"limit|recursion"):
            parse_yaml(text, "text")
