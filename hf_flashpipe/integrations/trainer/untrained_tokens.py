"""Special tokens that adapters can't learn, as their rows in the embedding or the head are untrained and frozen."""

import json
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_flashpipe.console import report
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.placeholders import Skipped, whole_again
from hf_flashpipe.models.weights.peft_private import add_trainable_tokens
from hf_flashpipe.models.weights.writing import adapter_folder
from hf_flashpipe.runtime.layers.quantized import is_quantized

_ROWS_PER_BLOCK = 4096
_TINY_NORM = 0.01  # of the median
_SAME_DIRECTION = 0.999  # in SmolLM2, trained tokens stay below 0.98


@dataclass(frozen=True)
class UntrainedTokens:
    names: list[str]
    indices: list[int] | dict[str, list[int]]  # the `trainable_token_indices` that train them, and all that was before
    can_be_added: bool

    @classmethod
    def find(cls, model: Any, tokenizer: Any, texts: Sequence[Iterable[int]]) -> Self | None:
        """Collective. `texts` are some of the tokenised data, which show all that a template adds."""
        if (base := without_adapters(model)) is model or not Family.of(base).predicts_tokens:
            return None
        family, tokenizer = Family.of(base), getattr(tokenizer, "tokenizer", tokenizer)  # it may be a processor
        used, config = _special_tokens_in(texts, tokenizer, base), model.active_peft_config
        asked = getattr(config, "trainable_token_indices", None) or []
        by_key = asked if isinstance(asked, dict) else {family.embedding: asked}
        tables, is_tied = (family.embedding, family.head), getattr(base.config, "tie_word_embeddings", False)
        chosen = {name: [n for key, ids in by_key.items() if name.endswith(key) for n in ids] for name in tables}

        found, adapted = list[int](), list[str]()
        for name in tables:
            table = base.get_submodule(name)
            if isinstance(table, Skipped):
                continue
            weight: Any = next(part.weight for part in table.modules() if hasattr(part, "weight"))  # it may be wrapped
            trained = [own for own, parameter in table.named_parameters() if parameter.requires_grad]
            if is_quantized(weight) or any("trainable_tokens" not in own for own in trained):
                adapted.append(name)
            elif name == family.embedding or not is_tied:
                found += find_untrained(weight, [n for n in used.difference(chosen[name]) if n < len(weight)])
        held = gather_objects((found, adapted))
        if not (untrained := sorted({token for found, _ in held for token in found})):
            return None

        frozen = [name for name in tables if not any(name in adapted for _, adapted in held)]
        with_new = {name.rpartition(".")[2]: list(dict.fromkeys(chosen[name] + untrained)) for name in frozen}
        return cls(
            tokenizer.convert_ids_to_tokens(untrained) if tokenizer else [f"token {token}" for token in untrained],
            next(iter(with_new.values())) if is_tied else with_new,
            hasattr(config, "trainable_token_indices") and not (is_tied and len(frozen) < len(tables)),
        )

    def train_or_warn(self, model: Any, checkpoint: Path | None, *, may_add: bool) -> bool:
        """Add their rows to the adapters and return True, unless the run that is resumed began without them."""
        if may_add and self.can_be_added and (checkpoint is None or self._were_trained_in(checkpoint, model)):
            self._train_in(model)
            return True
        self._warn()
        return False

    def _were_trained_in(self, checkpoint: Path, model: Any) -> bool:
        path = adapter_folder(checkpoint, model.active_adapter) / ADAPTER_CONFIG_NAME
        return path.exists() and json.loads(path.read_bytes()).get("trainable_token_indices") == self.indices

    def _train_in(self, model: Any) -> None:
        """Another adapter with no rows, such as TRL's reference, gets them frozen, or PEFT 0.21 can't save it."""
        active, base = model.active_adapter, without_adapters(model)
        bare = [name for name, config in model.peft_config.items() if not config.trainable_token_indices]
        with whole_again(base):
            for name in dict.fromkeys([active, *bare]):
                model.peft_config[name].trainable_token_indices = self.indices
                add_trainable_tokens(base, model.peft_config[name], name, is_active=name == active)
        if own_rank() == 0:
            report(f"{self._finding}, so they train too, as trainable_token_indices={self.indices}.")

    def _warn(self) -> None:
        if own_rank() == 0:
            warnings.warn(
                f"{self._finding}, and the adapters leave them frozen. So the model can't learn these, and "
                f"won't stop if one ends its turn. To train them, set trainable_token_indices to {self.indices}.",
                stacklevel=1,
            )

    @property
    def _finding(self) -> str:
        return f"The rows of {', '.join(self.names)} in the embedding or the head look untrained"


def _special_tokens_in(texts: Sequence[Iterable[int]], tokenizer: Any, model: PreTrainedModel) -> set[int]:
    """With none to look at, the end tokens."""
    ends = getattr(tokenizer or model.config.get_text_config(), "eos_token_id", None)
    special = {ends} if isinstance(ends, int) else set(ends or ())
    if not texts:
        return special
    special.update(getattr(tokenizer, "added_tokens_decoder", ()))
    return special.intersection(int(token) for text in texts for token in text)


@torch.no_grad()
def find_untrained(embedding: Tensor, candidates: Sequence[int]) -> list[int]:
    """Weight decay takes an unseen token's row to zero, as in Llama-3. In a head, the loss instead pushes all unseen
    tokens the same way, as in SmolLM2. A row that was just added is the mean of the others.
    """
    rows = embedding[list(candidates)].float()
    norms, alike, total = [], torch.zeros(len(rows), device=rows.device), rows.new_zeros(embedding.shape[1])
    for block in map(Tensor.float, embedding.split(_ROWS_PER_BLOCK)):
        norms.append(block.norm(dim=1))
        total += block.sum(0)
        alike += (normalize(rows) @ normalize(block).T > _SAME_DIRECTION).sum(1)
    alike += normalize(rows) @ normalize(total, dim=0) > _SAME_DIRECTION
    untrained = (rows.norm(dim=1) < _TINY_NORM * torch.cat(norms).median()) | (alike > 1)  # one is the token itself
    return [token for token, flag in zip(candidates, untrained.tolist(), strict=True) if flag]
