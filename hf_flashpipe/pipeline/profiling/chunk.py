"""Measures a chunk on this rank's device, through the same calls that the executor makes."""

import contextlib
import statistics
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.planner.profile import Layer
from hf_flashpipe.runtime.activations import Activation, count_bytes, map_tensors, tensors_of
from hf_flashpipe.runtime.batch import Objective, StepOptions
from hf_flashpipe.runtime.cut_model import Chunk
from hf_flashpipe.runtime.layers.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.runtime.layers.quantized import stored_bytes
from hf_flashpipe.torch_private import TorchDispatchMode, tree_leaves

_LEAST_REPEATS = 2
_PROBES = 3
_NOISE = 1.3  # as a factor. A sound profile has predicted steps to within 20%
_MOST_MS = 10_000  # of timing one part, unless its least repeats take longer
_MOST_UPDATED_BYTES = 2**26
_LEAST_SELECTIVE_SHARE = 0.02  # of a forward, so that noise never makes it free
_NO_RECOMPUTATION = Recomputation()


def now_ms(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() * 1000


class _Case(NamedTuple):
    microbatch: Any
    output_grad: Activation

    @property
    def device(self) -> torch.device:
        return tensors_of(self.output_grad)[0].device


class _Run(NamedTuple):
    """Milliseconds, but for the bytes."""

    forward: float
    input_gradient: float
    weight_gradient: float
    deferred_bytes: int  # that the weight gradients wait with
    # What is added by checkpointing whole or selectively, and by casting the weights for each product.
    recompute: float = 0.0
    selective: float = 0.0
    cast: float = 0.0

    @property
    def total(self) -> float:
        return self.forward + self.input_gradient + self.weight_gradient


class _Sizes(NamedTuple):
    saved: int  # by the forward, for the backward
    selectively_saved: int
    working: int  # the most that either pass needs beyond `saved`


@dataclass
class ChunkProfiler:
    """`module` holds the chunk's weights, which must be its own: it gives them gradients.

    A chunk of several like `layers` yields the cost of one. With none it is an end, which is never recomputed.
    """

    chunk: Chunk
    module: nn.Module
    is_first: bool
    layers: int = 0
    objective: Objective | None = None  # for the last chunk
    options: StepOptions = field(default_factory=StepOptions)  # of which only the arithmetic's dtype counts
    compiling: Mapping[str, Any] | None = None  # `torch.compile`'s keywords, if the layers are to be compiled
    splits_backward: bool = False  # whether they must then still hand out their weight gradients
    uses: float = 1  # how many runs of the first micro-batch through it a step amounts to

    def __post_init__(self) -> None:
        self.parameters = list(self.module.parameters())
        self.router = WeightGradientRouter()
        self.router.take_over(self.module)
        for parameter in self.parameters:  # as for every micro-batch but a step's first
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def measure(self, microbatches: Sequence[Any]) -> list[Layer]:
        """One result for each micro-batch. The loss counts as forward time, gradient included, as in the executor."""
        return measure_in_turns([self], microbatches)[0]

    def still_takes(self, microbatches: Sequence[Any], known: Sequence[Layer]) -> bool:
        """A quick probe of what `measure` once gave. A time is wrong if every try misses it on the same side."""
        cases = self._cases(microbatches)
        self._compile()
        with torch.autocast(cases[0].device.type, enabled=False), self.router.casts.keeping():
            for case, layer in zip(cases, known, strict=True):
                self._time(case)  # compiles the kernels, and makes the casts
                expected = (layer.forward_ms + layer.backward_ms) * max(1, self.layers)
                sides = (side_of(self._time(case).total, expected) for _ in range(_PROBES))
                if (first := next(sides)) and all(side == first for side in sides):
                    return False
        return True

    @contextlib.contextmanager
    def _ready(self, microbatches: Sequence[Any]) -> Iterator[list[tuple[_Case, _Sizes]]]:
        cases = self._cases(microbatches)
        with torch.autocast(cases[0].device.type, enabled=False):
            sizes = [self._count_bytes(case) for case in cases]  # which also compiles the kernels
            if self._compile():
                sizes = list(map(self._recount_compiled, cases, sizes))
            with self.router.casts.keeping():
                if self.options.autocast_dtype:
                    self._time(cases[0])  # makes the casts
                yield list(zip(cases, sizes, strict=True))

    def _cases(self, microbatches: Sequence[Any]) -> list[_Case]:
        return [_Case(one, _at_random(self.chunk.empty_output(one), std=1e-3)) for one in microbatches]

    def _compile(self) -> bool:
        if self.compiling is None or not self.layers:
            return False
        self.chunk.compile_layers(self.router if self.splits_backward else None, **self.compiling)
        return True

    def _layer(self, case: _Case, sizes: _Sizes, runs: Sequence[_Run]) -> Layer:
        count = max(1, self.layers)
        run = _Run._make(_typical(values) / count for values in zip(*runs, strict=True))
        # A difference of two times is noisy, but this one is known to be most of a forward, and the others less.
        recompute = min(max(run.recompute, run.forward / 2), 2 * run.forward)
        return Layer(
            "",
            run.forward,
            run.input_gradient + run.weight_gradient,
            output_bytes=count_bytes(case.output_grad),
            parameter_bytes=sum(map(stored_bytes, self.parameters)) // count,
            trainable_bytes=sum(parameter.nbytes for parameter in self.parameters if parameter.requires_grad) // count,
            weight_backward_ms=run.weight_gradient,
            recompute_ms=recompute,
            saved_bytes=sizes.saved // count,
            deferred_bytes=int(run.deferred_bytes),
            working_bytes=sizes.working,
            selective_saved_bytes=sizes.selectively_saved // count if self.layers else None,
            selective_ms=min(max(run.selective, _LEAST_SELECTIVE_SHARE * run.forward), recompute) * bool(self.layers),
            cast_bytes=self.router.casts.kept_bytes // count,
            cast_ms=max(0.0, run.cast),
        )

    def _count_bytes(self, case: _Case) -> _Sizes:
        saved, working = self._watch_memory(case, Recomputation())
        selectively_saved = self._watch_memory(case, Recomputation(selective=self.layers))[0] if self.layers else saved
        return _Sizes(saved, selectively_saved, working)

    def _watch_memory(self, case: _Case, recomputation: Recomputation) -> tuple[int, int]:
        activation = self._activation(case)
        with _LiveBytes() as memory:
            # A copy, so that the input is counted if, and only if, the backward needs it.
            output, output_grad = self._forward(
                case, None if activation is None else map_tensors(Tensor.clone, activation), recomputation
            )
            held = memory.held - (count_bytes(output_grad) if self.chunk.head is not None else 0)
            _backward(output, output_grad)
        return max(0, held - count_bytes(output)), memory.peak - held

    def _recount_compiled(self, case: _Case, eager: _Sizes) -> _Sizes:
        """Compiled code allocates out of `_LiveBytes`'s sight. Its temporaries are taken to be eager's, at most."""

        def saved_bytes(recomputation: Recomputation) -> int:
            saved: list[Tensor] = []
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: Tensor()):
                self._forward(case, self._activation(case), recomputation)
            self._time(case, recomputation)  # compiles the backward
            return sum(map(len, _storages(saved) - _storages(self.parameters)))

        self._time(case, Recomputation(self.layers))
        # Where the compiler gives up, torch's selective checkpoint keeps its results out of the hooks' sight too.
        selectively_saved = max(saved_bytes(Recomputation(selective=self.layers)), eager.selectively_saved)
        return _Sizes(saved_bytes(Recomputation()), selectively_saved, eager.working)

    def _run(self, case: _Case) -> _Run:
        run = self._time(case)
        if self.layers:
            whole, selective = (self._time(case, Recomputation.of_all(self.layers, m)) for m in ("layer", "selective"))
            run = run._replace(recompute=whole.total - run.total, selective=selective.total - run.total)
        if self.router.casts.kept_bytes:
            with self.router.casts.keeping(False):
                run = run._replace(cast=self._time(case).total - run.total)
        return run

    def _time(self, case: _Case, recomputation: Recomputation = _NO_RECOMPUTATION) -> _Run:
        activation, device = self._activation(case), case.device
        deferred: list[WeightGradient] = []
        start = now_ms(device)
        output, output_grad = self._forward(case, activation, recomputation)
        forwarded = now_ms(device)
        with self.router.routing(deferred.append):
            _backward(output, output_grad)
        returned = now_ms(device)
        for gradient in deferred:
            gradient.accumulate()
        waiting = _storages(tensor for gradient in deferred for tensor in (gradient.inputs, gradient.output_grad))
        return _Run(forwarded - start, returned - forwarded, now_ms(device) - returned, sum(map(len, waiting)))

    def _activation(self, case: _Case) -> Activation | None:
        if self.is_first:
            return None
        values = _at_random(self.chunk.empty_input(case.microbatch), std=1)
        return map_tensors(lambda tensor: tensor.requires_grad_(tensor.is_floating_point()), values)

    def _forward(
        self, case: _Case, activation: Activation | None, recomputation: Recomputation
    ) -> tuple[Activation, Activation]:
        device = case.device
        with self.options.autocast(device):
            output = self.chunk.forward(case.microbatch, activation, recomputation)
        if self.chunk.head is None or self.objective is None:
            return output, case.output_grad
        assert isinstance(output, Tensor)
        _, output_grad = self.objective.score(self.chunk.head, output, case.microbatch, self.options.autocast(device))
        assert output_grad is not None
        return output, output_grad


