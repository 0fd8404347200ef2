"""A tiny copy of a model and a batch for it, to be run whole and cut."""

import copy
import functools
import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import NO_LABEL, Documents, Microbatch, documents_of
from hf_flashpipe.models.caches import CACHE_NAMES, fill_up
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.empty import build_empty_model, use_attention
from hf_flashpipe.models.exactness.parts import Uncuttable, find_parts
from hf_flashpipe.models.exactness.sight import with_pictures
from hf_flashpipe.models.exactness.tiny_copy import structure_of, tiny_configs
from hf_flashpipe.models.experts.balancing import BalancingLoss
from hf_flashpipe.models.families import Family, decoder_of
from hf_flashpipe.models.objectives.tokens import cross_entropy_of
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.models.rotary import RotaryTable, rotaries_that_follow_the_batch
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.planner.cuts.partition import stretches
from hf_flashpipe.planner.slices import Chain, Slicer
from hf_flashpipe.runtime.batch import StepOptions
from hf_flashpipe.runtime.layers.context import Context, in_context

_LENGTHS = (7, 13, 6, 3)
_TOKENS = 12  # so that they repeat, which ties the scores of a layer that attends to the best few
_MICROBATCHES = [[0, 2, 3], [1]]  # the first lacks the longest document
_SLICE_TOKENS = 5
_NEGLIGIBLE = 1e-3  # of the largest gradient. One that is zero in theory, as a key's bias has, is rounding alone


class Result(NamedTuple):
    """Of a step, on the host."""

    loss: float
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, model: PreTrainedModel, loss: Tensor) -> Self:
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
        return cls(loss.item(), {name: gradient.cpu() for name, gradient in gradients.items()})

    def errors(self, exact: "Result") -> dict[str, float]:
        """Of each gradient, as a share of the exact one, from the last layer back."""
        floor = _NEGLIGIBLE * max(float(gradient.norm()) for gradient in exact.gradients.values())
        return {
            name: float((self.gradients[name] - gradient).norm() / gradient.norm().clamp(min=floor))
            for name, gradient in reversed(exact.gradients.items())
        }


@dataclass(frozen=True)
class Trial:
    whole: PreTrainedModel
    family: Family
    batch: dict[str, Tensor]

    @classmethod
    def start(
        cls,
        kind: type[PreTrainedModel],
        config: PreTrainedConfig,
        seed: int,
        *,
        for_kernels: bool = False,
        shows_pictures: bool = False,
    ) -> Self:
        """On the CPU if it runs there. A model's own code may call kernels that are for GPUs alone."""
        devices = [torch.device("cpu")]
        if torch.cuda.is_available():
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        causes, structure = [], structure_of(build_empty_model(kind, config, torch.float32, "eager"))
        for device in devices:
            errors = []
            for tiny in tiny_configs(config, for_kernels):
                try:
                    with private_randomness(seed, device):
                        return cls._build(kind, tiny, device, structure, shows_pictures)
                except Uncuttable:
                    raise
                except Exception as error:  # a family's forward may raise anything
                    errors.append(error)
            causes.append(f"on {device}, {describe(errors[0])}")
        raise Uncuttable(f"the small test model failed before it was cut ({'; '.join(causes)})")

    @classmethod
    def _build(
        cls,
        kind: type[PreTrainedModel],
        tiny: PreTrainedConfig,
        device: torch.device,
        structure: set[str],
        shows_pictures: bool,
    ) -> Self:
        real = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
        ids = torch.randint(min(_TOKENS, tiny.get_text_config().vocab_size), real.shape)
        batch = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, NO_LABEL)}
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        with device:
            whole = build_empty_model(kind, tiny, torch.float32, "eager").train()
            if differing := structure ^ structure_of(whole):
                raise FlashPipeError(f"narrowing it adds or drops {min(differing)}")
            family = find_parts(whole, batch)
            if shows_pictures:
                batch, sight = with_pictures(whole, family, batch)
                family = replace(family, sight=sight)
        family.attach_to(whole)
        keep_only(whole, set(family.modules()) - set(family.unused_modules))
        return cls(whole.train(not family.is_random), family, batch)

    @functools.cached_property
    def exact(self) -> Result:
        return self.run_whole()

    def run_whole(self, autocast_dtype: torch.dtype | None = None, **arguments: Any) -> Result:
        whole = copy.deepcopy(self.whole)
        with StepOptions(autocast_dtype=autocast_dtype).autocast(whole.device):
            loss = whole(**self.batch, **arguments, use_cache=False).loss
        loss.backward()
        return Result.of(whole, loss)

    def copy_to_cut(self, family: Family) -> PreTrainedModel:
        model = copy.deepcopy(self.whole)
        family.attach_to(model)
        use_attention(model)
        return model

    def run_cut(self, model: PreTrainedModel, autocast_dtype: torch.dtype | None = None, **arguments: Any) -> Result:
        return Result.of(model, _run_cut(model, self.batch | arguments, StepOptions(autocast_dtype=autocast_dtype)))

    def run_in_slices(self, model: PreTrainedModel, autocast_dtype: torch.dtype | None = None) -> Result:
        return Result.of(model, _run_in_slices(model, self.batch, StepOptions(autocast_dtype=autocast_dtype)))

    @torch.no_grad()
    def decoding_error(self, model: PreTrainedModel) -> float:
        """Of the hidden states of a prompt and two further tokens, with a cache for each chunk."""
        whole, chunks = decoder_of(copy.deepcopy(self.whole).eval()), _chunks_of(model.eval())
        name = next(name for name in CACHE_NAMES if name in inspect.signature(whole.forward).parameters)
        *caches, own_cache = (DynamicCache(config=whole.config) for _ in range(len(chunks) + 1))
        ids, mask, errors = self.batch["input_ids"], self.batch["attention_mask"].flip(1), []
        for start, stop in itertools.pairwise((0, *range(ids.shape[1] - 2, ids.shape[1] + 1))):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:stop]
            options, hidden = {"attention_mask": mask[:, :stop], "position_ids": positions, "use_cache": True}, None
            for chunk, cache in zip(chunks, caches, strict=True):
                hidden = chunk.infer(ids[:, start:stop], hidden, None, **options, **{name: cache})
                fill_up(cache, ids[:, start:stop], stop)
            exact = whole(input_ids=ids[:, start:stop], **options, **{name: own_cache})[0][:, -1]
            errors.append((cast(Tensor, hidden)[:, -1] - exact).norm() / exact.norm())
        return float(torch.stack(errors).max())


