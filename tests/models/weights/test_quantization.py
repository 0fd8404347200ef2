"""Stock QLoRA in one process is the oracle. bitsandbytes really runs, on the CPU."""

import json
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoftQConfig, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainingArguments

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.layers.quantized import is_4bit, stored_bytes
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.pipelines import accelerator_for, assert_same_step
from tests.recipes.runs import loaded_as_the_card_says, read_lines, recipe_in, run_on
from tests.recipes.test_lora import held_out_loss
from tests.sweeps import sampled
from tests.tiny import (
    assert_same_gradients,
    ragged_batch,
    relative_error,
    rows,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "attention_bias": True}  # in blocks of 64


def nf4(**fields):
    defaults = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return BitsAndBytesConfig(**defaults | fields)


def lora(**fields):
    defaults = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return LoraConfig(**defaults | fields)


def stock_qlora(source, config, **options):
    whole = AutoModelForCausalLM.from_pretrained(source, **options)
    for weight in filter(torch.is_floating_point, whole.parameters()):  # a quantized checkpoint's are loaded as stored
        weight.data = weight.data.to(options.get("dtype"))
    torch.manual_seed(7)
    return get_peft_model(whole, config).train()  # in evaluation, bitsandbytes may take kernels that round to bf16


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder).train()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantization")
    tiny_model(**WIDE).save_pretrained(root / "plain")
    for name, dtype in (("stored", torch.float32), ("stored from bf16", torch.bfloat16)):
        model = AutoModelForCausalLM.from_pretrained(root / "plain", dtype=dtype, quantization_config=nf4())
        model.save_pretrained(root / name)
    for name in ("plain", "stored"):
        tiny_tokenizer().save_pretrained(root / name)
    return root


def qlora_step(folders, source, plugin, quantization=None, fields=None):
    options = {"dtype": torch.float32} | (
        {} if "stored" in source else {"quantization_config": nf4(**quantization or {})}
    )
    folder, accelerator = (
        folders / (source if "stored" in source else "plain"),
        accelerator_for(num_microbatches=3, **plugin),
    )
    whole = stock_qlora(folder, lora(**fields or {}), **options)
    if source == "quantized by the user":
        stage = stock_qlora(folder, lora(), **options)
        with torch.no_grad():
            for model in (stage, whole):
                model.eval()(**ragged_batch())  # which on some CPUs repacks the weights, and rounds their scales
        whole.train().state_dict()  # which unpacks them
    else:
        torch.manual_seed(7)
        stage = accelerator.load_model(folder, peft_config=lora(**fields or {}), **options)
    stage = accelerator.prepare(stage)
    with torch.no_grad():
        torch.testing.assert_close(stage.eval()(**ragged_batch()).loss, whole(**ragged_batch()).loss)
    assert_same_step(stage.train(), whole, ragged_batch())
    assert stage.num_parameters() == whole.num_parameters()
    return sum(map(is_4bit, stage.parameters()))


FLUSHING = [name for name, schedule in SCHEDULES.items() if schedule.flushes]
CASES = [("plain", {"schedule": name}, None, None) for name in FLUSHING]
OTHERS = [
    ("plain", {"recompute": "selective"}, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}, None),
    ("plain", {"recompute": "layer", "partition": "profile"}, None, {"use_dora": True}),
    ("plain", {}, None, {"init_lora_weights": "olora", "target_modules": ["q_proj"]}),
    ("quantized by the user", {"partition": "profile"}, None, None),
    ("stored", {"recompute": "stage"}, None, None),
    ("plain", {"slice_tokens": 7, "recompute": "stage"}, None, None),
    ("stored from bf16", {}, None, None),
]


@pytest.mark.parametrize(
    ("source", "plugin", "quantization", "fields"), sampled(CASES + OTHERS, CASES[-1:] + OTHERS), ids=str
)
@pytest.mark.sample(2)
def test_adapter_gradients_equal_stock_qlora_s(source, plugin, quantization, fields, ranks, folders):
    assert sum(ranks(2).run(qlora_step, folders, source, plugin, quantization, fields)) == 5 * 7


