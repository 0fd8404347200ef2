"""Accepts a model if a tiny copy, cut wherever it may be, gives the loss and the gradients of that copy whole."""

import contextlib
import copy
import functools
import itertools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.exactness.parts import Uncuttable, find_parts
from hf_flashpipe.exactness.tiny_copy import tiny_configs
from hf_flashpipe.models.balancing import BalancingLoss
from hf_flashpipe.models.batches import NO_LABEL, Microbatch, split_documents
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.empty import build_empty_model, use_attention
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.models.rotary import RotaryTable, rotaries_that_follow_the_batch
from hf_flashpipe.models.shape import fused_experts
from hf_flashpipe.objectives.tokens import cross_entropy_of
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.planner.partition import stretches

_LENGTHS = (7, 13, 6, 3)
_TOKENS = 12  # so that they repeat, which ties the scores of a layer that attends to the best few
_MICROBATCHES = [[0, 2, 3], [1]]  # the first lacks the longest document
_TOLERANCE = 2e-4  # for rounding in float32, through a hundred layers
_NEGLIGIBLE = 1e-3  # of the largest gradient. One that is zero in theory, as a key's bias has, is rounding alone
# The fastest first.
_WAYS: tuple[dict[str, Any], ...] = ({}, {"packs": False}, {"packs": False, "keeps_attention": True})

_NO_MATTER = ("_name_or_path", "architectures", "dtype", "quantization_config", "transformers_version", "use_cache")

_found: dict[tuple[type, str], Family] = {}


def find_family(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Family:
    """Refuses a model whose cut would not be exact."""
    key = kind, repr({name: value for name, value in config.to_dict().items() if name not in _NO_MATTER})
    if key not in _found:
        try:
            _refuse_by_config(config)
            with _undisturbed():
                _found[key] = _check(kind, config)
        except Uncuttable as error:
            raise FlashPipeError(
                f"{kind.__name__} (model_type {config.model_type}) can't be cut into stages exactly: {error}. "
                "Choose another model, or train this one without a pipeline."
            ) from error
    return _found[key]


def _refuse_by_config(config: PreTrainedConfig) -> None:
    """What a comparison wouldn't show."""
    text = config.get_text_config()
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        raise Uncuttable("its config asks for attention both ways, and a pipeline trains causal models only")
    for name, rate in vars(text).items():
        if name.endswith("layerdrop") and rate:
            raise Uncuttable(f"{name} is {rate}, so it skips layers at random, unless you set that to 0")


def _check(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Family:
    trial = functools.cache(functools.partial(_Trial.start, kind, config))

    def fault(family: Family, **arguments: Any) -> str | None:
        found = trial(0).fault(family, **arguments)
        # Rounding may by chance send one token to another expert, so a fault must show again with other weights.
        return found if found and (not fused_experts(trial(0).whole) or trial(1).fault(family, **arguments)) else None

    for way, halves in itertools.product(_WAYS, dict.fromkeys((trial(0).family.halves, ()))):
        if (found := fault(family := replace(trial(0).family, **way, halves=halves))) is None:
            return replace(family, balancing_fault=fault(family, output_router_logits=True) if family.routers else None)
    raise Uncuttable(found)


@dataclass(frozen=True)
class _Trial:
    whole: PreTrainedModel
    family: Family
    batch: dict[str, Tensor]

    @classmethod
    def start(cls, kind: type[PreTrainedModel], config: PreTrainedConfig, seed: int) -> "_Trial":
        errors = []
        # Where a model finds kernels that are for GPUs alone, as fla's or Liger's, it takes them on a CPU too.
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            try:
                return cls._start_on(torch.device(device), kind, config, seed)
            except Uncuttable:
                raise
            except Exception as error:
                errors.append(error)
        raise Uncuttable(f"a tiny copy, which is to show that, doesn't run even whole ({_describe(errors[0])})")

    @classmethod
    def _start_on(
        cls, device: torch.device, kind: type[PreTrainedModel], config: PreTrainedConfig, seed: int
    ) -> "_Trial":
        errors = []
        for tiny in tiny_configs(config):
            torch.default_generator.manual_seed(seed)
            real = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
            ids = torch.randint(min(_TOKENS, tiny.get_text_config().vocab_size), real.shape)
            batch = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, NO_LABEL)}
            batch = {name: tensor.to(device) for name, tensor in batch.items()}
            try:
                with device:
                    whole = build_empty_model(kind, tiny, torch.float32, "eager").train()
                    family = find_parts(whole, batch)
            except Uncuttable:
                raise
            except Exception as error:
                errors.append(error)
                continue
            family.attach_to(whole)
            keep_only(whole, set(family.modules()) - set(family.idle))
            return cls(whole.train(not family.is_random), family, batch)
        raise errors[0]

    def fault(self, family: Family, **arguments: Any) -> str | None:
        """What differs, if anything does."""
        whole, cut = copy.deepcopy(self.whole), copy.deepcopy(self.whole)
        try:
            expected = whole(**self.batch, **arguments, use_cache=False).loss
            expected.backward()
            family.attach_to(cut)
            use_attention(cut)
            loss = _run_cut(cut, self.batch | arguments)
        except Exception as error:  # a family's forward may raise anything
            return f"a tiny copy fails when it is cut ({_describe(error)})"
        if not abs(loss - expected) <= _TOLERANCE * expected:
            return f"a tiny copy has a loss of {expected:.5f} whole, and {loss:.5f} when it is cut"
        exact, ours = _gradients(whole), _gradients(cut)
        floor = _NEGLIGIBLE * max(float(gradient.norm()) for gradient in exact.values())
        for name, gradient in reversed(exact.items()):
            if not (error_share := (ours[name] - gradient).norm() / gradient.norm().clamp(min=floor)) <= _TOLERANCE:
                return f"cutting a tiny copy changes the gradient of {name} by {error_share:.2%}"
        return None


