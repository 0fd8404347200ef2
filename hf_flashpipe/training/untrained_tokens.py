"""Warns when adapters can't learn a special token, as its row in the embedding or the head is untrained and frozen."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.layers.quantized import is_4bit
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.weights.adapters import token_rows

_ROWS_PER_BLOCK = 4096
_TINY_NORM = 0.01  # of the median
_SAME_DIRECTION = 0.999  # in SmolLM2, trained tokens stay below 0.98


def warn_of_untrained_tokens(model: nn.Module, tokenizer: Any, rows: Sequence[Mapping[str, Any]]) -> None:
    """Collective. `rows` are some of the tokenised data, which show all that a template adds."""
    configs, base = getattr(model, "peft_config", {}).values(), without_adapters(model)
    if not configs or base is model:
        return
    family, tokenizer = Family.of(base), getattr(tokenizer, "tokenizer", tokenizer)  # it may be a processor
    ends = getattr(tokenizer or base.config.get_text_config(), "eos_token_id", None)
    used = {ends} if isinstance(ends, int) else set(ends or ())
    if rows:
        special = used.union(getattr(tokenizer, "added_tokens_decoder", ()))
        used = special.intersection(int(token) for row in rows for token in row["input_ids"])
    asked: Any = next(filter(None, (getattr(config, "trainable_token_indices", None) for config in configs)), [])
    by_module = asked if isinstance(asked, dict) else {family.embedding: asked}

    found: list[int] = []
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    for name in (family.embedding,) if is_tied else (family.embedding, family.head):
        module, chosen = (
            base.get_submodule(name),
            [i for key, ids in by_module.items() if name.endswith(key) for i in ids],
        )
        weight: Any = module.weight
        if (
            not weight.is_meta
            and not is_4bit(weight)
            and (chosen or not any(p.requires_grad for p in module.parameters()))
        ):
            found += find_untrained(weight, [token for token in used.difference(chosen) if token < len(weight)])
    untrained = sorted({token for held in gather_objects(found) for token in held})
    if untrained and own_rank() == 0:
        names = tokenizer.convert_ids_to_tokens(untrained) if tokenizer else [f"token {token}" for token in untrained]
        fix = token_rows(base.config, family, sorted({*untrained, *(i for ids in by_module.values() for i in ids)}))
        warnings.warn(
            f"The rows of {', '.join(names)} in the embedding or the head look untrained, and LoRA leaves them frozen. "
            "So the model can't learn these tokens, and won't stop if one ends its turn. To train them, set LoRA's "
            f"trainable_token_indices to {fix}.",
            stacklevel=1,
        )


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
