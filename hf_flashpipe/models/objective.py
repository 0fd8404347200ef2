"""What a language model is trained for."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_flashpipe.kernels.loss import chunked_cross_entropy
from hf_flashpipe.models.batches import Documents, Microbatch
from hf_flashpipe.runtime.batch import Objective, Score


class DocumentObjective(Objective, Protocol):
    def groups(self, documents: Documents) -> list[list[int]]:
        """The documents, by index, that must share a micro-batch."""

    def denominator(self, documents: Documents) -> float:
        """What the sum of the step's losses is divided by."""


@dataclass(frozen=True)
class CrossEntropy:
    """The mean over labelled tokens."""

    config: PreTrainedConfig

    def groups(self, documents: Documents) -> list[list[int]]:
        return [[index] for index in range(len(documents.lengths))]

    def denominator(self, documents: Documents) -> float:
        return documents.labelled_tokens

    def score(self, head: nn.Module, output: Tensor, microbatch: Microbatch, autocast: torch.autocast) -> Score:
        loss, gradient = chunked_cross_entropy(
            autocast(head.__call__),
            output.detach()[0, microbatch.labelled],
            microbatch.targets,
            vocabulary=self.config.vocab_size,
            weight=microbatch.loss_weight,
            softcap=getattr(self.config, "final_logit_softcapping", None),
        )
        if gradient is not None:
            gradient = torch.zeros_like(output).index_copy_(1, microbatch.labelled, gradient[None])
        return Score(loss, gradient)