def _chunks_of(model: PreTrainedModel) -> list[ModelChunk]:
    """As a pipeline with a stage for each layer, or each half of one, would have."""
    family, layers = Family.of(model), len(Family.of(model).layers)
    modules = list(map(family.modules, stretches([0.5] * 2 * layers if family.halves else [1] * layers)))
    return [ModelChunk(model, own, model.device, list(itertools.chain(*modules))) for own in modules]


def _run_cut(model: PreTrainedModel, inputs: dict[str, Any], options: StepOptions) -> Tensor:
    device, objective, chunks = model.device, cross_entropy_of(model), _chunks_of(model)
    balancing = BalancingLoss.asked_of(model, inputs)
    documents = documents_of(model, inputs)
    chains = [Chain.in_one_piece(members, documents.lengths) for members in _MICROBATCHES]
    microbatches = [replace(microbatch, balancing=balancing) for microbatch in _pack(model, documents, chains)]

    loss = torch.zeros((), device=device)
    if balancing:
        with torch.no_grad():
            for microbatch in microbatches:
                _run_chunks(chunks, microbatch, options)
        loss += balancing.settle_on(None, device)
    for microbatch in microbatches:
        output, head = _run_chunks(chunks, microbatch, options), chunks[-1].head
        assert head is not None
        share, gradient = objective.score(head, output, microbatch, options.autocast(device))
        output.backward(gradient)
        loss += share
    with torch.no_grad(), options.autocast(device):
        model.eval()  # in which some reach into all their layers
        chunks[0].forward(replace(microbatches[0], balancing=None), None, Recomputation())
    return loss


def _run_in_slices(model: PreTrainedModel, inputs: dict[str, Any], options: StepOptions) -> Tensor:
    """On one chunk, as the cuts between layers have been checked already."""
    family, objective, context = Family.of(model), cross_entropy_of(model), Context(has_backward=True)
    chunk = ModelChunk(model, family.modules(), model.device)
    documents, (others, long) = documents_of(model, inputs), _MICROBATCHES
    sizes = Slicer(mixes_documents=family.packs).cut([documents.lengths[index] for index in long], _SLICE_TOKENS)
    chains = [documents.keeping_pictures_whole(Chain(long, sizes)), Chain.in_one_piece(others, documents.lengths)]
    microbatches, outputs, loss = _pack(model, documents, chains), [], torch.zeros((), device=model.device)
    for microbatch in microbatches:
        with in_context(microbatch, context if microbatch.slice else None):
            outputs.append(_run_chunks([chunk], microbatch, options))
    for microbatch, output in zip(reversed(microbatches), reversed(outputs), strict=True):
        assert chunk.head is not None
        share, gradient = objective.score(chunk.head, output, microbatch, options.autocast(model.device))
        output.backward(gradient)
        loss += share
    return loss


def _pack(model: PreTrainedModel, documents: Documents, chains: list[Chain]) -> list[Microbatch]:
    like = torch.empty(0, device=model.device)
    rotaries = rotaries_that_follow_the_batch(model)
    tables = {name: RotaryTable(model.get_submodule(name), like, documents.positions) for name in rotaries}
    packed = documents.pack(chains, 1 / documents.labelled_tokens, model.device, in_rows=not Family.of(model).packs)
    return [replace(microbatch, rotary_tables=tables) for microbatch in packed]


def _run_chunks(chunks: list[ModelChunk], microbatch: Microbatch, options: StepOptions) -> Tensor:
    activation = None
    for chunk in chunks:
        with options.autocast(chunk.device):
            activation = chunk.forward(microbatch, activation, Recomputation())
        if chunk.head is None and activation.shape != (expected := chunk.empty_output(microbatch).shape):
            raise FlashPipeError(f"its layers pass on {tuple(activation.shape)} where {tuple(expected)} is expected")
    assert activation is not None
    return activation


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
