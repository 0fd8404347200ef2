"""Without a flush, training equals one process that replays the schedule's delays."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.distributed.wire import recording_calls, replay
from tests.pipelines import accelerator_for, with_lora
from tests.sweeps import crossed
from tests.tiny import assert_same_weights, ragged_batch, rows, tiny_model

VARIANTS = {
    "stashing": {"schedule": "pipedream"},
    "vertical sync": {"schedule": "pipedream", "vertical_sync": True},
    "2bw": {"schedule": "pipedream_2bw"},
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.2),
    # With the default eps, Adam would blow rounding errors in near-zero gradients up to whole steps.
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4),
}
BATCHES = [ragged_batch((13, 5, 17, 2, 11, 9)[: 2 if seed == 4 else 6], seed=seed) for seed in range(7)]


def lag(variant, stage, stages):
    return {"stashing": stages - 1 - stage, "vertical sync": stages - 1, "2bw": 1}[variant]


def replay_delays(whole, optimizer, batches, variant, plan, scheduler=None, scales=None, max_norm=None):
    """Returns each batch's loss. A tied weight goes by its first name, and so with the first stage."""
    names = [name for name, _ in whole.named_parameters()]
    owners = [next(n for n, s in enumerate(plan.stages) if any(f"{m}." in name for m in s.modules)) for name in names]
    history, losses, stale = [], [], copy.deepcopy(whole)
    for step, batch in enumerate(batches):
        history.append([parameter.detach().clone() for parameter in whole.parameters()])
        for index, parameter in enumerate(stale.parameters()):
            parameter.data = history[max(0, step - lag(variant, owners[index], len(plan.stages)))][index]
        stale.zero_grad()
        losses.append(stale(**batch).loss)
        (losses[-1] * (scales[step] if scales else 1)).backward()
        for parameter, old in zip(whole.parameters(), stale.parameters(), strict=True):
            parameter.grad = old.grad
        for stage in range(len(plan.stages)) if max_norm else ():
            own = [parameter for parameter, owner in zip(whole.parameters(), owners, strict=True) if owner == stage]
            torch.nn.utils.clip_grad_norm_(own, max_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [loss.item() for loss in losses]


def train(variant, optimizer_name, tied=False, lora=False, **plugin):
    accelerator = accelerator_for(**VARIANTS[variant], **plugin)
    model, whole = (with_lora() if lora else tiny_model(tie_word_embeddings=tied) for _ in range(2))
    model, optimizer = accelerator.prepare(model, OPTIMIZERS[optimizer_name](model.parameters()))
    losses = []
    with recording_calls() as calls:
        for batch in BATCHES:
            shard = slice(accelerator.pipeline_index, None, accelerator.num_pipelines)
            losses.append(model(**{name: values[shard] for name, values in batch.items()}).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
            accelerator.reduce(losses[-1].detach())
            if torch.distributed.is_initialized() and len(losses) % 3 == 0:
                torch.distributed.all_reduce(torch.zeros(1))  # users' own collectives must not hang it
        accelerator.drain()

    plan = Pipeline.of(model).plan
    expected = replay_delays(whole, OPTIMIZERS[optimizer_name](whole.parameters()), BATCHES, variant, plan)
    assert_same_weights(model, whole)
    delay = lag(variant, 0, len(plan.stages))
    latest_finished = [expected[max(0, step - delay)] for step in range(len(BATCHES))]
    assert [loss.item() for loss in losses] == pytest.approx(latest_finished, rel=1e-5)
    return calls, {name: parameter.detach().numpy().tobytes() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("variant", "processes", "optimizer", "settings"),
    crossed(
        VARIANTS,
        [
            (1, "sgd", {}),
            (2, "sgd", {"recompute": "none"}),
            (2, "adamw", {"recompute": "stage", "tied": True, "num_microbatches": 3}),
            (3, "adamw", {"lora": True}),
            (4, "sgd", {"recompute": "stage"}),
            (4, "adamw", {"recompute": "layer", "tied": True}),
            (4, "sgd", {"num_stages": 2, "tied": True}),
            (4, "adamw", {"replicas": [3, 1], "recompute": "none"}),
            (4, "sgd", {"replicas": [2, 1, 1], "num_microbatches": 3, "tied": True}),
            (4, "sgd", {"replicas": [1, 1, 2], "tied": True}),
        ],
    ),
    ids=str,
)
@pytest.mark.sample(5)
def test_each_variant_matches_a_replay_of_its_delays(variant, processes, optimizer, settings, ranks):
    calls, weights = zip(*ranks(processes).run(train, variant, optimizer, **settings), strict=True)
    replay(calls)
    for name in set().union(*weights):
        assert len({own[name] for own in weights if name in own}) == 1, f"the copies of {name} differ"


def train_with_everything(folder):
    """Evaluating and saving each drain, after which the delays build up anew."""
    accelerator, scales = accelerator_for(schedule="pipedream"), [0.5, 2, 1, 3, 0.1, 1, 2]
    model, whole = (tiny_model(tie_word_embeddings=True) for _ in range(2))
    optimizers = [OPTIMIZERS["sgd"](each.parameters()) for each in (model, whole)]
    scheduler, exact = (torch.optim.lr_scheduler.LinearLR(each, 1, 0, total_iters=7) for each in optimizers)
    model, optimizer, scheduler = accelerator.prepare(model, optimizers[0], scheduler)
    plan = Pipeline.of(model).plan

    for part in (slice(0, 4), slice(4, None)):
        for batch, scale in zip(BATCHES[part], scales[part], strict=True):
            optimizer.zero_grad()
            accelerator.backward(model(**batch).loss * scale)
            accelerator.clip_grad_norm_(model.parameters(), 1.5)
            optimizer.step()
            scheduler.step()
        replay_delays(whole, optimizers[1], BATCHES[part], "stashing", plan, exact, scales[part], max_norm=1.5)
        if part.stop:
            with torch.no_grad():
                torch.testing.assert_close(model(**BATCHES[0]).loss, whole(**BATCHES[0]).loss)
    accelerator.save_model(model, folder)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder), whole)


