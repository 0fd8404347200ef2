"""Logits and hidden states in our own classes. The oracle is the unsplit model in one process."""

import copy
import gc
import json
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from benchmarks.measure import peak_bytes
from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.pipeline.calls.backbone import BackboneCall
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.planner.profile import Workload
from tests.integrations.launch.backbone_idioms import entropy
from tests.models.exactness.architectures import tiny_whole
from tests.pipelines import accelerator_for, stage_and_whole, with_lora
from tests.tiny import assert_same_gradients, assert_same_weights, ragged_batch, rows, tiny_config, tiny_model


def unlabelled(seed=0):
    return {name: values for name, values in ragged_batch(seed=seed).items() if name != "labels"}


def loss_on_everything(model, seed):
    outputs = model(**unlabelled(seed), output_hidden_states=True)
    hidden = model.model(**unlabelled(seed + 9)).last_hidden_state
    direct = entropy(hidden @ model.lm_head.weight.T) + entropy(model.lm_head(hidden * 2))
    return entropy(outputs.logits) + sum(state.square().mean() for state in outputs.hidden_states) + direct


def train_on_outputs(tied, **plugin):
    accelerator = accelerator_for(num_microbatches=3, **plugin)
    stage, whole = stage_and_whole(accelerator, tie_word_embeddings=tied, num_hidden_layers=6)
    optimizers = [
        accelerator.prepare(torch.optim.SGD(stage.parameters(), 0.1)),
        torch.optim.SGD(whole.parameters(), 0.1),
    ]
    count = accelerator.num_pipelines
    for _ in range(2):
        (loss := loss_on_everything(stage, accelerator.pipeline_index)).backward()
        expected = [loss_on_everything(whole, seed) for seed in range(count)]
        (sum(expected) / count).backward()
        torch.testing.assert_close(loss, expected[accelerator.pipeline_index])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    accelerator.drain()
    assert_same_weights(stage, whole)


@pytest.mark.parametrize(
    ("count", "tied", "plugin"),
    [
        (2, False, {}),
        (3, True, {"schedule": "zero_bubble_v", "recompute": "selective"}),
        (4, True, {"num_stages": 2, "tied_weight": "last"}),
        (3, True, {"replicas": [2, 1], "recompute": "stage"}),
        (2, True, {"partition": [2.5, 3.5], "recompute": "layer"}),
        (2, False, {"schedule": "interleaved"}),
        (2, False, {"num_stages": 1}),
    ],
    ids=str,
)
def test_a_loss_on_logits_and_hidden_states_trains_as_the_unsplit_model(count, tied, plugin, ranks):
    ranks(count).run(train_on_outputs, tied, **plugin)


def weigh_by_rank(**plugin):
    accelerator = accelerator_for(num_microbatches=2, **plugin)
    stage, whole = stage_and_whole(accelerator)
    for loss in (lambda model: model(**ragged_batch()).loss, lambda model: entropy(model(**unlabelled()).logits)):
        (loss(stage) * (1 + accelerator.process_index)).backward()
        (loss(whole) * 1.5).backward()
        assert_same_gradients(stage, whole)


@pytest.mark.parametrize("stages", [1, 2])
def test_processes_that_weigh_their_losses_differently_get_the_mean(stages, ranks):
    ranks(2).run(weigh_by_rank, num_stages=stages)


def other_backwards():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=2))
    for model in (stage, whole):
        penalty = sum(parameter.square().sum() for parameter in model.parameters()) / 1000
        model(**unlabelled(1))  # never followed by a backward
        outputs = model(**ragged_batch())
        (outputs.loss + (twice := entropy(outputs.logits)) + penalty).backward(retain_graph=True)
        twice.backward()
        entropy(model.lm_head(model.model(**unlabelled()).last_hidden_state.detach())).backward()
    assert_same_gradients(stage, whole)
    for misuse, message in (
        (
            lambda: torch.autograd.grad(stage(**unlabelled()).logits.sum(), list(stage.model.layers.parameters())),
            "plain",
        ),
        (lambda: stage(**unlabelled(), output_attentions=True), "can't honour output_attentions"),
        (lambda: stage(**unlabelled())[1].get_seq_length(), "keeps no cache"),
    ):
        with pytest.raises(FlashPipeError, match=message):
            misuse()


def test_a_backward_may_come_twice_or_never_and_a_penalty_counts_once(ranks):
    ranks(2).run(other_backwards)


def switch_before_the_backward():
    stage, whole = accelerator_for(recompute="stage").prepare(with_lora()), with_lora()
    for model in (stage, whole):
        logits = model(**unlabelled()).logits
        with model.disable_adapter():
            with torch.no_grad():
                reference = model(**unlabelled()).logits
            for name, parameter in model.named_parameters():
                parameter.requires_grad_("lora" in name)
            (logits - reference).square().mean().backward()
    assert_same_gradients(stage, whole)


def test_recomputation_runs_the_adapters_that_the_call_ran(ranks):
    ranks(2).run(switch_before_the_backward)