def bf16_step(folders):
    options = {"dtype": torch.bfloat16, "quantization_config": nf4(bnb_4bit_compute_dtype=torch.bfloat16)}
    accelerator, stock = accelerator_for(num_microbatches=3), stock_qlora(folders / "plain", lora(), **options)
    torch.manual_seed(7)
    stage = accelerator.prepare(accelerator.load_model(folders / "plain", peft_config=lora(), **options))
    exact = stock_qlora(folders / "stored from bf16", lora(), dtype=torch.float32)
    for model in (stage, stock, exact):
        model(**ragged_batch()).loss.backward()
    for name, parameter in stage.named_parameters():
        if (expected := exact.get_parameter(name).grad) is not None:
            assert relative_error(parameter.grad, expected) <= 3 * relative_error(
                stock.get_parameter(name).grad, expected
            )


def test_in_bf16_it_errs_like_stock_qlora(ranks, folders):
    ranks(2).run(bf16_step, folders)


def watched_load(folders):
    import bitsandbytes

    events, read, quantize = [], Pretrained._read, bitsandbytes.functional.quantize_4bit
    with (
        mock.patch.object(Pretrained, "_read", lambda *args: events.append(args[2]) or read(*args)),
        mock.patch.object(
            bitsandbytes.functional, "quantize_4bit", lambda *a, **k: events.append("") or quantize(*a, **k)
        ),
    ):
        accelerator_for(partition=[2, 3]).load_model(folders / "plain", quantization_config=nf4())
    linears = [index for index, name in enumerate(events) if name.endswith("proj.weight")]
    assert all(events[index + 1] == "" for index in linears), "each is quantized before the next is read"
    return {events[index].split(".")[2] for index in linears}


def test_each_rank_reads_and_quantizes_its_own_part_a_tensor_at_a_time(ranks, folders):
    assert ranks(2).run(watched_load, folders) == [{"0", "1"}, {"2", "3", "4"}]


def planned_and_held(folders):
    options = {
        "quantization_config": nf4(),
        "peft_config": lora(r=16),
        "workload": Workload(4, 16),
        "dtype": torch.bfloat16,
    }
    accelerator = accelerator_for()
    model = accelerator.prepare(accelerator.load_model(folders / "plain", **options))
    plan = model.flashpipe_pipeline.plan
    assert plan.workload == Workload(4, 16)
    return plan.stages[accelerator.process_index].memory.weights, sum(map(stored_bytes, model.parameters()))


def test_the_profiler_and_the_estimate_count_the_bytes_that_are_held(ranks, folders, capsys):
    measured, held = zip(*ranks(2).run(planned_and_held, folders), strict=True)
    flags = "--workers 2 --num_stages 2 --partition even --device rtx-4090 --lora --quantization nf4 --json"
    run_plan([str(folders / "plain"), *flags.split()])
    estimated = [stage["memory"]["weights"] for stage in json.loads(capsys.readouterr().out)["stages"]]
    assert measured == held and estimated == pytest.approx(held, rel=1e-3)


def merged_by_peft(folders, target):
    accelerator = accelerator_for()
    whole = stock_qlora(folders / "stored", lora())
    torch.manual_seed(7)
    stage = accelerator.prepare(accelerator.load_model(folders / "stored", peft_config=lora()))
    accelerator.save_model(stage.merge_and_unload(), target)
    torch.testing.assert_close(loaded(target).state_dict(), whole.merge_and_unload().state_dict(), rtol=0, atol=0)


def test_a_model_that_peft_merged_is_saved_in_4_bits_with_its_scales(ranks, folders, tmp_path):
    ranks(2).run(merged_by_peft, folders, tmp_path)


QLORA = ("quantization=nf4", "lora.target_modules=all-linear", "training.bf16=false")


def test_a_recipe_resumes_to_the_same_bits_and_its_card_loads_the_result(ranks, folders, tmp_path):
    out = run_on(ranks(2), tmp_path, folders / "plain", *QLORA, "training.save_steps=2")
    unbroken, logged = load_file(out / "adapter_model.safetensors"), read_lines(out / "eval_metrics.jsonl")
    run_on(ranks(2), tmp_path, folders / "plain", *QLORA, f"training.resume_from_checkpoint={out / 'checkpoint-2'}")
    torch.testing.assert_close(load_file(out / "adapter_model.safetensors"), unbroken, rtol=0, atol=0)

    assert held_out_loss(loaded_as_the_card_says(out).train(), out) == pytest.approx(logged[-1]["eval_loss"], rel=1e-5)
    assert logged[-1]["eval_loss"] < logged[0]["eval_loss"] - 0.2