def test_a_batch_keeps_its_own_scale_and_learning_rate_through_clipping_and_drains(ranks, tmp_path):
    ranks(3).run(train_with_everything, tmp_path)


def weights_after_a_drain(by_evaluating):
    accelerator, model = accelerator_for(schedule="pipedream", recompute="layer"), tiny_model(attention_dropout=0.3)
    model, optimizer = accelerator.prepare(model.train(), OPTIMIZERS["sgd"](model.parameters()))
    for batch in BATCHES[:3]:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    if by_evaluating:
        with torch.inference_mode():
            model.eval()(**BATCHES[0])
        assert not any(module.training for module in model.modules())
    accelerator.drain()
    return [parameter.tolist() for parameter in model.parameters()]


def test_batches_in_flight_keep_their_dropout_when_the_model_turns_to_evaluation(ranks):
    assert ranks(3).run(weights_after_a_drain, True) == ranks(3).run(weights_after_a_drain, False)


def dtypes_of_the_forwards():
    accelerator, model = accelerator_for(schedule="pipedream", num_microbatches=1, recompute="stage"), tiny_model()
    model, optimizer = accelerator.prepare(model, OPTIMIZERS["sgd"](model.parameters()))
    dtypes = []
    mlp = next(module for name, module in model.named_modules() if name.endswith("mlp"))
    mlp.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    for batch, autocast in zip(BATCHES, (True, False, False, True), strict=False):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.drain()
    return dtypes


def test_a_batch_in_flight_is_recomputed_with_the_options_that_it_came_with(ranks):
    first, _, _ = ranks(3).run(dtypes_of_the_forwards)
    half, full = torch.bfloat16, torch.float32
    # Three forwards fill the pipeline. Then the first batch is recomputed, and so on.
    assert first == [half, full, full, half, half, full, full, half]


