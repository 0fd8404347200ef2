"""A recipe's `objective`, and the batches that each takes."""

from typing import Annotated, Any, get_type_hints

import torch
from datasets import Dataset
from pydantic import StrictBool
from torch import Tensor

from hf_flashpipe.data.formats.readers import NO_LABEL
from hf_flashpipe.models.objectives.preferences import DPO, KTO
from hf_flashpipe.recipes.padding import pad_rows
from hf_flashpipe.validation import Mistakes, checked, one_of, refuse_unknown_keys, valid_values

_OBJECTIVES = {"sft": None, "dpo": DPO, "kto": KTO}


def read_objective(section: str | dict[str, Any] | None) -> tuple[DPO | KTO | None, bool]:
    """From a name, or the name with its settings. The second result is `disable_dropout`."""
    fields: dict[str, Any] = {"name": section} if isinstance(section, str) else dict(section or {"name": "sft"})
    name = checked(Annotated[object, one_of(*_OBJECTIVES)], fields.pop("name", None), "objective.name")
    if (kind := _OBJECTIVES[name]) is None:
        refuse_unknown_keys(fields, ["name"], "objective")
        return None, False
    if isinstance(fields.get("loss_type"), str):
        fields["loss_type"] = [fields["loss_type"]]
    known = get_type_hints(kind, include_extras=True) | {"disable_dropout": StrictBool}
    with Mistakes() as mistakes:
        valid_values(fields, known, "objective", mistakes, strict=None)
    disables_dropout = fields.pop("disable_dropout", True)
    return checked(kind, fields, "objective"), disables_dropout


def pad_pairs(rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    """All first halves, then all second ones."""
    halves = [
        {
            name: row[name][slice(row["second"], None) if is_second else slice(row["second"])]
            for name in ("input_ids", "labels")
        }
        for is_second in (False, True)
        for row in rows
    ]
    return pad_rows(halves)


def pad_judged(rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    return pad_pairs(rows) | {"desirable": torch.tensor([row["desirable"] for row in rows])}


class WithMismatched(torch.utils.data.Dataset[dict[str, Any]]):
    """After each row, its prompt with the answer of the row before. KTO estimates its divergence from those."""

    def __init__(self, rows: Dataset, max_length: int) -> None:
        self._rows, self._max_length = rows, max_length

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        own, other = self._rows[index], self._rows[index - 1]
        end, start = (next(n for n, label in enumerate(row["labels"]) if label != NO_LABEL) for row in (own, other))
        joined = {
            name: own[name] + (own[name][:end] + other[name][start:])[: self._max_length]
            for name in ("input_ids", "labels")
        }
        return joined | {"second": own["length"]} | {name: own[name] for name in ("desirable", "pictures", "place")}
