import copy

import pytest
import torch
from accelerate import load_checkpoint_in_model
from torch import nn

from hf_flashpipe import FlashPipeError
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.pipelines import accelerator_for
from tests.tiny import assert_same_gradients

ROWS, MICROBATCHES = 12, 3


def network():
    torch.manual_seed(0)
    relu = nn.ReLU(inplace=True)
    block = nn.Sequential(nn.Conv2d(4, 6, 3, stride=2, bias=False), nn.BatchNorm2d(6, momentum=None))
    head = [nn.Flatten(), nn.Linear(24, 8), relu, nn.BatchNorm1d(8), nn.Linear(8, 5)]
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), relu, block, *head).double()


def images(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(ROWS, 3, 8, 8, generator=generator).double() + 3, torch.randint(5, (ROWS,), generator=generator)


def gpipe_step(whole, inputs, labels, microbatches):
    """Micro-batches go through a copy, and each stock BatchNorm of `whole` then sees all that its copy saw, at once."""
    scratch, seen = copy.deepcopy(whole), {}
    for name, module in scratch.named_modules():
        if "BatchNorm" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, given, name=name: seen.setdefault(name, []).append(given[0]))
    loss = nn.functional.cross_entropy(torch.cat([scratch(part) for part in inputs.chunk(microbatches)]), labels)
    loss.backward()
    for parameter, copied in zip(whole.parameters(), scratch.parameters(), strict=True):
        parameter.grad = copied.grad
    for name, parts in seen.items():
        whole.get_submodule(name)(torch.cat(parts))
    return loss


def two_steps(folder, **plugin):
    accelerator, whole = accelerator_for(num_microbatches=MICROBATCHES, **plugin), network()
    model = accelerator.prepare_sequential(network(), example=images(0)[0][:4])
    pipelines = accelerator.num_pipelines
    for inputs, labels in map(images, range(2)):
        own = [values.chunk(pipelines)[accelerator.pipeline_index] for values in (inputs, labels)]
        model.zero_grad()
        loss = model(*own).loss
        accelerator.backward(loss)
        torch.testing.assert_close(loss, gpipe_step(whole, inputs, labels, MICROBATCHES * pipelines).float())
        assert_same_gradients(model, whole)

    with torch.no_grad():
        expected = nn.functional.cross_entropy(whole.eval()(inputs), labels)
        torch.testing.assert_close(model.eval()(*own).loss, expected.float())
    accelerator.save_model(model, folder)
    saved = network()
    load_checkpoint_in_model(saved, folder)
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=1e-6, atol=1e-6)
    assert len(Pipeline.of(model).plan.stages) > 1


@pytest.mark.parametrize(
    ("processes", "plugin"),
    [
        (2, {"schedule": "gpipe", "partition": [2, 7]}),  # the second stage starts by working in place
        (2, {"schedule": "zero_bubble_v", "recompute": "layer"}),
        (3, {"partition": "profile", "recompute": "none"}),
        (4, {"num_stages": 2, "schedule": "interleaved", "recompute": "stage"}),
        (4, {"replicas": [3, 1]}),
    ],
    ids=str,
)
def test_gradients_and_running_statistics_follow_gpipe_s_rule(processes, plugin, ranks, tmp_path):
    ranks(processes).run(two_steps, tmp_path, **plugin)


def statistics_without_a_flush():
    accelerator, whole = accelerator_for(schedule="pipedream", num_microbatches=MICROBATCHES), network()
    model = accelerator.prepare(network())
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=0))
    for inputs, labels in map(images, range(4)):
        accelerator.backward(model(inputs, labels=labels).loss)
        optimizer.step()
        gpipe_step(whole, inputs, labels, MICROBATCHES)
    accelerator.drain()
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(buffer, whole.get_buffer(name), rtol=1e-6, atol=1e-6)


def test_batches_in_flight_keep_their_statistics_apart(ranks):
    ranks(3).run(statistics_without_a_flush)


