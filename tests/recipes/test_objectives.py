import math

import pytest
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.preview import preview
from hf_flashpipe.weights.loading import Pretrained
from tests.data.marked import chat, pair, write_jsonl
from tests.recipes.runs import read_lines, recipe_in, run_on
from tests.tiny import tiny_tokenizer

QUESTION, GOOD, BAD = chat("Q", "A")["messages"][0], *(chat("Q", text)["messages"][1] for text in "AB")
JUDGED = [pair(f"say {n}", "good" * (1 + n % 3) if n % 2 else "bad") | {"label": bool(n % 2)} for n in range(8)]
PAIRS = [{"prompt": f"say {n}", "chosen": "good", "rejected": "bad"} for n in range(8)]


def data_in(folder, rows):
    (folder / "own").mkdir(exist_ok=True)
    return f"data={{train: {write_jsonl(folder / 'own', *rows)}}}"


def shown(folder, model, row, *overrides):
    recipe = recipe_in(folder, model, data_in(folder, [row]), "objective=dpo", *overrides)
    return preview(*recipe.load_data(Pretrained(model)), 1).split("trained\n")[1].split("train:")[0].strip()


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
        {"messages": [QUESTION], "chosen": GOOD, "rejected": BAD},
        {"prompt": [QUESTION], "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
    ],
)
def test_every_form_of_a_preferred_chat_gives_the_same_tokens(row, checkpoints, tmp_path):
    side = "<s>### User:\nQ\n\n### Assistant:\n⟦{}</s>⟧"
    assert shown(tmp_path, checkpoints[True], row) == f"{side.format('A')}\n\n\n--- and rejected:\n{side.format('B')}"


def test_plain_pairs_have_a_prompt_or_start_with_one(checkpoints, tmp_path):
    row, columns = {"prompt": "q", "good": "a", "bad": "b"}, ("data.chosen=good", "data.rejected=bad")
    assert shown(tmp_path, checkpoints[True], row, *columns) == "<s>q\n⟦a</s>⟧\n--- and rejected:\n<s>q\n⟦b</s>⟧"
    row = {"chosen": "Is it? No", "rejected": "Is it? Never"}
    assert shown(tmp_path, checkpoints[True], row) == "<s>Is it?⟦ No</s>⟧\n--- and rejected:\n<s>Is it?⟦ Never</s>⟧"
    with pytest.raises(FlashPipeError, match=r"No row .* prompts alone fill 3 tokens"):
        shown(tmp_path, checkpoints[True], row, "data.max_length=3")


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