def versions_held(variant):
    accelerator, model = accelerator_for(**VARIANTS[variant], recompute="none"), tiny_model()
    for layer in model.model.layers:
        layer.mlp.up_proj.requires_grad_(False)
    model, optimizer = accelerator.prepare(model, OPTIMIZERS["sgd"](model.parameters()))
    mlp = next(module for name, module in model.named_modules() if name.endswith("mlp"))
    seen, most = {mlp.down_proj: weakref.WeakSet(), mlp.up_proj: weakref.WeakSet()}, [0, 0]

    def count():
        for linear, storages in seen.items():
            storages.add(linear.weight.untyped_storage())
        return [len(storages) for storages in seen.values()]

    gc.disable()  # they must go as soon as nothing needs them
    try:
        for batch in BATCHES * 2:
            count()
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            most = list(map(max, most, count()))
        accelerator.drain()
        assert count() == [1, 1]
    finally:
        gc.enable()
    return most


@pytest.mark.parametrize(
    ("variant", "expected"), [("stashing", [4, 3, 2, 1]), ("vertical sync", [4] * 4), ("2bw", [2] * 4)]
)
def test_no_more_versions_are_held_than_needed_and_frozen_weights_have_one(variant, expected, ranks):
    assert ranks(4).run(versions_held, variant) == [[trained, 1] for trained in expected]


def misuses():
    accelerator = accelerator_for(schedule="pipedream")
    model = accelerator.prepare(tiny_model())
    with pytest.raises(FlashPipeError, match=r"Pass it to accelerator\.prepare"):
        model(**BATCHES[0])
    optimizer = accelerator.prepare(OPTIMIZERS["sgd"](model.parameters()))
    loss = model(**BATCHES[0]).loss
    for finish in (loss.backward, optimizer.step):
        for too_soon in (accelerator.drain, lambda: model(**BATCHES[1])):
            with pytest.raises(FlashPipeError, match="followed by a backward and optimizer"):
                too_soon()
        finish()
    accelerator.drain()


def test_a_call_that_no_update_follows_is_refused(ranks):
    ranks(2).run(misuses)


def train_with_the_trainer(source, target, schedule, **plugin):
    args = TrainingArguments(
        target,
        per_device_train_batch_size=2,
        max_steps=6,
        optim="sgd",
        learning_rate=0.2,
        max_grad_norm=1.5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    plugin = FlashPipePlugin(schedule=schedule, partition="even", **plugin)
    trainer, seen = FlashPipeTrainer(source, args, train_dataset=rows(), flashpipe=plugin), []
    trainer.model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch), with_kwargs=True)
    with recording_calls() as calls:
        trainer.model.register_forward_pre_hook(lambda *_: calls.append(("step",)))
        trainer.train()
    _, second, *_, last = (place for place, call in enumerate(calls) if call == ("step",))
    with_all = [call[1] for call in calls if call[0] == "post" and len(call[3]) == 3]
    for number in (number for number in with_all if second < number < last):  # the vote on SIGTERM is one
        steps_until_awaited = calls[number : calls.index(("wait", number))].count(("step",))
        assert steps_until_awaited >= min(2, calls[number:].count(("step",))), f"{calls[number]} stalls the pipeline"

    whole = AutoModelForCausalLM.from_pretrained(source)
    optimizer = OPTIMIZERS["sgd"](whole.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6)
    replay_delays(whole, optimizer, seen, "stashing", Pipeline.of(trainer.model).plan, scheduler, max_norm=1.5)
    assert_same_weights(trainer.model, whole)


def test_the_trainer_needs_no_change_and_logs_without_stalling(ranks, checkpoints, tmp_path):
    ranks(3).run(train_with_the_trainer, checkpoints[True], tmp_path, "pipedream")
