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
    """The mean over groups of rows, each of which stays in one micro-batch, or in one chain of slices.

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
        # By row, as the previews of its slices have found them.
        self._log_probs, self._weights = torch.zeros(2, documents.row_count, device=device)
        self._trains_head = any(p.requires_grad for p in model.get_submodule(Family.of(model).head).parameters())

    def groups(self) -> list[list[int]]:
        batches = torch.arange(self._documents.row_count).split(self._documents.batch_rows)
        return [group for rows in batches for group in rows.view(self._size, -1).T.tolist()]

    def counts(self) -> Tensor:
        return torch.full((self._documents.row_count,), 1 / self._size, dtype=torch.float64)

    def score(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> Score:
        """A token's weight is known only once all its group is scored, which for many tokens takes several chunks."""
        run_head, ones = autocast(head.__call__), torch.ones_like(microbatch.weights)
        if microbatch.slice:
            return self._score_slice(run_head, output, microbatch)
        vocabulary, training = self._model.config.get_text_config().vocab_size, torch.is_grad_enabled()

        def weigh(losses: Tensor) -> Tensor:
            return self._slopes(-microbatch.sum_labels(losses.detach()), microbatch.rows) * microbatch.gradient_weights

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
        losses = self._losses(log_probs := -microbatch.sum_labels(scores.losses), microbatch.rows)
        self._record(microbatch, losses, log_probs, scores.measures)
        return Score((losses * microbatch.weights).sum(), at_labels(output, microbatch, gradient))

    @torch.no_grad()
    def preview(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> None:
        assert microbatch.slice is not None and microbatch.chain_rows is not None
        scores = self._score_tokens(autocast(head.__call__), output, microbatch, microbatch.weights)
        log_probs = -microbatch.sum_labels(scores.losses)
        self._record(microbatch, torch.zeros_like(log_probs), log_probs, scores.measures)
        if not microbatch.slice.start:  # a step may be run again
            self._log_probs.index_fill_(0, microbatch.chain_rows, 0)
        self._log_probs.index_add_(0, microbatch.rows, log_probs.float())
        self._weights.index_copy_(0, microbatch.rows, microbatch.weights)

    def _score_slice(self, run_head: Any, output: Tensor, microbatch: Microbatch) -> Score:
        """The last slice gives the loss of all its chain."""
        assert microbatch.slice is not None and microbatch.chain_rows is not None
        rows, loss, gradient = microbatch.chain_rows, self._log_probs.new_zeros(()), None
        if microbatch.slice.is_last:
            losses = self._losses(self._log_probs[rows], rows)
            self._sums[:, 0].index_add_(0, rows, losses)
            loss = (losses * self._weights[rows]).sum()
        if torch.is_grad_enabled():
            slopes = torch.zeros_like(self._log_probs).index_copy_(0, rows, self._slopes(self._log_probs[rows], rows))
            weights = slopes[microbatch.rows] * microbatch.gradient_weights
            gradient = self._score_tokens(run_head, output, microbatch, weights).gradient
        return Score(loss, at_labels(output, microbatch, gradient))

    def _slopes(self, log_probs: Tensor, rows: Tensor) -> Tensor:
        """Of the summed losses, by each row's cross-entropy."""
        log_probs = log_probs.requires_grad_()
        return -torch.autograd.grad(self._losses(log_probs, rows).sum(), log_probs)[0]

    def _losses(self, log_probs: Tensor, rows: Tensor) -> Tensor:
        """By row, each with an equal share of its group's."""
        data = self._data[rows].unflatten(0, (-1, self._size))
        return self._loss(log_probs.view(-1, self._size), data).repeat_interleave(self._size) / self._size