def _at_random(empty: Activation, std: float) -> Activation:
    return map_tensors(lambda tensor: tensor.normal_(std=std) if tensor.is_floating_point() else tensor.zero_(), empty)


def _backward(output: Activation, output_grad: Activation) -> None:
    pairs = zip(tensors_of(output), tensors_of(output_grad), strict=True)
    if trained := [pair for pair in pairs if pair[0].requires_grad]:
        torch.autograd.backward([tensor for tensor, _ in trained], [gradient for _, gradient in trained])


def measure_in_turns(profilers: Sequence[ChunkProfiler], microbatches: Sequence[Any]) -> list[list[Layer]]:
    """A device's speed wanders. Chunks and sizes take turns, so that a slow spell doesn't change their ratios.

    They are timed for longer the more of a step they make up.
    """
    with contextlib.ExitStack() as stack:
        ready = [(profiler, stack.enter_context(profiler._ready(microbatches))) for profiler in profilers]
        device = ready[0][1][0][0].device

        def run_each() -> list[list[_Run]]:
            return [[profiler._run(case) for case, _ in cases] for profiler, cases in ready]

        start, rounds = now_ms(device), [run_each()]
        enough_ms = sum(min(one.uses * runs[0].total, _MOST_MS) for one, runs in zip(profilers, rounds[0], strict=True))
        while len(rounds) < _LEAST_REPEATS or now_ms(device) - start < enough_ms:
            rounds.append(run_each())
        return [
            [profiler._layer(*case, runs) for case, runs in zip(cases, zip(*own, strict=True), strict=True)]
            for (profiler, cases), own in zip(ready, zip(*rounds, strict=True), strict=True)
        ]


