"""The stand-in card notes each fault that it is there for."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.ranks import gather_objects
from tests.pipelines import accelerator_for
from tests.ranks import Ranks
from tests.tiny import ragged_batch, tiny_model


def in_float32(hidden):
    with torch.autocast("cuda", enabled=False):
        return hidden[0].float() @ torch.ones(32, 32, device="cuda")


FAULTS = {
    "mixed devices in aten.add": lambda hidden: hidden + torch.ones(32),
    "all_reduce of a tensor on cpu over nccl": lambda _: dist.all_reduce(torch.ones(1)),
    "all_reduce of a tensor on cuda:. over gloo": lambda hidden: dist.all_reduce(
        hidden.detach() * 1, group=host_group()
    ),
    "all_gather_object of a tensor on the card": lambda hidden: gather_objects(hidden.detach()),
    "waits for the card: aten._local_scalar_dense": lambda hidden: hidden.sum().item(),
    "waits for the card: a copy to cpu": lambda hidden: hidden.cpu(),
    "waits for the card: a copy to cuda": lambda hidden: torch.ones(2).to(hidden.device),
    "waits for the card: values from Python": lambda hidden: torch.tensor([1, 2], device=hidden.device),
    "waits for the card: an index that is a mask": lambda hidden: hidden[hidden > 0],
    "waits for the card: tolist": lambda hidden: hidden.tolist(),
    "a float32 product under bfloat16": in_float32,
}


def steps_with_each_fault():
    from tests.stand_in_card import checked

    accelerator = accelerator_for(num_stages=1, num_microbatches=1, accelerate={"mixed_precision": "bf16"})
    stage = accelerator.prepare(tiny_model(num_hidden_layers=1))
    assert {parameter.device for parameter in stage.parameters()} == {torch.device("cuda", dist.get_rank())}
    for message, fault in FAULTS.items():
        hook = stage.model.norm.register_forward_hook(lambda _, __, hidden, fault=fault: (fault(hidden), None)[1])
        with hook, pytest.raises(AssertionError, match=f"{message}.* at "), checked():
            stage(**ragged_batch((20,), unlabelled=()))
    with checked():
        stage(**ragged_batch((20,), unlabelled=()))


def test_each_fault_is_noted_with_its_place(cards):
    cards.run(steps_with_each_fault)


def wait_in_two_groups():
    accelerator_for()
    group, device = (host_group(), "cpu") if dist.get_rank() else (dist.group.WORLD, "cuda")
    dist.barrier()
    group.set_timeout(timedelta(seconds=0.5))
    with pytest.raises(RuntimeError, match=r"Timed out|closed by peer"):
        dist.all_reduce(torch.ones(1, device=device), group=group)


@pytest.mark.usefixtures("cards")
def test_ranks_that_wait_in_groups_of_two_kinds_never_meet():
    with Ranks(2, stand_in=True) as fresh:
        fresh.run(wait_in_two_groups)
