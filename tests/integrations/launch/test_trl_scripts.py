"""TRL's own scripts, unchanged. The oracle is the same command under DDP: its log and its saved weights."""

import contextlib
import json
import runpy
import shutil
import sys
from unittest import mock

import pytest
from datasets import Dataset
from PIL import Image
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.data.pictured import COLOURS, save_seeing_model, turns
from tests.integrations.launch.launches import launched, never_alone, under_ddp
from tests.integrations.launch.mock_vllm import MockServer, client_without_vllm
from tests.integrations.trl.test_dpo import PAIRS
from tests.integrations.trl.test_sft import saved_tensors
from tests.pipeline.test_slices import in_slices
from tests.sweeps import sampled
from tests.tiny import relative_error, tiny_model, tiny_tokenizer

PROMPTS = [{"prompt": pair["prompt"]} for pair in PAIRS]
JUDGED = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": n % 3 > 0} for n, pair in enumerate(PAIRS)]
SAMPLING = "--num_generations 2 --max_completion_length 6 --beta 0.1 --reward_funcs " + f"{__name__}.share_of_letters"
SCRIPTS = {
    "grpo": (PROMPTS, SAMPLING + " --reward_model_name_or_path {models}/reward --num_iterations 2"),
    "kto": (JUDGED, ""),
    "reward": (PAIRS, ""),
    "distillation": (PROMPTS, "--teacher_model_name_or_path {models}/teacher --max_completion_length 6"),
    "rloo": (PROMPTS, SAMPLING),
    "dpo": (PAIRS, "--ld_alpha 0.5 --use_weighting --f_divergence_type js_divergence"),
}
LORA = "--use_peft --lora_r 4 --lora_dropout 0 --lora_target_modules all-linear"
WEIGHTS = {"full": "", "lora": LORA, "4 bits": f"{LORA} --load_in_4bit"}
USUAL = (
    "--use_cpu --bf16 false --dtype float32 --max_steps 3 --per_device_train_batch_size 2 --logging_steps 1 "
    "--gradient_accumulation_steps 2 --optim adamw_torch --adam_epsilon 1e-2 --learning_rate 1e-2 --save_steps 2 "
    "--disable_tqdm true --report_to none"
)
TIMED = ("runtime", "per_second", "time", "flos", "mfu")


def share_of_letters(completions, **_):
    return [sum(map(str.isalpha, text)) / max(1, len(text)) for text in completions]


def save_models(folder, num_hidden_layers):
    """With each script's data."""
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.unk_token
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}  # which suit 4-bit weights
    tiny_model(num_hidden_layers=num_hidden_layers, **sizes).save_pretrained(folder / "policy")
    tiny_model(seed=1, num_hidden_layers=num_hidden_layers + 1).save_pretrained(folder / "teacher")
    AutoModelForSequenceClassification.from_pretrained(folder / "teacher", num_labels=1).save_pretrained(
        folder / "reward"
    )
    for name in ("policy", "teacher", "reward"):
        tokenizer.save_pretrained(folder / name)
    for name, (rows, _) in SCRIPTS.items():
        (folder / name / "data").mkdir(parents=True)
        (folder / name / "data" / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows * 2))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"), num_hidden_layers=3)


def command(name, weights, models, out):
    task = "--lora_task_type SEQ_CLS" * (name == "reward")
    own = f"--model_name_or_path {models}/policy --dataset_name {models}/{name}/data --output_dir {out}"
    return f"{own} {USUAL} {SCRIPTS[name][1].format(models=models)} {WEIGHTS[weights]} {task}".split()


def run_script(name, arguments, context=contextlib.nullcontext):
    keeping_the_group = mock.patch("torch.distributed.destroy_process_group")  # for these ranks' next test
    with mock.patch.object(sys, "argv", [f"{name}.py", *arguments]), keeping_the_group, never_alone(), context():
        runpy.run_module(f"trl.scripts.{name}", run_name="__main__")


def log_of(out):
    log = json.loads((out / "checkpoint-3" / "trainer_state.json").read_text())["log_history"]
    # Before the first update the rewards are 0 but for rounding, so which of two is larger is chance.
    log[0].pop("rewards/accuracies", None)
    return [{key: value for key, value in entry.items() if not any(part in key for part in TIMED)} for entry in log]


