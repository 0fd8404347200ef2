"""What a model's parts are called, and how they must be run. `exactness` finds that out."""

import functools
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import ModelOutput

from hf_flashpipe.planner.profile import Stretch

RANDOMNESS = re.compile("drop|jitter")  # in the name of a config's field
NO_HEAD = "flashpipe_no_head"  # a module without weights, which ends a model that is only a backbone


class Half(NamedTuple):
    """A layer's attention or its MLP, with their norms: what adds one branch to the residual stream."""

    name: str  # of its largest module, which stands for it in a plan
    modules: tuple[str, ...]
    results: tuple[int, ...]  # of each, as `Family.layer_results`


class Stream(NamedTuple):
    """The residual stream's shape, which is (*outer, rows, tokens, *inner, repeats * hidden_size)."""

    outer: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()
    repeats: int = 1

    @property
    def copies(self) -> int:
        return math.prod((*self.outer, *self.inner, self.repeats))

    def folded(self, stream: Tensor) -> Tensor:
        """As (rows, tokens, width)."""
        rows = len(self.outer)
        return stream.movedim((rows, rows + 1), (0, 1)).flatten(2) if self.outer or self.inner else stream

    def unfolded(self, folded: Tensor) -> Tensor:
        rows, sizes = len(self.outer), (*self.outer, *self.inner)
        return folded.unflatten(2, (*sizes, -1)).movedim((0, 1), (rows, rows + 1)) if sizes else folded


class Sight(NamedTuple):
    """How a model takes pictures."""

    modules: tuple[str, ...]  # that only pictures reach: the tower and the projector
    takes_pictures_by_row: bool = False
    additions: int = 0  # the first layers, after each of which it adds their features again
    both_ways: str | None = None  # in which layers a picture's tokens see each other so: "all", or "windowed"


