"""Whatever each rank's optimizer is told, the stages stay one model, and do what the whole one would."""

import pytest
import torch

from hf_flashpipe import FlashPipeError
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.tiny import assert_same_weights, ragged_batch, tiny_model


def step(model, optimizer):
    model(**ragged_batch()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd_with_its_own_rate(model, module):
    special = set(module.parameters())
    rest = [weight for weight in model.parameters() if weight not in special]
    return torch.optim.SGD([{"params": rest}, {"params": list(special), "lr": 1.0}], lr=0.01)


def rates_for_a_tied_weight():
    accelerator = accelerator_for()
    stage, whole = stage_and_whole(accelerator, tie_word_embeddings=True)
    with pytest.raises(FlashPipeError, match=r"tied to model.embed_tokens.weight, which gets lr 0.01 .* but lr 1.0"):
        step(stage, accelerator.prepare(sgd_with_its_own_rate(stage, stage.lm_head)))
    stage = accelerator.prepare(tiny_model(tie_word_embeddings=True))
    step(stage, accelerator.prepare(sgd_with_its_own_rate(stage, stage.get_input_embeddings())))  # as it advises
    step(whole, sgd_with_its_own_rate(whole, whole.lm_head))
    assert_same_weights(stage, whole)


def test_the_copies_of_a_tied_weight_get_the_same_settings_or_no_update(ranks):
    ranks(3).run(rates_for_a_tied_weight)


def saves_after_drift(folder, name, **plugin):
    accelerator = accelerator_for(**plugin)
    stage = accelerator.prepare(tiny_model(tie_word_embeddings=True))
    accelerator.save_model(stage, folder / "model")
    stage.get_parameter(name).data.view(-1)[5] += 0.01 * accelerator.process_index
    message = f"copies of {name} on ranks 0 and 1 have drifted"
    with pytest.raises(FlashPipeError, match=f"{message}.*weights are kept in"):
        accelerator.save_model(stage, folder / "model")
    with pytest.raises(FlashPipeError, match=message):
        accelerator.save_state(folder / "state")


@pytest.mark.parametrize(("name", "stages"), [("model.embed_tokens.weight", 2), ("model.norm.weight", 1)])
def test_a_save_notices_copies_and_replicas_that_have_drifted(name, stages, ranks, tmp_path):
    ranks(2).run(saves_after_drift, tmp_path, name, num_stages=stages)


def rates_by_layer(partition, save=None, load=None):
    """Each rank has a group for each of its layers, so their numbers differ."""
    accelerator = accelerator_for(partition=partition)
    model = accelerator.prepare(tiny_model())
    layers = {depth: list(layer.parameters()) for depth, layer in enumerate(model.model.layers)}
    layers = {depth: weights for depth, weights in layers.items() if weights}
    groups = [{"params": weights, "lr": 1.0 if load else 0.01 * 2**depth} for depth, weights in layers.items()]
    optimizer = torch.optim.SGD(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda steps: 0.5**steps)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    accelerator.load_state(load) if load else accelerator.save_state(save)
    step(model, optimizer)
    scheduler.step()
    return dict(zip(layers, (group["lr"] for group in optimizer.param_groups), strict=True))


def test_each_weight_resumes_with_its_own_rate_on_any_cut(ranks, tmp_path):
    ranks(2).run(rates_by_layer, [2, 3], save=tmp_path)
    for partition in ([2, 3], [4, 1], [1, 3, 1]):
        by_rank = ranks(len(partition)).run(rates_by_layer, partition, load=tmp_path)
        assert [rate for rates in by_rank for rate in rates.values()] == [0.005 * 2**depth for depth in range(5)]


def train_the_last_layer_alone():
    accelerator = accelerator_for()
    models = stage_and_whole(accelerator)
    for model in models:
        for name, weight in model.named_parameters():
            weight.requires_grad = ".layers.4." in name
    ours, stock = (torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], eps=1e-4) for model in models)
    stage, ours = accelerator.prepare(models[0], ours)
    step(stage, ours)
    step(models[1], stock)
    assert_same_weights(*models)
    with pytest.raises(FlashPipeError, match="no parameter on any stage"):
        stage = accelerator.prepare(tiny_model())
        step(stage, accelerator.prepare(torch.optim.SGD([])))


def test_a_stage_with_nothing_to_train_works_in_an_own_loop(ranks):
    ranks(2).run(train_the_last_layer_alone)


def layers_that_run_twice(is_cut_first):
    accelerator, model = accelerator_for(partition=[1, 4], num_microbatches=1), tiny_model().train()
    if is_cut_first:
        accelerator.prepare(model)
    model.gradient_checkpointing_enable(every_n_layers=2)
    stage, runs = accelerator.prepare(model), []
    for depth, layer in enumerate(stage.model.layers):
        if list(layer.parameters()):
            layer.input_layernorm.register_forward_hook(lambda *_, depth=depth: runs.append(depth))
    assert_same_step(stage, tiny_model(), ragged_batch())
    return sorted({depth for depth in runs if runs.count(depth) > 1})


@pytest.mark.parametrize("is_cut_first", [False, True])
def test_every_n_layers_counts_through_the_whole_model(is_cut_first, ranks):
    assert ranks(2).run(layers_that_run_twice, is_cut_first) == [[0], [2, 4]]


def order_of_pipelines():
    accelerator, drained = accelerator_for(), []
    models = [accelerator.prepare(tiny_model(num_hidden_layers=2)) for _ in range(6)]
    for number, model in enumerate(models):
        Pipeline.of(model).drain = lambda number=number: drained.append(number)
    accelerator.drain()
    return drained


def test_every_rank_goes_through_its_pipelines_in_the_same_order(ranks):
    assert ranks(2).run(order_of_pipelines) == [list(range(6))] * 2
