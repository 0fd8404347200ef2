"""`resize_token_embeddings` on a stage."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.placeholders import Skipped

_ROWS_PER_BLOCK = 4096
_SIZE_ATTRIBUTES = ("num_embeddings", "out_features")


def with_rows(table: Tensor, count: int, deviation: float | None = None) -> Tensor:
    """New rows are the mean of the others, or else normal, and the same on every rank."""
    shape = (max(0, count - len(table)), *table.shape[1:])
    if deviation is None:
        new = torch.stack([block.float().sum(0) for block in table.split(_ROWS_PER_BLOCK)]).sum(0) / len(table)
    else:
        new = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * deviation * (table.ndim > 1)
    return torch.cat([table[:count], new.to(table).expand(shape)])


@torch.no_grad()
def resize_tables(model: PreTrainedModel, count: int, mean_resizing: bool) -> None:
    """In place, so that a tied weight stays one. Another stage's table has a size here too."""
    family, config = Family.of(model), model.config.get_text_config()
    modules = [model.get_submodule(name) for name in (family.embedding, family.head)]
    if any(True for module in modules for _ in module.children()):
        raise FlashPipeError("The embedding or the head has adapters. Call resize_token_embeddings before adding them.")
    deviation = None if mean_resizing else getattr(config, "initializer_range", 0.02)
    resized: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        vars(module).update({name: count for name in _SIZE_ATTRIBUTES if name in vars(module)})
        if isinstance(module, Skipped) and module.weight.is_meta:
            module.table.weight = module.weight.new_empty(count, module.weight.shape[1])
        for name, table in list(module.named_parameters()):
            if table not in resized:
                resized[table] = nn.Parameter(with_rows(table, count, deviation), table.requires_grad)
            setattr(module, name, resized[table])
    config.vocab_size = count