def logits_after_a_write():
    stage, whole = stage_and_whole(accelerator_for())
    with torch.no_grad():
        stage(**unlabelled())
        for model in (stage, whole):
            for name, parameter in model.named_parameters():
                if name == "lm_head.weight":
                    parameter.data[[3, 4]] = parameter.data[[4, 3]]
        torch.testing.assert_close(stage(**unlabelled()).logits, whole(**unlabelled()).logits)


def test_the_head_s_copies_follow_a_write(ranks):
    ranks(2).run(logits_after_a_write)


def with_dropout(device_memory, recompute="auto"):
    """Returns the gradients, the forwards that ran, and whether the first call's activations had to go."""
    accelerator = accelerator_for(num_microbatches=4, device_memory=device_memory, recompute=recompute)
    stage = accelerator.prepare(tiny_model(attention_dropout=0.3)).train()
    torch.manual_seed(0)
    ids = torch.randint(100, (8, 64))
    with (
        mock.patch.object(ModelChunk, "export", autospec=True, side_effect=ModelChunk.export) as forwards,
        mock.patch.object(
            BackboneCall, "_keep_only_inputs", autospec=True, side_effect=BackboneCall._keep_only_inputs
        ) as gone,
        mock.patch("warnings.warn"),
    ):
        (stage(ids).logits * stage(ids.flip(0)).logits).mean().backward()
    return [parameter.grad.numpy() for parameter in stage.parameters()], forwards.call_count, gone.called


def test_activations_are_recomputed_with_the_same_dropout_where_memory_forces_it(ranks):
    runs = [ranks(2).run(with_dropout, *memory) for memory in ([1e9], [1e5], [1e5, "none"])]
    for roomy, tight, taken_back in zip(*runs, strict=True):
        assert (roomy[1:], tight[1], taken_back[1:]) == ((8, False), 16, (16, True))
        torch.testing.assert_close([tight[0], taken_back[0]], [roomy[0]] * 2, rtol=1e-5, atol=1e-9)


def hidden_states_of(model_type):
    stage, whole = accelerator_for(num_microbatches=3).prepare(tiny_whole(model_type)), tiny_whole(model_type)
    batch = {"input_ids": torch.arange(45).view(5, 9) % 12, "attention_mask": torch.ones(5, 9).long()}
    batch["attention_mask"][1, :3] = batch["attention_mask"][4, -2:] = 0
    real, outputs = batch["attention_mask"].bool(), []
    for model in (stage, whole):
        outputs.append(model(**batch, output_hidden_states=stage.flashpipe_family.gives_hidden_states, use_cache=False))
        entropy(outputs[-1].logits[real]).backward()
    ours, exact = ([one[real] for one in (own.logits, *(own.hidden_states or ()))] for own in outputs)
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4)
    assert_same_gradients(stage, whole, 1e-3)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gemma2", "gemma3", "gpt_oss", "granite", "mamba", "lfm2"])
@pytest.mark.sample(2)
def test_other_families_give_their_own_outputs(model_type, ranks):
    ranks(2).run(hidden_states_of, model_type)


HEADS = {
    "rows": (AutoModelForSequenceClassification, lambda output: output.logits.logsumexp(-1).mean()),
    "tokens": (AutoModelForTokenClassification, lambda output: output.logits.logsumexp(-1).mean()),
    "none": (AutoModel, lambda output: output.last_hidden_state.sin().mean()),
}


def load_train_and_save(head, source, folder):
    (auto_class, loss), accelerator = HEADS[head], accelerator_for(partition="profile")
    stage = accelerator.load_model(source, auto_class=auto_class, pad_token_id=0, num_labels=3)
    stage, optimizer = accelerator.prepare(stage, torch.optim.SGD(stage.parameters(), 0.1))
    accelerator.save_model(stage, folder / "before")
    whole = auto_class.from_pretrained(folder / "before")
    for model, own in ((stage, optimizer), (whole, torch.optim.SGD(whole.parameters(), 0.1))):
        loss(model(**unlabelled())).backward()
        own.step()
    stage.save_pretrained(folder / "after")
    saved, report = auto_class.from_pretrained(folder / "after", output_loading_info=True)
    assert saved.config.architectures == [type(whole).__name__] and not any(report.values())
    assert_same_weights(saved, whole)
    before = auto_class.from_pretrained(folder / "before").base_model
    assert_same_weights(before, AutoModel.from_pretrained(source), 0)
    return sum(parameter.numel() for parameter in stage.parameters()) / whole.num_parameters()


@pytest.mark.parametrize("head", HEADS)
def test_another_head_loads_as_stages_trains_and_saves_as_its_own_kind(head, ranks, checkpoints, tmp_path):
    assert sum(ranks(2).run(load_train_and_save, head, checkpoints[True], tmp_path)) == pytest.approx(1)