def assert_same_run(ours, stock, tolerance):
    assert log_of(ours) == [pytest.approx(entry, rel=tolerance, abs=tolerance / 10) for entry in log_of(stock)]
    assert all(entry["grad_norm"] > 0 for entry in log_of(stock))
    saved, expected = saved_tensors(ours), saved_tensors(stock)
    assert saved.keys() == expected.keys()
    assert max(relative_error(saved[name].float(), expected[name].float()) for name in expected) <= tolerance


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        pytest.param(name, weights, marks=() if column == row % 3 and name != "dpo" else pytest.mark.exhaustive)
        for row, name in enumerate(SCRIPTS)
        for column, weights in enumerate(WEIGHTS)
    ],
)
def test_a_script_logs_saves_and_resumes_as_under_ddp(name, weights, models, processes, tmp_path):
    # On 4-bit weights TRL keeps the adapters in bfloat16, where DDP loses the small updates that we round at random.
    tolerance = 0.05 if weights == "4 bits" else 2e-4
    for resumes in (False, True):
        for side, launch in (("ddp", under_ddp), ("ours", launched)):
            arguments = command(name, weights, models, tmp_path / side)
            if resumes:
                shutil.rmtree(tmp_path / side / "checkpoint-3")
                arguments += ["--resume_from_checkpoint", str(tmp_path / side / "checkpoint-2")]
            processes(side, 2).run(launch, run_script, name, arguments)
        assert_same_run(tmp_path / "ours", tmp_path / "ddp", tolerance)


def run_in_slices(name, arguments):
    with in_slices(5):
        run_script(name, arguments)


@pytest.mark.parametrize(("name", "weights"), sampled([("dpo", "lora"), ("grpo", "full")], [("dpo", "lora")]))
def test_a_script_whose_rows_are_sliced_gives_the_same(name, weights, models, processes, tmp_path):
    processes("ddp", 2).run(under_ddp, run_script, name, command(name, weights, models, tmp_path / "ddp"))
    arguments = command(name, weights, models, tmp_path / "ours")
    processes("sliced", 2).run(launched, run_in_slices, name, arguments, slice_tokens=5)
    assert_same_run(tmp_path / "ours", tmp_path / "ddp", 2e-4)


def write_pictured(folder, name):
    """In TRL's form for each script. Rows have one picture or two, of several sizes."""
    rows = []
    for index, colour in enumerate(COLOURS * 4):
        images = [Image.new("RGB", (20, 8 + 3 * index), colour)] * (1 + (index % 3 == 0))
        question, answer = turns("Hue?" + "?" * (index % 5), colour)
        own = {"sft": {"messages": [question, answer]}, "grpo": {"prompt": [question]}}
        own["dpo"] = {"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": "grey"}]}
        rows.append(own[name] | {"images": images})
    (folder / "data").mkdir()
    Dataset.from_list(rows).to_parquet(folder / "data" / "train.parquet")


def share_of_letters_said(completions, **_):
    return share_of_letters([turn["content"] for [turn] in completions])


@pytest.mark.parametrize(
    ("name", "weights"), [(name, weights) for name in ("grpo", "sft", "dpo") for weights in ("lora", "full")]
)
@pytest.mark.sample(2)
def test_a_script_for_a_vision_model_logs_and_saves_as_under_ddp(name, weights, processes, tmp_path):
    model = save_seeing_model(tmp_path / "model")
    write_pictured(tmp_path, name)
    own = f"--model_name_or_path {model} --dataset_name {tmp_path}/data {USUAL} {WEIGHTS[weights]}".split()
    if name == "grpo":
        unsaid = json.dumps({"suppress_tokens": [AutoConfig.from_pretrained(model).image_token_id]})
        own += [*f"{SAMPLING}_said".split(), "--generation_kwargs", unsaid]
    for side, launch in (("ddp", under_ddp), ("ours", launched)):
        processes(side, 2).run(launch, run_script, name, [*own, "--output_dir", str(tmp_path / side)])
    assert_same_run(tmp_path / "ours", tmp_path / "ddp", 2e-4)


@pytest.mark.parametrize("weights", ["lora", pytest.param("full", marks=pytest.mark.exhaustive)])
def test_a_vllm_server_gets_whole_weights_a_tensor_at_a_time(weights, models, processes, tmp_path):
    received = {}
    for side, launch in (("ddp", under_ddp), ("ours", launched)):
        with MockServer() as server:
            vllm = f"--use_vllm --vllm_mode server --vllm_server_base_url {server.url} --num_iterations 1".split()
            arguments = command("grpo", weights, models, tmp_path / side) + vllm
            processes(side, 2).run(launch, run_script, "grpo", arguments, client_without_vllm)
        received[side] = server.updates
    assert len(received["ours"]) == len(received["ddp"]) == 3
    for ours, expected in zip(received["ours"], received["ddp"], strict=True):
        assert ours.keys() == expected.keys() == saved_tensors(models / "policy").keys()
        assert max(relative_error(ours[name], expected[name]) for name in expected) <= 1e-5
    first, *_, last = (update["model.layers.2.mlp.up_proj.weight"] for update in received["ours"])
    assert relative_error(last, first) > 1e-4
    assert_same_run(tmp_path / "ours", tmp_path / "ddp", 2e-4)