def side_of(measured: float, expected: float) -> int:
    """1 if a time is longer than noise explains, -1 if it is shorter, else 0."""
    return (measured > _NOISE * expected) - (expected > _NOISE * measured)


def _typical(values: Sequence[float]) -> float:
    """A step adds up slow runs and fast ones, so this is their mean, but without a stray at either end."""
    return statistics.fmean(sorted(values)[1:-1] or values)


def update_ms_per_byte(trainable_bytes: int, device: torch.device) -> float:
    """What a step does once to each trainable weight: make, scale and clip its gradient, and run a fused AdamW."""
    weight = nn.Parameter(torch.zeros(max(1, min(trainable_bytes, _MOST_UPDATED_BYTES) // 4), device=device))
    optimizer, times = torch.optim.AdamW([weight], fused=True), []
    for _ in range(4):
        start = now_ms(device)
        weight.grad = torch.ones_like(weight).mul_(0.5)
        nn.utils.clip_grad_norm_(weight, 1.0)
        optimizer.step()
        times.append(now_ms(device) - start)
    return statistics.median(times[1:]) / weight.nbytes


class _LiveBytes(TorchDispatchMode):
    """Of the storage that is made inside, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    @property
    def held(self) -> int:
        return sum(self._sizes.values())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for storage in _storages(tree_leaves(result)) - _storages(tree_leaves((args, kwargs))):
            self._sizes[storage] = len(storage)
        self.peak = max(self.peak, self.held)
        return result


def _storages(values: Iterable[object]) -> set[torch.UntypedStorage]:
    dense = (value for value in values if isinstance(value, Tensor) and value.layout == torch.strided)
    return {tensor.untyped_storage() for tensor in dense}
