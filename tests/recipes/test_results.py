import re
import shutil
import time
from unittest import mock
from xml.etree import ElementTree

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import ProgressCallback, TrainerState

from hf_flashpipe import FlashPipeError
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.recipes.answers import ShowAnswers
from hf_flashpipe.recipes.finetune import finetune
from hf_flashpipe.recipes.metrics import MetricsWriter
from hf_flashpipe.recipes.output_folder import leftovers, refuse_to_overwrite
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.loss_curve import draw_losses
from tests.checkpoints.test_resume import weight_bytes
from tests.data.marked import pair, write_jsonl
from tests.recipes.runs import read_lines, recipe_in, run_on


@pytest.mark.parametrize(
    ("present", "overrides", "message"),
    [
        ("notes.txt", [], None),
        ("metrics.jsonl", [], None),  # a run that failed before it saved anything
        ("model.safetensors", [], r"already holds a result \(model.safetensors\).*overwrite=true to replace it\."),
        ("model-00001-of-00002.safetensors", [], "already holds"),
        ("adapter_model.safetensors", [], "already holds"),
        ("README.md", [], "already holds"),
        ("checkpoint-5", [], "resume_from_checkpoint=true"),
        ("model.safetensors", ["overwrite=true"], None),
        ("checkpoint-5", ["training.resume_from_checkpoint=true"], None),
        ("checkpoint-5", ["training.resume_from_checkpoint=out/checkpoint-5"], None),
        ("checkpoint-5", ["training.resume_from_checkpoint=other/checkpoint-5"], "already holds"),
        ("model.safetensors", ["training.resume_from_checkpoint=true"], "already holds"),
        ("model.safetensors", ["overwrite=true", "model=out"], "holds the model that the run starts from"),
        ("checkpoint-5", ["overwrite=true", "model=out/checkpoint-5"], "holds the model that the run starts from"),
    ],
)
def test_a_result_is_replaced_only_if_that_was_asked(present, overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out" / present).mkdir(parents=True)
    recipe = recipe_in(tmp_path, "some/model", *overrides)
    if message is None:
        assert refuse_to_overwrite(tmp_path / "out", recipe) is None
    else:
        with pytest.raises(FlashPipeError, match=message):
            refuse_to_overwrite(tmp_path / "out", recipe)


def test_a_vocabulary_file_is_removed_only_with_an_earlier_result(tmp_path):
    recipe, own = recipe_in(tmp_path, "some/model"), tmp_path / "vocab.json"
    own.touch()
    assert own not in leftovers(tmp_path, recipe)
    (tmp_path / "config.json").touch()
    assert own in leftovers(tmp_path, recipe)


def refusal(recipe):
    with pytest.raises(FlashPipeError) as caught:
        finetune(recipe)
    return str(caught.value)


def test_overwriting_leaves_nothing_that_would_be_loaded_in_place_of_the_new_result(ranks, checkpoints, tmp_path):
    def weights():
        return {
            path.name.split("-")[0]
            for path in out.iterdir()
            if path.name.startswith(("model-", "adapter", "ch", "config"))
        }

    out = run_on(ranks(2), tmp_path, checkpoints[True], "training.save_steps=2")
    before = {path: path.read_bytes() for path in out.iterdir() if path.is_file()}
    assert all("already holds" in text for text in ranks(2).run(refusal, recipe_in(tmp_path, checkpoints[True])))
    assert {path: path.read_bytes() for path in before} == before and weights() == {
        "model",
        "config.json",
        "checkpoint",
    }
    (out / "chat_template.jinja").write_text("of the earlier run")
    run_on(ranks(2), tmp_path, checkpoints[True], "overwrite=true", "lora.r=2")
    assert weights() == {"adapter_config.json", "adapter_model.safetensors"}
    run_on(ranks(2), tmp_path, checkpoints[True], "overwrite=true")
    assert weights() == {"model", "config.json"}


def test_a_lora_run_resumes_in_its_own_folder(ranks, checkpoints, tmp_path):
    settings = checkpoints[True], "lora.r=2", "training.save_steps=2"
    out = run_on(ranks(2), tmp_path, *settings)
    losses, adapter = [line["loss"] for line in read_lines(out / "metrics.jsonl")], out / "adapter_model.safetensors"
    unbroken = adapter.read_bytes()
    adapter.unlink()
    run_on(ranks(2), tmp_path, *settings, f"training.resume_from_checkpoint={out / 'checkpoint-2'}")
    assert [line["loss"] for line in read_lines(out / "metrics.jsonl")] == losses and adapter.read_bytes() == unbroken


def test_a_resumed_run_keeps_the_metrics_up_to_its_checkpoint(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st')
    MetricsWriter(tmp_path, lambda: 0).on_train_begin(None, TrainerState(global_step=2), None)
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": 1}, {"step": 2}]


def timed_with_slow_answers(recipe):
    """Returns the seconds that the progress bar has counted. Each evaluation's answers take an hour."""
    hours, bars, show, advance = [0], [], ShowAnswers.show, ProgressCallback.on_step_end

    def slowly(*args):
        hours[0] += 1
        return show(*args)

    def noting(callback, *args, **kwargs):
        bars.append(callback.training_bar and callback.training_bar.format_dict["elapsed"])
        advance(callback, *args, **kwargs)

    def clock():
        return time.monotonic() + 3600 * hours[0]

    with (
        mock.patch.object(ShowAnswers, "show", slowly),
        mock.patch.object(ProgressCallback, "on_step_end", noting),
        mock.patch("hf_flashpipe.recipes.metrics.time", mock.Mock(perf_counter=clock)),
        mock.patch("tqdm.std.time", clock),
    ):
        finetune(recipe)
    return bars[-1]


def test_an_evaluation_and_its_answers_are_no_part_of_a_step_s_time(ranks, checkpoints, tmp_path):
    settings = "training.max_steps=3", "training.eval_steps=2", "training.disable_tqdm=false"
    on_the_bar, _ = ranks(2).run(timed_with_slow_answers, recipe_in(tmp_path, checkpoints[True], *settings))
    seconds = [line["seconds"] for line in read_lines(tmp_path / "out/metrics.jsonl")]
    assert len(seconds) == 3 and all(0 < counted < 3600 for counted in (on_the_bar, *seconds))


def test_the_metrics_count_the_tokens_of_all_replicas(ranks, checkpoints, tmp_path):
    out = run_on(ranks(2), tmp_path, checkpoints[True], "flashpipe.num_stages=1", "training.max_steps=2")
    assert [line["tokens"] for line in read_lines(out / "metrics.jsonl")] == [2 * 4 * 12] * 2


def test_the_card_tells_of_the_run_and_its_recipe_repeats_it(ranks, checkpoints, tmp_path):
    out = run_on(
        ranks(2), tmp_path, checkpoints[True], "lora.r=4", "training.hub_token=hf_secret", "training.push_to_hub=false"
    )
    card, losses = ModelCard.load(out / "README.md"), [line["loss"] for line in read_lines(out / "metrics.jsonl")]
    assert card.data.library_name == "peft" and {"flashpipe", "lora"} <= set(card.data.tags)
    for told in (
        "`rows.jsonl`, as prompt and completion: 8 rows",
        "rank 4",
        "layers 0-",
        "peft 0.",
        "--num_processes 2",
    ):
        assert told in card.text
    assert all(re.search(rf"\| {step} +\| {loss:.4f} ", card.text) for step, loss in enumerate(losses, 1))
    assert "(loss.svg)" in card.text and (out / "loss.svg").exists()
    assert "hf_secret" not in card.content and str(tmp_path.parent) not in card.content

    content = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card.text, re.DOTALL)[1])
    content["model"] = str(checkpoints[True].parent / content["model"])
    content["data"] = {key: str(tmp_path / name) for key, name in content["data"].items()}
    content["training"]["output_dir"] = str(tmp_path / "again")
    ranks(2).run(finetune, Recipe.from_mapping(content))
    assert [line["loss"] for line in read_lines(tmp_path / "again/metrics.jsonl")] == losses


