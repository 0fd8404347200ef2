"""A loss on the summed log-probabilities of whole rows, as preference tuning has."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.loss import fit_one_chunk
from hf_flashpipe.models.batches import Documents, Microbatch
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.objectives.base import RowObjective, at_labels
from hf_flashpipe.runtime.batch import Score

# From log-probabilities (groups, rows in each) and the caller's data (groups, rows in each, values) to (groups,).
GroupLoss = Callable[[Tensor, Tensor], Tensor]


class SequenceObjective(RowObjective):
    """The mean over groups of rows, each of which stays in one micro-batch.

    The batch holds the first row of every group, then the second, and so on: `data` is (rows in each, groups, values).
    """

    measures = reports = True

    def __init__(self, loss: GroupLoss, data: Tensor) -> None:
        self._loss = loss
        self.given = data.cpu()
        self._size = len(data)

    def start(self, model: PreTrainedModel, documents: Documents, given: Sequence[Any], device: torch.device) -> None:
        super().start(model, documents, given, device)
        if documents.rows != list(range(documents.row_count)):
            raise FlashPipeError("A preference batch has a row that is empty or packed. Give one document in each.")
        self._data = torch.cat([data.flatten(0, 1) for data in given]).to(device)
        self._trains_head = any(p.requires_grad for p in model.get_submodule(Family.of(model).head).parameters())

    def groups(self) -> list[list[int]]:
        batches = torch.arange(self._documents.row_count).split(self._documents.batch_rows)
        return [group for rows in batches for group in rows.view(self._size, -1).T.tolist()]

    def counts(self) -> Tensor:
        return torch.full((self._documents.row_count,), 1 / self._size, dtype=torch.float64)

    def score(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> Score:
        """A token's weight is known only once all its group is scored, which for many tokens takes several chunks."""
        run_head, ones = autocast(head.__call__), torch.ones_like(microbatch.weights)
        vocabulary, training = self._model.config.get_text_config().vocab_size, torch.is_grad_enabled()

        def weigh(losses: Tensor) -> Tensor:
            log_probs = -microbatch.sum_labels(losses.detach()).requires_grad_()
            total = (self._losses(log_probs, microbatch) * microbatch.gradient_weights).sum()
            return -torch.autograd.grad(total, log_probs)[0]

        def reweigh(losses: Tensor) -> Tensor:
            return microbatch.for_each_label(weigh(losses))

        if not training or fit_one_chunk(len(microbatch.targets), vocabulary):
            scores = self._score_tokens(run_head, output, microbatch, ones, reweigh=reweigh)
            gradient = scores.gradient
        elif self._trains_head:
            with torch.no_grad():
                scores = self._score_tokens(run_head, output, microbatch, ones)
            gradient = self._score_tokens(run_head, output, microbatch, weigh(scores.losses)).gradient
        else:  # each token's gradient is then its own, and can be scaled afterwards
            scores = self._score_tokens(run_head, output, microbatch, ones)
            gradient = cast(Tensor, scores.gradient).mul_(reweigh(scores.losses)[:, None])
        losses = self._losses(log_probs := -microbatch.sum_labels(scores.losses), microbatch)
        self._record(microbatch, losses, log_probs, scores.measures)
        return Score((losses * microbatch.weights).sum(), at_labels(output, microbatch, gradient))

    def _losses(self, log_probs: Tensor, microbatch: Microbatch) -> Tensor:
        """By row, each with an equal share of its group's."""
        data = self._data[microbatch.rows].unflatten(0, (-1, self._size))
        return self._loss(log_probs.view(-1, self._size), data).repeat_interleave(self._size) / self._size
