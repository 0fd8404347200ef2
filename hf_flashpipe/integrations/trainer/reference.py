"""The reference model's log-probability of each row's answer."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from datasets.utils import tqdm
from safetensors.torch import load_file, save
from torch import Tensor, nn

from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.objectives.tokens import TokenObjective
from hf_flashpipe.pipeline.pipeline import evaluating
from hf_flashpipe.runtime.sharing import Sharing

Rows = dict[str, Tensor]  # padded input_ids, attention_mask and labels, and perhaps pictures

PICTURE_DIGESTS = "picture_digests"  # by row, and 0 for none. Rows with the same tokens may show other pictures
_FILE = "reference.safetensors"


def for_the_model(rows: Rows) -> Rows:
    return {name: values for name, values in rows.items() if name != PICTURE_DIGESTS}


def log_probs_of(model: nn.Module, rows: Rows) -> Tensor:
    """Collective."""
    objective = TokenObjective()
    objective.reports = True
    with torch.no_grad(), evaluating(model):
        return model(**for_the_model(rows), objective=objective, output_router_logits=False).rows.log_prob


class Reference:
    """It is `other`, or else `model` as it starts: without its adapters, or by values that are computed first.

    Its methods are collective, but for `save` and `load`.
    """

    def __init__(self, model: nn.Module, sharing: Callable[[], Sharing], other: nn.Module | None, stores: bool) -> None:
        self._model, self._sharing, self._other = model, sharing, other
        self._switches = other is None and hasattr(model, "peft_config") and not stores
        self.stores = stores or not (self._switches or other is not None)
        self._stored: dict[int, float] = {}  # by the row's tokens, so that no order or split of the data matters

    def log_probs(self, rows: Rows, *, is_untrained: bool) -> Tensor:
        if not self.stores:
            return self._compute(rows)
        if any(self._sharing().gather(not self._stored.keys() >= set(keys := _keys(rows)))):
            if not (is_untrained or self._other is not None):
                raise FlashPipeError(
                    "These rows have no reference log-probabilities, and the reference model is gone once training "
                    "starts. Give them to the trainer beforehand, with a collator that draws nothing at random."
                )
            self._store(rows)
        return torch.tensor([self._stored[key] for key in keys])

    def precompute(self, dataset: Any, collate: Callable[[list[Any]], Rows], batch_size: int) -> None:
        """Each item is scored once, though every rank may have it."""
        sharing, lacking = self._sharing(), {}
        for index in range(len(dataset)):
            if not self._stored.keys() >= set(keys := _keys(collate([dataset[index]]))):
                lacking[tuple(keys)] = index
        held = sharing.gather(set(lacking))
        holders = {keys: [batch for batch, own in enumerate(held) if keys in own] for keys in lacking}
        own = [lacking[keys] for keys, among in holders.items() if among[sum(keys) % len(among)] == sharing.index]
        starts = range(0, max(sharing.gather(len(own))), batch_size)
        for start in tqdm(starts, "Reference log-probabilities", delay=1, disable=own_rank() > 0):
            if signals.is_deferring() and (number := signals.agreed()):
                raise signals.exit_for(number)
            self._store(collate([dataset[index] for index in own[start : start + batch_size] or [0]]))

    def save(self, folder: Path) -> None:
        if self._stored:
            tensors = {"keys": torch.tensor([*self._stored]), "log_probs": torch.tensor([*self._stored.values()])}
            (folder / _FILE).write_bytes(save(tensors))

    def load(self, folder: Path) -> None:
        if (folder / _FILE).exists():
            tensors = load_file(folder / _FILE)
            self._stored |= zip(tensors["keys"].tolist(), tensors["log_probs"].tolist(), strict=True)

    def _store(self, rows: Rows) -> None:
        for found in self._sharing().gather(list(zip(_keys(rows), self._compute(rows).tolist(), strict=True))):
            for key, value in found:
                self._stored.setdefault(key, value)

    def _compute(self, rows: Rows) -> Tensor:
        with self._as_reference():
            return log_probs_of(self._other or self._model, rows)

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[None]:
        """No backward may run in here: switching adapters off also freezes them. TRL names a copy of one `ref`."""
        model: Any = self._model
        with contextlib.ExitStack() as stack:
            if self._switches and "ref" in model.peft_config:
                stack.callback(model.set_adapter, model.active_adapter)
                model.set_adapter("ref")
            elif self._switches:
                stack.enter_context(model.disable_adapter())
            yield


def _keys(rows: Rows) -> Sequence[int]:
    tokens, real = (
        torch.stack([rows["input_ids"], rows["labels"]], -1).long().cpu(),
        rows["attention_mask"].bool().cpu(),
    )
    digests = (
        hashlib.blake2b(row[kept].numpy().tobytes(), digest_size=8) for row, kept in zip(tokens, real, strict=True)
    )
    pictures = rows[PICTURE_DIGESTS].tolist() if PICTURE_DIGESTS in rows else [0] * len(tokens)
    return [int.from_bytes(digest.digest(), signed=True) ^ own for digest, own in zip(digests, pictures, strict=True)]
