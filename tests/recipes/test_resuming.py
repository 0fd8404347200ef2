"""A run that goes on from a checkpoint says what changed, and destroys nothing on the way."""

import shutil
import warnings

import pytest
from huggingface_hub import ModelCard

from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.recipes.finetune import finetune
from tests.data.marked import pair, write_jsonl
from tests.recipes.runs import read_lines, recipe_in, run_on
from tests.recipes.test_results import refusal
from tests.tiny import tiny_model, tiny_tokenizer

RUN = ("lora.r=4", "training.save_steps=1", "training.lr_scheduler_type=constant")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(out):
    return [folder.name for folder in Series(out).sequences()]


@pytest.fixture(scope="module")
def finished(ranks, checkpoints, tmp_path_factory):
    return run_on(ranks(2), tmp_path_factory.mktemp("finished"), checkpoints[True], *RUN)


@pytest.fixture
def out(finished, tmp_path):
    """With checkpoints 1 to 4."""
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def resumed(out, checkpoints):
    def recipe(*overrides, checkpoint="checkpoint-2"):
        overrides = *RUN, f"training.resume_from_checkpoint={out / checkpoint}", *overrides
        return recipe_in(out.parent, checkpoints[True], f"flashpipe.partition={out / 'plan.json'}", *overrides)

    return recipe


def warnings_of(recipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        finetune(recipe)
    return [str(warning.message) for warning in caught if "changed from" in str(warning.message)]


def test_a_mistyped_checkpoint_changes_nothing(out, resumed, ranks):
    before = contents(out)
    for message in ranks(2).run(refusal, resumed("overwrite=true", checkpoint="checkpont-4")):
        assert "There is no checkpoint" in message
    assert contents(out) == before


def test_after_going_back_rotation_keeps_the_new_checkpoints(out, resumed, ranks):
    overrides = "training.max_steps=3", "training.save_total_limit=2"
    ranks(2).run(finetune, resumed(*overrides, checkpoint="checkpoint-1"))
    assert names(out) == ["checkpoint-2", "checkpoint-3"]


def test_a_folder_has_one_run_at_a_time(out, resumed, ranks):
    with holding(out):
        before = contents(out)
        assert all("Another run is writing" in text for text in ranks(2).run(refusal, resumed("overwrite=true")))
        assert contents(out) == before


def test_new_settings_are_named_and_the_card_gives_them(out, resumed, ranks):
    assert ranks(2).run(warnings_of, resumed()) == [[], []]
    [warning], [] = ranks(2).run(warnings_of, resumed("training.learning_rate=0.5", "training.weight_decay=0.3"))
    assert [line["learning_rate"] for line in read_lines(out / "metrics.jsonl")] == [0.02, 0.02, 0.5, 0.5]
    card = ModelCard.load(out / "README.md").text
    for change in ("learning_rate changed from 0.02 to 0.5", "weight_decay changed from 0.0 to 0.3"):
        assert change in warning and f"After step 2, {change}." in card


@pytest.mark.parametrize(
    ("kind", "change"),
    [("data", "data changed from rows.jsonl"), ("model", "model changed from"), ("lora", "alpha changed from 8 to 80")],
)
@pytest.mark.sample(1)
def test_another_source_is_refused_unless_it_is_meant(kind, change, out, resumed, ranks, tmp_path):
    tiny_model(seed=1, tie_word_embeddings=True).save_pretrained(other := tmp_path / "other")
    tiny_tokenizer().save_pretrained(other)
    data = write_jsonl(other, *(pair(f"say {digit}", "fine") for digit in range(8)))
    override, before = {"data": f"data.train={data}", "model": f"model={other}"}.get(kind), contents(out)
    override = override or "lora.lora_alpha=80"
    for message in ranks(2).run(refusal, resumed(override)):
        assert change in message and f"flashpipe.resume_despite to [{kind}]" in message
    assert contents(out) == before
    ranks(2).run(finetune, resumed(override, f"flashpipe.resume_despite=[{kind}]"))
    assert change in ModelCard.load(out / "README.md").text


def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint(ranks, checkpoints, tmp_path):
    overrides = "training.learning_rate=1e30", "training.max_steps=9", "training.save_total_limit=1"
    recipe = recipe_in(tmp_path, checkpoints[True], "training.save_steps=1", *overrides)
    for message in ranks(2).run(refusal, recipe):
        assert "not been finite for 3 update(s) in a row, first at step 2, in model.layers.0.self_attn" in message
    assert all(line["loss"] != 0 for line in read_lines(tmp_path / "out/metrics.jsonl"))
    assert names(tmp_path / "out")[0] == "checkpoint-1" and not (tmp_path / "out/config.json").exists()


def test_the_card_names_the_step_of_the_best_model(ranks, checkpoints, tmp_path):
    best = ("load_best_model_at_end=true", "greater_is_better=true", "metric_for_best_model=loss")
    overrides = (f"training.{setting}" for setting in (*best, "eval_strategy=steps", "eval_steps=2", "save_steps=2"))
    out = run_on(ranks(2), tmp_path, checkpoints[True], "training.eval_on_start=false", *overrides)
    assert "step 2, the best by loss" in ModelCard.load(out / "README.md").text
