"""Each feature, on two ranks with a stand-in card each. Beside a test's own assertions, the cards' faults fail it."""

import json
import math
import os
import sys
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainingArguments
from transformers.utils.import_utils import enable_tf32

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.commands.test_chat import talk
from tests.integrations.launch.launches import launched
from tests.integrations.launch.test_scripts import SCRIPTS, count_reads_in_generate
from tests.integrations.test_untrained_tokens import save_base, trained_rows
from tests.models.exactness.architectures import assert_same_gradients, padded_batch, tiny_whole
from tests.models.sequential.test_sequential import images, network
from tests.pipelines import accelerator_for, assert_same_step
from tests.ranks import Ranks
from tests.recipes.runs import read_lines, run_on
from tests.recipes.test_objectives import JUDGED, PAIRS, data_in
from tests.runtime.test_pipedream import OPTIMIZERS, replay_delays
from tests.tiny import assert_same_weights, ragged_batch, relative_error, rows, tiny_model, tiny_tokenizer

SMALL = {"num_hidden_layers": 4, "tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "num_hidden_layers": 2}  # rounding changes no choice
BF16 = {"mixed_precision": "bf16"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model(num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def on_card(batch):
    return {name: values.cuda() for name, values in batch.items()}


def step(**plugin):
    accelerator = accelerator_for(num_microbatches=2, **plugin)
    stage, whole = accelerator.prepare(tiny_model(**SMALL)), tiny_model(**SMALL).cuda()
    assert_same_step(stage, whole, on_card(ragged_batch()))
    norm = accelerator.clip_grad_norm_(stage.parameters(), 1.0)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0))
    return norm.device.type


@pytest.mark.parametrize(
    "plugin",
    [
        {"schedule": "gpipe", "recompute": "stage"},
        {"schedule": "interleaved", "recompute": "layer"},
        {"schedule": "zero_bubble_v", "recompute": "selective"},
        {"partition": [1.5, 2.5]},
        {"num_stages": 1},
    ],
    ids=str,
)
def test_a_step_matches_the_unsplit_model(plugin, cards):
    assert cards.run(step, **plugin) == ["cuda"] * 2


def steps_without_a_flush():
    accelerator, model = accelerator_for(schedule="pipedream_2bw", num_microbatches=2), tiny_model(**SMALL)
    model, optimizer = accelerator.prepare(model, OPTIMIZERS["sgd"](model.parameters()))
    batches, whole = [on_card(ragged_batch(seed=seed)) for seed in range(3)], tiny_model(**SMALL).cuda()
    for batch in batches:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.drain()
    replay_delays(whole, OPTIMIZERS["sgd"](whole.parameters()), batches, "2bw", Pipeline.of(model).plan)
    assert_same_weights(model, whole)


def test_pipedream_matches_a_replay_of_its_delays(cards):
    cards.run(steps_without_a_flush)


def step_in_rows(model_type):
    stage, whole = accelerator_for(num_microbatches=2).prepare(tiny_whole(model_type)), tiny_whole(model_type).cuda()
    for model in (stage, whole):
        model(**on_card(padded_batch()), use_cache=False).loss.backward()
    assert not stage.flashpipe_family.packs
    assert_same_gradients(stage, whole)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", pytest.param("lfm2", marks=pytest.mark.exhaustive)])
def test_a_hybrid_gets_a_row_for_each_document(model_type, cards):
    cards.run(step_in_rows, model_type)


def experts_in_bfloat16(family, adapters, **plugin):
    def model():
        whole = tiny_model(family, **EXPERTS)
        return get_peft_model(whole, LoraConfig(r=4, init_lora_weights=False, **adapters)) if adapters else whole

    stage, whole = accelerator_for(num_microbatches=2, accelerate=BF16, **plugin).prepare(model()), model().cuda()
    for one in (stage, whole):
        one(**on_card(ragged_batch()), output_router_logits=True).loss.backward()
    names = [name for name, parameter in stage.named_parameters() if parameter.requires_grad]
    ours, exact = (torch.cat([one.get_parameter(name).grad.flatten() for name in names]) for one in (stage, whole))
    assert ours.dtype == torch.float32 and 1e-3 < relative_error(ours, exact) < 0.05


@pytest.mark.parametrize(
    ("family", "adapters", "recompute"),
    [
        ("mixtral", None, "selective"),
        ("gpt_oss", None, "none"),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "layer"),
    ],
    ids=str,
)
def test_float32_experts_multiply_in_bfloat16_under_mixed_precision(family, adapters, recompute, cards):
    cards.run(experts_in_bfloat16, family, adapters, recompute=recompute)


def generated():
    stage, whole = accelerator_for().prepare(tiny_model(**SMALL)), tiny_model(**SMALL).cuda()
    prompts = {"input_ids": torch.tensor([[7, 30, 8]]).cuda(), "max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(stage.generate(**prompts), whole.generate(**prompts))


def test_generation_gives_the_unsplit_model_s_tokens(cards):
    cards.run(generated)


def sequential_loss():
    inputs, labels = (values.cuda() for values in images(0))
    model = accelerator_for(num_microbatches=1).prepare_sequential(network(), example=inputs[:4])
    (loss := model(inputs, labels).loss).backward()
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(network().cuda()(inputs), labels).float())


def test_a_sequential_gives_its_whole_loss(cards):
    cards.run(sequential_loss)