@pytest.mark.parametrize(("source", "settings"), [("plain", QLORA), ("stored", (*QLORA[1:], "lora.use_dora=true"))])
@pytest.mark.sample(1)
def test_a_recipe_merges_into_the_dequantized_weights(source, settings, ranks, folders, tmp_path):
    out = run_on(ranks(2), tmp_path, folders / source, *settings, "lora.merge=true", "lora.modules_to_save=[lm_head]")
    assert not any(map(is_4bit, (merged := loaded(out)).parameters()))
    assert held_out_loss(merged, out) == pytest.approx(
        read_lines(out / "eval_metrics.jsonl")[-1]["eval_loss"], rel=1e-5
    )


def trained_by_name(folders, target):
    args = TrainingArguments(target, max_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no")
    given = {"train_dataset": rows(), "flashpipe": FlashPipePlugin(partition="even"), "quantization_config": nf4()}
    with pytest.raises(FlashPipeError, match=r"quantization_config is set, but .* the model is already loaded"):
        FlashPipeTrainer(tiny_model(), args, **given)
    trainer = FlashPipeTrainer(folders / "plain", args, peft_config=lora(), **given)
    trainer.train()
    trainer.save_model()
    return sum(map(is_4bit, trainer.model.parameters())), trainer.evaluate(rows(4))["eval_loss"]


def test_the_trainer_quantizes_a_model_that_it_loads(ranks, folders, tmp_path):
    counts, losses = zip(*ranks(2).run(trained_by_name, folders, str(tmp_path)), strict=True)
    saved = PeftModel.from_pretrained(loaded(folders / "stored"), tmp_path).train()
    expected = saved(**torch.utils.data.default_collate(rows(4))).loss.item()
    assert sum(counts) == 5 * 7 and losses[0] == pytest.approx(expected, rel=1e-5)


def initialised_from_the_weights(folders, fields):
    accelerator, whole = accelerator_for(), stock_qlora(folders / "plain", lora(**fields))
    stage = accelerator.prepare(accelerator.load_model(folders / "plain", peft_config=lora(**fields)))
    for model in (stage, whole):
        model(**ragged_batch()).loss.backward()
    assert_same_gradients(stage, whole)


@pytest.mark.parametrize("kind", ["pissa", "olora", "loftq"])
def test_initialisations_that_read_the_weights_work_on_a_cut_model(kind, ranks, folders):
    if kind == "loftq":
        pytest.importorskip("peft", "0.22", reason="earlier ones compute it on a GPU only")
    extra = {"loftq_config": LoftQConfig(loftq_bits=4)} if kind == "loftq" else {}
    ranks(2).run(initialised_from_the_weights, folders, {"init_lora_weights": kind, **extra})


def test_a_recipe_s_pissa_adapter_loads_onto_the_original_model(ranks, folders, tmp_path):
    out = run_on(ranks(2), tmp_path, folders / "plain", *QLORA[1:], "lora.init_lora_weights=pissa")
    logged = read_lines(out / "eval_metrics.jsonl")[-1]["eval_loss"]
    assert held_out_loss(AutoPeftModelForCausalLM.from_pretrained(out), out) == pytest.approx(logged, rel=1e-4)


def test_experts_that_the_user_has_loaded_are_said_to_stay_whole(ranks, tmp_path):
    tiny_model("mixtral", **WIDE, num_local_experts=4).save_pretrained(tmp_path / "plain")
    ranks(1).run(experts_step, tmp_path)


def experts_step(folders):
    with pytest.warns(UserWarning, match="The experts' 491,520 weights stay in torch.float32"):
        qlora_step(folders, "quantized by the user", {})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["quantization=nf4"], "Add a lora section"),
        (["lora.r=4", "quantization=int4"], "'int4'. Use one of: nf4, fp4"),
        (["lora.r=4", "quantization={load_in_8bit: true, llm_int8_has_fp16_weight: true}"], "not as frozen"),
        (["lora.r=4", "quantization={bnb_4bit_quant_typ: nf4}"], "bnb_4bit_quant_type"),
        (["lora.r=4", "quantization={bnb_4bit_compute_dtype: half16}"], "not valid"),
        (["lora.r=4", "quantization=true"], "quantization"),
    ],
)
def test_a_recipe_s_quantization_is_checked(overrides, message, tmp_path):
    with pytest.raises(FlashPipeError, match=message):
        recipe_in(tmp_path, "model", *overrides)


def test_without_bitsandbytes_the_extra_is_named(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    absent = mock.patch("hf_flashpipe.models.weights.quantization.is_bitsandbytes_available", return_value=False)
    with absent, pytest.raises(FlashPipeError, match=r"hf_flashpipe\[quantization\]"):
        Pretrained(tmp_path, quantization_config=nf4())
