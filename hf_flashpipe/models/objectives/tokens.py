"""The mean of a loss over the labelled tokens."""

import itertools

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.kernels.loss import TokenLoss
from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.objectives.base import RowObjective, at_labels
from hf_flashpipe.runtime.batch import Score


class TokenObjective(RowObjective):
    """By default the loss is cross-entropy."""

    def __init__(self, token_loss: TokenLoss | None = None) -> None:
        self.token_loss = token_loss

    @property
    def is_required(self) -> bool:
        return self.measures or self.token_loss is not None

    def score(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> Score:
        pieces = self._labels_by_batch(microbatch) if self.token_loss and self.reports else None
        run_head, weights = autocast(head.__call__), microbatch.gradient_weights
        scores = self._score_tokens(run_head, output, microbatch, weights, token_loss=self.token_loss, pieces=pieces)
        losses = microbatch.sum_labels(scores.losses)
        if self.reports:
            self._record(microbatch, losses, -losses * (self.token_loss is None), scores.measures)
        return Score((losses * microbatch.weights).sum(), at_labels(output, microbatch, scores.gradient))

    def _labels_by_batch(self, microbatch: Microbatch) -> list[int]:
        """A function that gives only the sum over its tokens must not see those of two ranks' batches at once."""
        batches = self._documents.batch_of_row[list(microbatch.host_rows)].tolist()
        runs = itertools.groupby(zip(batches, microbatch.host_label_counts, strict=True), lambda pair: pair[0])
        return [sum(count for _, count in run) for _, run in runs]


def cross_entropy_of(model: PreTrainedModel) -> TokenObjective:
    """For micro-batches that are run outside a pipeline."""
    objective = TokenObjective()
    objective._model = model
    return objective