def own_loss(trainer, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(inputs["input_ids"], inputs["attention_mask"])
    return (entropy(outputs.logits), outputs) if return_outputs else entropy(outputs.logits)


def trained_by(case, source, folder, plugin):
    torch.manual_seed(0)
    data, kind, keywords = rows(), FlashPipeTrainer if plugin is not None else transformers.Trainer, {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="sdpa")
    if case == "classifier":
        model = AutoModelForSequenceClassification.from_pretrained(source, pad_token_id=0)
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
        data = [row | {"labels": row["input_ids"][1] % 2} for row in data]
    elif case == "compute_loss":
        kind = type("Own", (kind,), {"compute_loss": own_loss})
    elif case == "loss_function":
        model.loss_function = lambda logits, num_items_in_batch, **_: logits.square().sum() / num_items_in_batch / 100
    else:
        keywords["compute_loss_func"] = lambda outputs, labels, num_items_in_batch: (
            outputs.logits.std(1).sum() / num_items_in_batch
        )
    copies = 2 if plugin == {"num_stages": 1} else 1
    settings = {
        "use_cpu": True,
        "max_steps": 3,
        "save_steps": 2,
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
    }
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=4 // copies, **settings)
    if plugin is not None:
        keywords["flashpipe"] = FlashPipePlugin(partition="even", **plugin)
    trainer = kind(copy.deepcopy(model), args, train_dataset=data, **keywords)
    trainer.train()
    resumed = kind(model, args, train_dataset=data, **keywords)
    resumed.train(str(folder / "checkpoint-2"))
    predicted = resumed.predict(data[:5])
    log = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history[:3]]
    return torch.tensor(log).numpy(), predicted.predictions[:, :2], predicted.metrics["test_loss"]


@pytest.mark.parametrize("plugin", [{}, {"num_stages": 1}], ids=["stages", "replicas"])
@pytest.mark.parametrize("case", ["classifier", "compute_loss", "loss_function", "compute_loss_func"])
@pytest.mark.sample(3)
def test_our_trainer_runs_a_loss_that_reads_logits_as_the_stock_one_does(case, plugin, ranks, checkpoints, tmp_path):
    [expected] = ranks(1).run(trained_by, case, checkpoints[False], tmp_path / "stock", None)
    for ours in ranks(2).run(trained_by, case, checkpoints[False], tmp_path / "ours", plugin):
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_the_plan_counts_a_copy_of_the_head_on_every_stage_and_not_its_time_on_the_last(tmp_path, capsys):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128, "num_hidden_layers": 12}
    tiny_config(vocab_size=32_000, **sizes).save_pretrained(tmp_path)
    weights, last_layers = [], []
    for reads in ("", "--reads logits"):
        run_plan([str(tmp_path), *f"--workers 2 --num_stages 2 --device a100-80gb --json {reads}".split()])
        stages = json.loads(capsys.readouterr().out)["stages"]
        weights.append(sum(stage["memory"]["weights"] for stage in stages))
        last_layers.append(sum("layers" in name for name in stages[1]["modules"]))
    assert weights[1] - weights[0] == 32_000 * 512 * 4 and last_layers[0] < last_layers[1] == 6


def predicted_and_measured_peak(device_memory):
    accelerator = accelerator_for(partition="profile", num_microbatches=4, device_memory=device_memory)
    accelerator.cutter.workload = Workload(16, 128, optimizer_states=0, reads="logits")
    stage, ids = (
        accelerator.prepare(tiny_model(vocab_size=300, num_hidden_layers=8)),
        torch.arange(2048).view(16, 128) % 99,
    )

    def step():
        logits = stage(ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()

    measured = peak_bytes(step) + sum(parameter.nbytes for parameter in stage.parameters())
    return Pipeline.of(stage).expectation.peak_bytes, measured


def test_the_planner_bounds_the_peak_and_recomputes_to_stay_within_the_memory(ranks):
    roomy, tight = (ranks(2).run(predicted_and_measured_peak, memory) for memory in (1e9, 2e7))
    for predicted, measured in (*roomy, *tight):
        assert 0.7 * predicted < measured <= predicted
    assert max(measured for _, measured in tight) < 2e7 < min(measured for _, measured in roomy)


def memory_left_beside_a_second_model():
    accelerator = accelerator_for(device_memory=1e9)
    gc.collect()  # earlier tests' models
    stage, left = accelerator.prepare(tiny_model()), []
    for second in (None, tiny_model(seed=1, num_hidden_layers=7)):
        if second is not None:
            accelerator.prepare_model(second, evaluation_mode=True)
        stage(**unlabelled())
        left.append(Pipeline.of(stage).expectation.device_bytes)
    return left[0] - left[1], sum(parameter.nbytes for parameter in second.parameters())


def test_a_second_model_takes_its_bytes_from_the_first_one_s_memory(ranks):
    for taken, held in ranks(2).run(memory_left_beside_a_second_model):
        assert taken == pytest.approx(held, rel=0.05)


def under_pipedream():
    stage, whole = stage_and_whole(accelerator_for(schedule="pipedream"))
    with pytest.raises(FlashPipeError, match="needs a flush"):
        stage(**unlabelled())
    with torch.no_grad():
        torch.testing.assert_close(stage(**unlabelled()).logits, whole(**unlabelled()).logits)


def test_a_schedule_without_a_flush_gives_logits_without_gradients_only(ranks):
    ranks(2).run(under_pipedream)
