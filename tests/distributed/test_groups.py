"""The process groups of a run, where NCCL's would be. gloo stands in for it."""

import os
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from transformers import TrainingArguments

from hf_flashpipe import FlashPipeTrainer
from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.torch_private import timeout_of
from tests.pipelines import accelerator_for, stage_and_whole
from tests.ranks import Ranks
from tests.tiny import ragged_batch, tiny_model

COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "barrier",
    "isend",
    "irecv",
    "all_gather",
    "all_gather_object",
    "gather_object",
)


class AsIfNccl:
    def __getattr__(self, name):
        return (lambda: "nccl") if name == "get_backend" else getattr(dist, name)


def groups_as_under_nccl(folder):
    made, used, stock_new_group = {}, [], dist.new_group

    def new_group(ranks, pg_options=None, **options):
        group = stock_new_group(ranks, **options)
        kind = options.get("backend") or ("link" if pg_options else "nccl")
        made[group] = kind, pg_options and pg_options.config.max_ctas
        return group

    def recorded(stock):
        def call(*args, group=None, **kwargs):
            used.append(made.get(group, ("default",))[0])
            return stock(*args, group=group, **kwargs)

        return call

    nccl = SimpleNamespace(Options=lambda: SimpleNamespace(config=SimpleNamespace()))
    with (
        mock.patch.multiple(dist, new_group=new_group, ProcessGroupNCCL=nccl, create=True),
        mock.patch("hf_flashpipe.distributed.groups.dist", AsIfNccl()),
    ):
        accelerator = accelerator_for(replicas=[2, 1], timeout_seconds=4000)
        stage, _ = stage_and_whole(accelerator)
        optimizer = accelerator.prepare(torch.optim.AdamW(stage.parameters()))
        accelerator.backward(stage(**ragged_batch()).loss)
        optimizer.step()
        trainer = FlashPipeTrainer(tiny_model(), TrainingArguments(folder), flashpipe=accelerator.plugin)
        trainer.create_optimizer_and_scheduler(1)
        with mock.patch.multiple(dist, **{name: recorded(getattr(dist, name)) for name in COLLECTIVES}):
            trainer._save_checkpoint(trainer.model, None)
            accelerator.save_state(folder)
            accelerator.save_model(stage, folder)
        own = [group for group in made if isinstance(group, dist.ProcessGroup)]
        timeouts = [{timeout_of(group).total_seconds() for group in (dist.group.WORLD, *own)}]
        accelerator_for(replicas=[2, 1], timeout_seconds=5000)
        timeouts.append({timeout_of(group).total_seconds() for group in (dist.group.WORLD, *own)})
    return {made[group] for group in own}, set(used), timeouts, os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"]


def test_links_are_narrow_all_groups_have_the_timeout_and_a_save_uses_gloo_alone(tmp_path):
    with Ranks(3) as fresh:
        kinds, used_in_saving, timeouts, ordered = fresh.run(groups_as_under_nccl, tmp_path)[0]
    assert kinds == {("link", 2), ("nccl", None), ("gloo", None)} and used_in_saving == {"gloo"}
    assert timeouts == [{4000}, {5000}] and ordered == "1"


def splits_in_a_world_that_is_bound_to_a_card():
    """As one made with `device_id` is. torch then has the ranks outside each new group split NCCL's communicator."""
    dist.init_process_group("gloo")
    dist.group.WORLD.bound_device_id = card = torch.device("cuda", 0)
    with mock.patch("torch.distributed.distributed_c10d._get_split_source") as communicator:
        host_group([0, 1])
    assert dist.group.WORLD.bound_device_id == card
    return communicator.return_value.perform_nocolor_split.call_count


def test_no_rank_waits_in_nccl_while_others_make_a_gloo_group():
    with Ranks(3) as fresh:
        assert fresh.run(splits_in_a_world_that_is_bound_to_a_card) == [0] * 3


def timeouts_and_a_slow_step():
    dist.init_process_group("gloo", timeout=timedelta(seconds=77))
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        stage, _ = stage_and_whole(accelerator_for(timeout_seconds=1, num_microbatches=1))
    stage.model.register_forward_pre_hook(lambda *_: time.sleep(2 if dist.get_rank() == 0 else 0))
    stage(**ragged_batch())
    return {call.kwargs["timeout"].total_seconds() for call in new_group.call_args_list}


def test_no_group_waits_less_than_the_default_one_so_a_slow_step_is_no_fault():
    with Ranks(2) as fresh:
        assert fresh.run(timeouts_and_a_slow_step) == [{77}] * 2