def _run_cut(model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
    """As a pipeline with a stage for each layer, or each half of one, would."""
    family, device, objective = Family.of(model), model.device, cross_entropy_of(model)
    layers = len(family.layers)
    modules = list(map(family.modules, stretches([0.5] * 2 * layers if family.halves else [1] * layers)))
    chunks = [ModelChunk(model, own, device, list(itertools.chain(*modules))) for own in modules]
    balancing = BalancingLoss.asked_of(model, inputs)
    documents, like = split_documents(inputs, model.config.get_text_config().vocab_size), torch.empty(0, device=device)
    rotaries = rotaries_that_follow_the_batch(model)
    tables = {name: RotaryTable(model.get_submodule(name), like, documents.positions) for name in rotaries}
    packed = documents.pack(_MICROBATCHES, 1 / documents.labelled_tokens, device)
    microbatches = [replace(microbatch, rotary_tables=tables, balancing=balancing) for microbatch in packed]

    loss = torch.zeros((), device=device)
    if balancing:
        with torch.no_grad():
            for microbatch in microbatches:
                _run_chunks(chunks, microbatch)
        loss += balancing.settle_on(None, device)
    for microbatch in microbatches:
        output, head = _run_chunks(chunks, microbatch), chunks[-1].head
        assert head is not None
        share, gradient = objective.score(head, output, microbatch, torch.autocast(device.type, enabled=False))
        output.backward(gradient)
        loss += share
    with torch.no_grad():
        model.eval()  # in which some reach into all their layers
        chunks[0].forward(replace(microbatches[0], balancing=None), None, Recomputation())
    return loss


def _run_chunks(chunks: list[ModelChunk], microbatch: Microbatch) -> Tensor:
    activation = None
    for chunk in chunks:
        activation = chunk.forward(microbatch, activation, Recomputation())
        if chunk.head is None and activation.shape != (expected := chunk.empty_output(microbatch).shape):
            raise FlashPipeError(f"its layers pass on {tuple(activation.shape)} where {tuple(expected)} is expected")
    assert activation is not None
    return activation


def _gradients(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """By the caller's modes, and without disturbing the caller's random numbers or console."""
    logger = logging.getLogger("transformers")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # on busy cores, threads spend ten times the work on waiting for each other
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        for context in (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            patch_environment(FLASHPIPE_BACKEND="torch"),
            warnings.catch_warnings(action="ignore"),
        ):
            stack.enter_context(context)
        yield
