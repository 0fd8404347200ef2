"""torch.distributed.pipelining's 1F1B, with an even split and each step padded to its longest row."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks.race.job import ADAMW, NO_LABEL, Clock, Job, count_labels
from hf_flashpipe.distributed.ranks import count_ranks, own_rank
from hf_flashpipe.models.exactness.check import find_family
from hf_flashpipe.models.placeholders import Skipped, keep_only
from hf_flashpipe.planner.cuts.partition import even_partition
from hf_flashpipe.recipes.padding import pad_rows


class _Stage(nn.Module):
    """Padding on the right needs no mask, so attention keeps its fused causal path."""

    def __init__(self, model: Any, job: Job) -> None:
        super().__init__()
        self.model, self.job = model, job

    def forward(self, entering: Tensor) -> Tensor:
        with self.job.autocast():
            inputs = {"inputs_embeds" if own_rank() else "input_ids": entering}
            hidden = self.model.model(**inputs).last_hidden_state
            return hidden if isinstance(self.model.lm_head, Skipped) else self.model.lm_head(hidden)


def _loss(labelled: int, logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum") / labelled


def torch_pipelining(job: Job, clock: Clock) -> None:
    model, rank, last = job.load_whole(), own_rank(), count_ranks() - 1
    layers, ends = model.config.num_hidden_layers, dist.new_group([0, last])
    (family := find_family(type(model), model.config)).attach_to(model)
    keep_only(model, family.modules(even_partition(layers, last + 1)[rank]))
    module = _Stage(model, job).to(job.device)
    optimizer = torch.optim.AdamW(module.parameters(), **ADAMW, fused=True)

    for batch in job.batches:
        padded = {name: values.to(job.device) for name, values in pad_rows(list(batch)).items()}
        input_ids, targets = padded["input_ids"], nn.functional.pad(padded["labels"][:, 1:], (0, 1), value=NO_LABEL)
        microbatches = max(last + 1, len(batch) // job.rows_per_microbatch)
        stage = _stage_for(module, input_ids[: len(batch) // microbatches])
        schedule = Schedule1F1B(stage, microbatches, functools.partial(_loss, count_labels(batch)), scale_grads=False)
        losses: list[Tensor] = []
        schedule.step(*[input_ids] * (rank == 0), target=targets, losses=losses, return_outputs=False)
        if model.config.tie_word_embeddings and rank in (0, last):  # it leaves this to its caller
            dist.all_reduce(model.model.embed_tokens.weight.grad, group=ends)
        optimizer.step()
        optimizer.zero_grad()
        total = sum((loss.detach() for loss in losses), torch.zeros((), device=job.device))
        dist.all_reduce(total)
        clock.step_done(total)


def _stage_for(module: _Stage, input_ids: Tensor) -> PipelineStage:
    """A stage's shapes are fixed, so each step needs a new one. Giving them spares it a trial pass."""
    config, job, is_last = module.model.config, module.job, own_rank() == count_ranks() - 1

    def like(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(*input_ids.shape, width, dtype=dtype, device="meta", requires_grad=True)

    entering = like(config.hidden_size) if own_rank() else input_ids.to("meta")
    logits = like(config.vocab_size, torch.bfloat16 if job.bf16 else torch.float32)
    leaving = logits if is_last else like(config.hidden_size)
    return PipelineStage(module, own_rank(), count_ranks(), job.device, entering, leaving)