@pytest.mark.parametrize(
    "overrides",
    [
        ["flashpipe.partition=profile", "training.neftune_noise_alpha=1", "prompts=[say 1]", "max_new_tokens=2"],
        ["flashpipe.dtype=bfloat16", "training.optim=adamw_8bit", "flashpipe.num_stages=1"],
        ["lora={r: 4, lora_dropout: 0.1, merge: true}", "flashpipe.recompute=selective"],
        ["lora={r: 4, target_modules: all-linear}", "quantization=nf4"],
    ],
    ids=["full", "bf16 weights on replicas", "lora", "qlora"],
)
@pytest.mark.sample(2)
def test_a_recipe_trains_in_mixed_precision_and_resumes_bit_for_bit(overrides, cards, source, tmp_path):
    settings = *overrides, "training.max_steps=2", "training.save_steps=1", "training.per_device_eval_batch_size=8"
    out = run_on(cards, tmp_path, source, *settings)
    log, card = read_lines(out / "metrics.jsonl"), (out / "README.md").read_text()
    held_out = [line["eval_loss"] for line in read_lines(out / "eval_metrics.jsonl")]
    assert held_out[-1] < held_out[0] and "bf16" in card and "H100" in card
    run_on(cards, tmp_path, source, *settings, f"training.resume_from_checkpoint={out / 'checkpoint-1'}")
    assert [line.get("loss") for line in read_lines(out / "metrics.jsonl")] == [line.get("loss") for line in log]


@pytest.mark.parametrize(("objective", "data", "first_loss"), [("dpo", PAIRS, math.log(2)), ("kto", JUDGED, 0.5)])
@pytest.mark.sample(1)
def test_a_preference_recipe_starts_from_its_reference(objective, data, first_loss, cards, source, tmp_path):
    settings = f"objective={objective}", data_in(tmp_path, data), "training.max_steps=1"
    out = run_on(cards, tmp_path, source, *settings)
    assert read_lines(out / "metrics.jsonl")[0]["loss"] == pytest.approx(first_loss, abs=0.01)


def test_an_adapter_trains_its_end_token_and_is_talked_to(cards, tmp_path):
    out = run_on(cards, tmp_path, save_base(tmp_path, 2), "lora.r=2", "training.max_steps=1", "data.eval=null")
    answer, _ = cards.run(talk, "say 1\n", out)
    assert trained_rows(out) == {"embed_tokens": [2], "lm_head": [2]} and answer.endswith("\n")


def trained_by_trl(source, folder):
    from trl import SFTConfig

    from hf_flashpipe import FlashPipeSFTTrainer

    args = SFTConfig(folder, max_steps=1, max_length=32, logging_steps=1, loss_type="dft", disable_tqdm=True)
    data, plugin = Dataset.from_list([{"text": "a few words"}] * 8), FlashPipePlugin(partition="even")
    trainer = FlashPipeSFTTrainer(source, args, train_dataset=data, processing_class=tiny_tokenizer(), flashpipe=plugin)
    trainer.train()
    return trainer.state.log_history[0]


def test_trl_s_trainer_runs_a_loss_of_its_own_and_measures_tokens(cards, source, tmp_path):
    first, second = cards.run(trained_by_trl, source, tmp_path)
    assert first == second and first["loss"] > 0 and first["entropy"] > 0


def trained_with(source, folder, **options):
    enable_tf32.cache_clear()  # it acts once in a process
    with mock.patch.dict(os.environ), torch.backends.flags(fp32_precision="none"):
        args = TrainingArguments(folder, max_steps=1, disable_tqdm=True, **options)
        trainer = FlashPipeTrainer(source, args, train_dataset=rows(), flashpipe=FlashPipePlugin(num_microbatches=2))
        loss = trainer.train().training_loss
        return loss, torch.backends.cuda.matmul.fp32_precision, trainer.cutter.compiling


def test_tf32_stays_on_through_the_check_and_the_profile(cards, source, tmp_path):
    [(loss, precision, _), _] = cards.run(trained_with, source, tmp_path, tf32=True)
    assert loss == pytest.approx(math.log(104), abs=0.5) and precision == "tf32"


def test_torch_compile_runs_and_leaves_out_cuda_graphs(cards, source, tmp_path):
    options = {"torch_compile": True, "torch_compile_mode": "max-autotune", "bf16": True}
    [(loss, precision, compiling), _] = cards.run(trained_with, source, tmp_path, **options)
    assert loss == pytest.approx(math.log(104), abs=0.5) and precision == "tf32"
    assert compiling["options"]["max_autotune"] and not compiling["options"]["triton.cudagraphs"]


def launched_script(arguments):
    source = (SCRIPTS / "with_trainer.py").read_text().replace("use_cpu=True", "bf16=True")
    with mock.patch.object(sys, "argv", ["script.py", *map(str, arguments)]):
        exec(source, script := {"__name__": "__main__"})
    return [script["trainer"].pipeline.device.type, script["model"].device.type]


@pytest.mark.usefixtures("cards")
def test_an_unchanged_script_trains_saves_and_generates(source, tmp_path):
    with Ranks(2, stand_in=True) as fresh:  # a launch changes a process for good
        assert fresh.run(launched, launched_script, [source, tmp_path, "subclass"]) == [["cuda"] * 2] * 2
        assert fresh.run(launched, count_reads_in_generate, source, "cuda") == [0, 0]
    assert json.loads((tmp_path / "log.json").read_text())[0]["loss"] > 0
