"""Evaluation that also returns what a function makes of each row's logits."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import concatenate, send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.kernels.loss import capped
from hf_flashpipe.models.batches import NO_LABEL, Documents, Microbatch
from hf_flashpipe.models.head import logit_cap
from hf_flashpipe.models.objectives.base import RowScores
from hf_flashpipe.models.objectives.tokens import TokenObjective
from hf_flashpipe.runtime.batch import Score
from hf_flashpipe.torch_private import tree_leaves

_SMALL_SHARE = 1 / 32  # of a row's logits

Reduction = Callable[[Tensor, Any], Any]  # of logits and labels, as `preprocess_logits_for_metrics` is


class PredictingObjective(TokenObjective):
    """The device holds one row's logits at a time. Those of padding are 0."""

    reports = True
    predictions: Any = None  # for this rank's rows, after the step

    def __init__(self, labels: Tensor, reduce: Reduction | None) -> None:
        super().__init__()
        self.given = labels.cpu()
        self._reduce = reduce or (lambda logits, _: logits)
        self._predictions: dict[int, Any] = {}
        self._parts = defaultdict[int, list[tuple[Tensor, Tensor]]](list)  # of a row in slices: columns and logits

    def start(self, model: PreTrainedModel, documents: Documents, given: Sequence[Any], device: torch.device) -> None:
        super().start(model, documents, given, device)
        self._labels = [row for labels in given for row in labels.to(device)]
        self._width = max(len(labels.T) for labels in given)
        self._tokens_left = Counter[int]()
        for row, length in zip(documents.rows, documents.lengths, strict=True):
            self._tokens_left[row] += length

    def groups(self) -> list[list[int]]:
        rows = self._documents.rows
        return [list(group) for _, group in itertools.groupby(range(len(rows)), rows.__getitem__)]

    def score(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> Score:
        start, by_document = 0, zip(microbatch.host_rows, microbatch.lengths, strict=True)
        for row, documents in itertools.groupby(by_document, itemgetter(0)):
            tokens = slice(start, start := start + sum(length for _, length in documents))
            own = capped(autocast(head.__call__)(output[0, tokens]).float(), logit_cap(self._model))
            self._parts[row].append((microbatch.columns[tokens], own))
            self._tokens_left[row] -= len(own)
            if not self._tokens_left[row]:
                self._predict(row, self._parts.pop(row))
        return super().score(head, output, microbatch, autocast)

    def collect(self, rows: slice) -> RowScores:
        if self._predictions:  # a row of padding alone has run nowhere
            columns, vocabulary = (
                self._sums.new_empty(0, dtype=torch.long),
                self._model.config.get_text_config().vocab_size,
            )
            for row in set(range(len(self._labels))).difference(self._documents.rows):
                self._predict(row, [(columns, self._sums.new_empty(0, vocabulary))])
        on_host = send_to_device(self._predictions, "cpu")
        found = {row: value for held in gather_objects(on_host) for row, value in held.items()}
        self.predictions = concatenate([found[row] for row in range(len(found))[rows]])
        return super().collect(rows)

    def _predict(self, row: int, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """As in the Trainer, rows that are shorter than another rank's are filled up with -100."""
        labels = self._labels[row]
        logits = parts[0][1].new_zeros(self._width, parts[0][1].shape[1])
        for columns, own in parts:
            logits.index_copy_(0, columns, own)
        logits[len(labels) :] = NO_LABEL
        labels = nn.functional.pad(labels, (0, self._width - len(labels)), value=NO_LABEL)
        reduced = self._reduce(logits[None], labels[None])
        size = sum(leaf.nbytes for leaf in tree_leaves(reduced) if isinstance(leaf, Tensor))
        # The host would wait for a copy, so what is small stays until the step has ended.
        self._predictions[row] = reduced if size <= _SMALL_SHARE * logits.nbytes else send_to_device(reduced, "cpu")
