"""What users would pick instead, each through its own API."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoTokenizer, DataCollatorWithFlattening, PrinterCallback, TrainerCallback

from benchmarks.race.job import ADAMW, Clock, Job, Row, count_labels
from hf_flashpipe.distributed.ranks import count_ranks, own_rank


def trl_default(job: Job, clock: Clock) -> None:
    """Its own batch size, padding and checkpointing."""
    _trl(job, clock)


def trl_best(job: Job, clock: Clock) -> None:
    rows = job.rows_per_pass
    _trl(job, clock, per_device_train_batch_size=rows, padding_free=rows > 1, gradient_checkpointing=job.checkpointing)


def _trl(job: Job, clock: Clock, **options: Any) -> None:
    from trl import SFTConfig, SFTTrainer

    class Report(TrainerCallback):
        def on_log(self, *_: Any, **kwargs: Any) -> None:
            if "loss" in kwargs["logs"]:
                clock.step_done(kwargs["logs"]["loss"])

    per_device = len(job.batches[0]) // count_ranks()
    at_once = min(per_device, options.pop("per_device_train_batch_size", SFTConfig.per_device_train_batch_size))
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            folder,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=per_device // at_once,
            max_steps=len(job.batches),
            train_sampling_strategy="sequential",
            max_length=None,
            learning_rate=ADAMW["lr"],
            lr_scheduler_type="constant",
            max_grad_norm=0,
            bf16=job.bf16,
            use_cpu=job.device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        rows = Dataset.from_list([row for batch in job.batches for row in batch])
        tokenizer = AutoTokenizer.from_pretrained(job.model)
        trainer = SFTTrainer(
            job.load_whole(), args, train_dataset=rows, processing_class=tokenizer, callbacks=[Report()]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def ddp(job: Job, clock: Clock) -> None:
    model = torch.nn.parallel.DistributedDataParallel(job.load_whole().to(job.device), gradient_as_bucket_view=True)
    _data_parallel(job, clock, model, lambda last: contextlib.nullcontext() if last else model.no_sync())


def fsdp2(job: Job, clock: Clock) -> None:
    """Its fastest form, which gathers the weights and reduces the gradients once a step.

    A job that needs checkpointing is short of memory, so there it shards as usual.
    """
    model, frugal = job.load_whole(), job.checkpointing
    precision = MixedPrecisionPolicy(torch.bfloat16 if job.bf16 else None, torch.float32)
    mesh = init_device_mesh(job.device.type, (count_ranks(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=frugal, mp_policy=precision)

    def syncing(last: bool) -> contextlib.AbstractContextManager[None]:
        model.set_requires_gradient_sync(last or frugal)
        model.set_reshard_after_backward(last or frugal)
        return contextlib.nullcontext()

    _data_parallel(job, clock, model, syncing)


def _data_parallel(
    job: Job, clock: Clock, model: Any, syncing: Callable[[bool], contextlib.AbstractContextManager[Any]]
) -> None:
    """Rows are shared out as by a DistributedSampler, and each pass takes a few, end to end with no padding."""
    optimizer, flatten = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True), DataCollatorWithFlattening()
    for batch in job.batches:
        passes = _in_runs(batch[own_rank() :: count_ranks()], job.rows_per_pass)
        total = torch.zeros((), device=job.device)
        for number, rows in enumerate(passes, 1):
            inputs = {name: values.to(job.device) for name, values in flatten(list(rows)).items()}
            with syncing(number == len(passes)):
                with job.autocast():
                    loss = model(**inputs, num_items_in_batch=count_labels(batch)).loss
                (loss * count_ranks()).backward()  # the gradients are averaged
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        clock.step_done(total)


def _in_runs(rows: Sequence[Row], length: int) -> list[Sequence[Row]]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]