def test_the_card_s_command_and_the_plan_file_give_the_same_bits(ranks, checkpoints, tmp_path):
    (tmp_path / "data").mkdir()
    data = write_jsonl(tmp_path / "data", *(pair("say " * 4 ** (row % 4), "good") for row in range(9)))
    out = run_on(ranks(2), tmp_path, checkpoints[True], "flashpipe={}", f"data={{train: {data}}}")
    assert "--num_processes 2 flashpipe.partition=plan.json" in ModelCard.load(out / "README.md").text
    again = f"flashpipe={{partition: {out / 'plan.json'}}}", f"training.output_dir={tmp_path / 'again'}"
    run_on(ranks(2), tmp_path, checkpoints[True], f"data={{train: {data}}}", *again)
    assert weight_bytes(tmp_path / "again") == weight_bytes(out)
    assert (tmp_path / "again/plan.json").read_text() == (out / "plan.json").read_text()


def test_a_user_s_text_stays_text_in_the_card(ranks, checkpoints, tmp_path):
    model = shutil.copytree(checkpoints[True], tmp_path / "<b>[a](b)")
    data = write_jsonl(tmp_path, pair("say", "good")).rename(tmp_path / "a`<img src=x>`.jsonl")
    out = run_on(ranks(2), tmp_path, model, f"data.train={data}", 'data.separator="\\n```\\n<i>"')
    html = MarkdownIt().render(ModelCard.load(out / "README.md").text)
    assert re.findall("<(?:img|b|i|a)[ >]", html) == ["<img "] and '<img src="loss.svg"' in html
    assert "<code>a`&lt;img src=x&gt;`.jsonl</code>" in html and "<h1>&lt;b&gt;[a](b)" in html


def test_the_curve_falls_with_the_loss_and_skips_what_is_not_finite():
    picture = ElementTree.fromstring(draw_losses({"training": [(1, 3.0), (2, float("nan")), (3, 2.0), (4, 1.0)]}))
    [line] = picture.findall("{*}polyline")
    xs, ys = zip(*(map(float, point.split(",")) for point in line.get("points").split()), strict=True)
    assert len(xs) == 3 and xs[0] < xs[1] < xs[2] and ys[1] - ys[0] == ys[2] - ys[1] > 0
    assert draw_losses({"training": []}) is None


def cutters_and_plan_reads(recipe):
    with (
        mock.patch.object(Cutter, "__post_init__", autospec=True, side_effect=Cutter.__post_init__) as built,
        mock.patch.object(Plan, "load", side_effect=Plan.load) as read,
    ):
        finetune(recipe)
    return built.call_count, read.call_count


def test_a_run_builds_one_cutter_and_reads_its_plan_file_once(ranks, checkpoints, tmp_path):
    plan = run_on(ranks(2), tmp_path, checkpoints[True], "training.max_steps=1") / "plan.json"
    recipe = recipe_in(tmp_path, checkpoints[True], f"flashpipe.partition={plan}", "overwrite=true", "lora.r=2")
    assert ranks(2).run(cutters_and_plan_reads, recipe) == [(1, 1)] * 2