@dataclass(frozen=True)
class Family:
    """Modules are given by name."""

    backbone: str  # what the model's forward calls before its head
    decoder: str  # the text model: the backbone, or a part of it
    embedding: str
    layers: tuple[str, ...]
    head: str
    before: tuple[str, ...] = ()  # the others with weights that run before the layers, as learned positions do
    after: tuple[str, ...] = ()  # and after them: the final norm
    non_text_modules: tuple[str, ...] = ()  # such as a vision tower. The first stage keeps them
    sight: Sight | None = None
    picture_fault: str | None = None  # why a model that has a tower can't be given pictures
    stream: Stream = Stream()  # noqa: RUF009
    has_per_layer_inputs: bool = False
    shared_keys: tuple[tuple[int, object], ...] = ()  # the layers whose keys later ones use, and under which name
    layer_results: int = 0  # the length of the tuple that a layer returns, or 0 for a bare tensor
    routers: tuple[tuple[str, int], ...] = ()  # each with the place of the logits among its results
    caps_logits: bool = False  # by `final_logit_softcapping`, which the loss kernel then takes over
    is_random: bool = False  # in training, even without dropout
    packs: bool = True  # whether documents can share a row, which a recurrent layer rules out
    needs_padding_mask: bool = False  # as a tensor, where each document has a row
    decodes_with_a_cache: bool = True  # on each stage, which a recurrent layer may rule out
    keeps_attention: bool = False  # its own, where flashpipe attention would not give the same
    balancing_fault: str | None = None  # why its routers' balancing loss can't be had
    slicing_fault: str | None = None  # why its documents must stay whole
    halves: tuple[tuple[Half, Half], ...] = ()  # by layer, if a cut between them is exact
    predicts_tokens: bool = True  # or has another head, such as a classifier's
    output_class: type[ModelOutput] = BaseModelOutputWithPast  # of the backbone
    gives_hidden_states: bool = True  # whether `output_hidden_states` means each layer's input, and then the output

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return vars(model)["flashpipe_family"]

    def attach_to(self, model: nn.Module) -> None:
        vars(model)["flashpipe_family"] = self
        if self.head == NO_HEAD and not hasattr(model, NO_HEAD):
            model.add_module(NO_HEAD, nn.Identity())

    def modules(self, span: range | Stretch | None = None) -> tuple[str, ...]:
        """Those of the chunk that holds these layers; by default, of the whole model."""
        span = span or range(len(self.layers))
        first = (*self.non_text_modules, self.embedding, *self.before) * (span.start == 0)
        last = (*self.after, self.head) * (span.stop == len(self.layers))
        pieces = Stretch(span.start, span.stop).pieces()
        return (*first, *(self.layers[n] if half is None else self.halves[n][half].name for n, half in pieces), *last)

    def layer_of(self, name: str) -> tuple[int, int | None] | None:
        """For one of `modules`: its layer's index and which half it is, as `Stretch.pieces` gives them."""
        return self._places.get(name)

    def submodules(self, names: Iterable[str]) -> list[str]:
        """With each half's name replaced by all that it stands for."""
        found: list[str] = []
        for name in names:
            index, half = self.layer_of(name) or (0, None)
            found += [name] if half is None else self.halves[index][half].modules
        return found

    @functools.cached_property
    def _places(self) -> dict[str, tuple[int, int | None]]:
        places: dict[str, tuple[int, int | None]] = {name: (index, None) for index, name in enumerate(self.layers)}
        return places | {half.name: (n, side) for n, both in enumerate(self.halves) for side, half in enumerate(both)}

    @property
    def picture_modules(self) -> tuple[str, ...]:
        return self.sight.modules if self.sight else ()

    @property
    def unused_modules(self) -> tuple[str, ...]:
        """Those that neither text nor a picture reaches."""
        return tuple(name for name in self.non_text_modules if name not in self.picture_modules)

    @property
    def passes_only_a_stream(self) -> bool:
        return self.stream.copies == 1 and not (self.has_per_layer_inputs or self.shared_keys)

    @property
    def slicing_note(self) -> str:
        return (
            f"Documents stay whole, as slices would not be exact: {self.slicing_fault}." if self.slicing_fault else ""
        )

    def notes(self) -> list[str]:
        """What the user should know of how the model is run."""
        unused = ", ".join(self.unused_modules)
        cases = {
            f"No input reaches {unused}: those weights are kept and saved, but not trained.": bool(unused),
            f"It trains on text alone, as {self.picture_fault}.": bool(self.picture_fault),
            "This model's layers can't tell packed documents apart, so each gets a row of its own.": not self.packs,
            "It keeps its own attention, as flashpipe's would not compute the same.": self.keeps_attention,
            self.slicing_note: bool(self.slicing_fault),
        }
        return [note for note, applies in cases.items() if applies]

    def is_tied(self, model: nn.Module) -> bool:
        embedding, head = (set(model.get_submodule(name).parameters()) for name in (self.embedding, self.head))
        return not embedding.isdisjoint(head)


def layer_name(tensor: str) -> str:
    """The numbered module that a tensor belongs to, such as `model.layers.3`, or "" if there is none."""
    found = re.match(r".*?\.\d+(?=\.)", tensor)
    return found[0] if found else ""


def has_a_tower(config: PreTrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None and config.get_text_config() is not config


def layer_configs(config: PreTrainedConfig, layers: int) -> list[PreTrainedConfig]:
    """Of the first so many. Gemma 4's differ, and it refuses to give one value for all."""
    return list(itertools.islice(config.per_layer_config, layers)) if config.is_heterogeneous else [config] * layers


def find_weight_shared_by_layers(model: nn.Module) -> tuple[str, str] | None:
    """Two names of one trained weight, of which at least one is in a layer. No stage would get its whole gradient."""
    first_names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(parameter, name)
        if first != name and parameter.requires_grad and layer_name(first) != layer_name(name):
            return first, name
    return None


def has_the_usual_loss(model: PreTrainedModel) -> bool:
    """Whether its labels mean the next token's cross-entropy, which the single pass computes."""
    return isinstance(model, GenerationMixin) and model.loss_function is ForCausalLMLoss


def without_adapters(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper, or the model itself."""
    return cast(PreTrainedModel, getattr(model, "get_base_model", lambda: model)())


def embedding_weight(model: PreTrainedModel) -> Tensor:
    """With adapters on the embedding it may be computed, and so be no parameter."""
    return cast(Tensor, model.get_submodule(Family.of(model).embedding).weight)


def decoder_of(model: nn.Module) -> PreTrainedModel:
    return cast(PreTrainedModel, model.get_submodule(Family.of(model).decoder))
