"""What all objectives share: each row's sums, which every rank gets after the step."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.kernels.loss import MEASURES, TokenScores, chunked_loss
from hf_flashpipe.models.batches import Documents, Microbatch
from hf_flashpipe.models.head import logit_cap
from hf_flashpipe.runtime.batch import Score


class RowScores(NamedTuple):
    """Each is (rows,), on the host, and a sum over the row's labelled tokens."""

    tokens: Tensor
    loss: Tensor  # before its division
    log_prob: Tensor
    entropy: Tensor  # these three are 0 unless the objective measures
    correct: Tensor
    mean_logit: Tensor


class RowObjective(abc.ABC):
    """Of one call of the model. Its rows are those of all the step's batches, one after another."""

    measures = False
    reports = False  # whether the caller wants `RowScores`, for which the ranks must meet once more
    given: Any = None  # what the last stage must know of this rank's rows

    @property
    def is_required(self) -> bool:
        """Whether a call would mean something else without it."""
        return self.measures

    def start(self, model: PreTrainedModel, documents: Documents, given: Sequence[Any], device: torch.device) -> None:
        """`given` is by batch."""
        self._model, self._documents = model, documents
        self._sums = torch.zeros(documents.row_count * self.reports, len(RowScores._fields) - 1, device=device)

    def groups(self) -> list[list[int]]:
        """The documents, by index, that must share a micro-batch, or a chain of them."""
        return [[index] for index in range(len(self._documents.lengths))]

    def counts(self) -> Tensor:
        """By row: its part of what the summed loss is divided by."""
        return self._documents.labels_by_row

    @abc.abstractmethod
    def score(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> Score: ...

    def preview(  # noqa: B027
        self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast
    ) -> None:
        """For an objective under which a slice's gradient depends on the other slices."""

    def collect(self, rows: slice) -> RowScores:
        """Collective."""
        if count_ranks() > 1:
            dist.all_reduce(self._sums)
        return RowScores(self._documents.labels_by_row[rows], *self._sums[rows].cpu().T)

    def _score_tokens(
        self, head: Any, output: Tensor, microbatch: Microbatch, weights: Tensor, **options: Any
    ) -> TokenScores:
        """`weights` are by document, and `options` are `chunked_loss`'s."""
        return chunked_loss(
            head,
            output.detach()[0, microbatch.labelled],
            microbatch.targets,
            microbatch.for_each_label(weights),
            vocabulary=self._model.config.get_text_config().vocab_size,
            softcap=logit_cap(self._model),
            measure=self.measures,
            **options,
        )

    def _record(self, microbatch: Microbatch, losses: Tensor, log_probs: Tensor, measures: Tensor | None) -> None:
        """The first two are by document, and `measures` by token."""
        sums = losses.new_zeros(len(losses), len(MEASURES)) if measures is None else microbatch.sum_labels(measures)
        self._sums.index_add_(0, microbatch.rows, torch.cat([losses[:, None], log_probs[:, None], sums], 1).float())


def at_labels(output: Tensor, microbatch: Microbatch, gradient: Tensor | None) -> Tensor | None:
    """From the gradient by the labelled tokens' hidden states to that by all of `output`."""
    return None if gradient is None else torch.zeros_like(output).index_copy_(1, microbatch.labelled, gradient[None])