class Fork(nn.Module):
    """Its result has a tensor with no gradient, and one that nothing reads."""

    def forward(self, hidden):
        return hidden, hidden.tanh(), hidden > 0, hidden.sin()


class OnBothStreams(nn.Linear):
    def forward(self, streams):
        main, side, mask, _ = streams
        return super().forward(main) * mask, side + main, mask, side


class Join(nn.Module):
    def forward(self, streams):
        return streams[0] + streams[1]


def tuples_between_stages(**plugin):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(3, 5), Fork(), *(OnBothStreams(5, 5) for _ in range(3)), Join())
    inputs, labels = torch.randn(8, 3), torch.arange(8) % 5
    model = accelerator_for(num_microbatches=4, **plugin).prepare_sequential(copy.deepcopy(whole), example=inputs[:2])
    torch.autograd.backward([model(inputs, labels).loss, nn.functional.cross_entropy(whole(inputs), labels)])
    assert_same_gradients(model, whole)


@pytest.mark.parametrize("plugin", [{"partition": "profile"}, {"recompute": "layer"}, {"schedule": "gpipe"}], ids=str)
def test_a_tuple_of_tensors_passes_between_stages(plugin, ranks):
    ranks(3).run(tuples_between_stages, **plugin)


def misuses():
    accelerator, shared = accelerator_for(), nn.Linear(2, 2)
    for model, arguments, message in [
        (nn.Sequential(shared, nn.ReLU(), shared), (), "children 0 and 2 share a weight"),
        (nn.Sequential(nn.LSTM(2, 2), shared), (torch.ones(4, 2), torch.ones(4)), "child 0 returns neither"),
        (nn.Sequential(nn.Linear(2, 2), Fork()), (torch.ones(4, 2), torch.ones(4)), "last child returns a tuple"),
        (network(), (images(0)[0][:, :2], images(0)[1]), "output shape of the child 0"),
        (network(), images(0)[:1], r"model\(input, labels\)"),
    ]:
        with pytest.raises(FlashPipeError, match=message):
            accelerator.prepare(model)(*arguments)


def test_what_cannot_be_cut_is_refused_by_name(ranks):
    ranks(2).run(misuses)


def sum_of_two_losses(output, labels):
    weights = torch.arange(1.0, 6.0, dtype=output.dtype)
    return nn.functional.nll_loss(output.log_softmax(-1), labels, weights, ignore_index=3) + output.square().mean()


def losses_that_weigh_their_labels(**plugin):
    accelerator = accelerator_for(num_microbatches=2, **plugin)
    for loss_fn, labels in [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9, 2, 3, 4])), [0, 0, 0, 2, 1, 1, 1, 1]),
        (nn.CrossEntropyLoss(reduction="sum"), [0, 0, 0, 2, 1, 1, 1, 1]),
        (nn.functional.cross_entropy, [0, -100, 1, 1, 2, 3, 4, 0]),
        (nn.functional.cross_entropy, [-100] * 4 + [1, 1, 2, 3]),  # a micro-batch has no label
        (sum_of_two_losses, [3, 3, 3, 0, 1, 2, 4, 4]),
    ]:
        torch.manual_seed(0)
        whole, inputs = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5)), torch.randn(8, 3)
        model, labels = accelerator.prepare_sequential(copy.deepcopy(whole), loss_fn, inputs[:2]), torch.tensor(labels)
        own = [values.chunk(accelerator.num_pipelines)[accelerator.pipeline_index] for values in (inputs, labels)]
        loss, expected = model(*own).loss, loss_fn(whole(inputs), labels)
        torch.autograd.backward([loss, expected])
        torch.testing.assert_close(loss, expected)
        assert_same_gradients(model, whole)


@pytest.mark.parametrize(("processes", "plugin"), [(2, {}), (4, {"num_stages": 2})], ids=str)
def test_class_weights_and_ignored_labels_give_the_whole_model_s_loss(processes, plugin, ranks):
    ranks(processes).run(losses_that_weigh_their_labels, **plugin)
