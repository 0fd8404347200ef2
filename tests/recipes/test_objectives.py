import math

import pytest
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.preview import preview
from hf_flashpipe.models.weights.loading import Pretrained
from tests.data.marked import pair, write_jsonl
from tests.recipes.runs import read_lines, recipe_in, run_on
from tests.tiny import tiny_model, tiny_tokenizer

JUDGED = [pair(f"say {n}", "good" * (1 + n % 3) if n % 2 else "bad") | {"label": bool(n % 2)} for n in range(8)]
PAIRS = [{"prompt": f"say {n}", "chosen": "good", "rejected": "bad"} for n in range(8)]


def data_in(folder, rows):
    (folder / "own").mkdir(exist_ok=True)
    return f"data={{train: {write_jsonl(folder / 'own', *rows)}}}"


def test_the_preview_shows_both_sides_of_a_pair_from_named_columns(checkpoints, tmp_path):
    data = data_in(tmp_path, [{"prompt": "q", "good": "a", "bad": "b"}])
    recipe = recipe_in(tmp_path, checkpoints[True], data, "objective=dpo", "data.chosen=good", "data.rejected=bad")
    shown = preview(*recipe.load_data(Pretrained(checkpoints[True])), 1)
    assert "<s>q\n⟦a</s>⟧\n--- and rejected:\n<s>q\n⟦b</s>⟧" in shown


@pytest.mark.parametrize(
    ("family", "overrides", "is_off"),
    [
        ("llama", ["lora={r: 2, layers_to_transform: [0], lora_dropout: 0.5}", "training.bf16=false"], True),
        ("opt", [], True),
        ("llama", ["objective={name: dpo, disable_dropout: false}"], False),
    ],
    ids=["and a stage with no adapter", "as a function", "unless it is asked for"],
)
@pytest.mark.sample(2)
def test_dropout_is_off_so_that_the_policy_starts_as_its_reference(family, overrides, is_off, ranks, tmp_path):
    rates = {"attention_dropout": 0.5} if family == "llama" else {"dropout": 0.5, "ffn_dim": 48, "pad_token_id": 0}
    for part in (tiny_model(family, num_hidden_layers=2, **rates), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    settings = "objective=dpo", data_in(tmp_path, PAIRS), "training.max_steps=1", *overrides
    [line] = read_lines(run_on(ranks(2), tmp_path, tmp_path / "base", *settings) / "metrics.jsonl")
    assert (line["loss"] == pytest.approx(math.log(2), abs=1e-5)) == is_off


@pytest.mark.parametrize(
    ("objective", "rows", "more", "first_loss"),
    [
        ("{name: dpo, beta: 0.2}", PAIRS, ["lora.r=4", "training.bf16=false", "flashpipe.num_stages=1"], math.log(2)),
        ("{name: dpo, loss_type: ipo}", PAIRS, [], 25),
        ("kto", JUDGED, [], 0.5),
    ],
    ids=["dpo", "ipo", "kto"],
)
@pytest.mark.sample(2)
def test_a_recipe_learns_the_preference_and_resumes_bit_for_bit(
    objective, rows, more, first_loss, ranks, checkpoints, tmp_path
):
    settings = f"objective={objective}", data_in(tmp_path, rows), "training.save_steps=2", *more
    out = run_on(ranks(2), tmp_path, checkpoints[False], *settings, "training.learning_rate=0.003")
    log = read_lines(out / "metrics.jsonl")
    assert log[0]["loss"] == pytest.approx(first_loss, rel=1e-4) and log[-1]["loss"] < log[0]["loss"]
    assert log[-1]["rewards/margins"] > 0 and "Preference tuning by" in (out / "README.md").read_text()
    resume = f"training.resume_from_checkpoint={out / 'checkpoint-2'}", "training.learning_rate=0.003"
    run_on(ranks(2), tmp_path, checkpoints[False], *settings, *resume)
    assert [line["loss"] for line in read_lines(out / "metrics.jsonl")] == [line["loss"] for line in log]


def test_the_answers_to_a_recipe_s_prompts_go_into_the_card(ranks, checkpoints, tmp_path):
    out = run_on(ranks(2), tmp_path, checkpoints[False], "prompts=[say 1]", "max_new_tokens=6", "training.max_steps=9")
    tokenizer, card = tiny_tokenizer(), (out / "README.md").read_text()
    ids = tokenizer("say 1\n", return_tensors="pt")["input_ids"]
    generated = AutoModelForCausalLM.from_pretrained(out).generate(ids, max_new_tokens=6)
    answer = tokenizer.decode(generated[0, ids.shape[1] :], skip_special_tokens=True)
    assert "- `'say 1'`\n  - step 0: " in card and f"  - step 9: `{answer!r}`" in card and answer.startswith("g")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective=ppo", "objective.name is 'ppo'. It must be one of: sft, dpo, kto"),
        ("objective={name: dpo, betta: 1}", r"Did you mean objective\.beta"),
        ("objective={name: sft, beta: 1}", r"Unknown key objective\.beta"),
        ("data.chosen=good", "only `objective: dpo` takes that column"),
        ("max_new_tokens=5", "no prompts"),
    ],
)
def test_a_bad_objective_is_refused(override, message, tmp_path):
    with pytest.raises(FlashPipeError, match=message):
        recipe_in(tmp_path, "model", override)
