"""A stage's tensors as its checkpoint has them. Fused experts, for one, are stored as a matrix each."""

from collections.abc import Iterator, Mapping

from torch import Tensor
from transformers import PreTrainedModel

from hf_flashpipe.checkpoints.pieces import Entry
from hf_flashpipe.models.experts.four_bits import as_loadable
from hf_flashpipe.models.families import layer_name
from hf_flashpipe.models.transformers_private import as_stored


class StoredForm(Mapping[str, Tensor]):
    """Converting may copy, so it is done for one layer at a time, as that is asked for."""

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            groups.setdefault(layer_name(name), {})[name] = tensor

        self._model = model
        self._latest = dict[str, Tensor]()
        self.entries = dict[str, Entry]()
        self._sources = dict[str, dict[str, Tensor]]()
        for group in groups.values():
            for name, empty in as_stored(model, as_loadable(model, group, without_values=True)).items():
                self.entries[name], self._sources[name] = Entry(empty.dtype, empty.shape), group

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._latest:
            source = self._sources[name]
            self._latest = {}  # first, to make room
            self._latest = as_stored(self._model, as_loadable(self._model, source))
        return self._latest[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
