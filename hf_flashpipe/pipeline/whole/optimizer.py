"""A script's optimizer, which has handles for parameters and for state. Its steps are made by a twin on the holders."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hf_flashpipe.checkpoints.optimizer_state import states_of
from hf_flashpipe.checkpoints.parameter_groups import STATE
from hf_flashpipe.distributed.handles.commit import commit, compare
from hf_flashpipe.distributed.handles.handle import Handle, ordinary, slot_of, view_of
from hf_flashpipe.distributed.handles.requests import this_rank
from hf_flashpipe.distributed.handles.shared import Shared
from hf_flashpipe.distributed.handles.slot import Slot, protect_snapshots
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.runtime.coupling import empty_copy, plain_attributes
from hf_flashpipe.runtime.rounding import parameters_of

_NOT_SETTINGS = ("params", STATE)
_FROM_A_SCALER = ("grad_scale", "found_inf")  # which it gives a fused optimizer for one step
_PLAIN = (bool, int, float, str, type(None))


class _Layout(NamedTuple):
    """Of a tensor in a holder's state."""

    shape: torch.Size
    dtype: torch.dtype
    is_on_host: bool


@dataclass(frozen=True)
class _StaysWithItsHolder:
    """In the place of state that is neither a plain value nor an ordinary tensor."""

    kind: str

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__reduce__()

    def __reduce__(self) -> NoReturn:
        raise FlashPipeError(
            f"The optimizer's state holds a {self.kind}, which stays on its own stage. Use accelerator.save_state."
        )


class OptimizerOnStage:
    """Its methods are collective, and need the models settled."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._twin = empty_copy(optimizer, [])
        self._made_for: list[object] = []
        self._names: dict[Tensor, str] = {}  # of the handles that belong to the models
        self._held: dict[Tensor, Tensor] = {}  # by handle
        self._described: list[dict[str, dict[str, Any]]] = []  # each rank's state, as it last told the others

    @classmethod
    def of(cls, optimizer: Optimizer) -> "OptimizerOnStage":
        if "flashpipe_on_stage" not in vars(optimizer):
            vars(optimizer)["flashpipe_on_stage"] = cls(optimizer)
        return vars(optimizer)["flashpipe_on_stage"]

    @contextlib.contextmanager
    def twin(self, models: Sequence[WholeModel]) -> Iterator[Optimizer]:
        """Yield an optimizer of this rank's real parameters. Afterwards the script's has its settings and state."""
        is_new = self._match(models)
        for name in _FROM_A_SCALER:
            vars(self._twin).pop(name, None)
        vars(self._twin).update(_attributes(self._optimizer))
        for ours, theirs in zip(self._twin.param_groups, self._optimizer.param_groups, strict=True):
            ours.update(_settings(theirs))
        self._require_equal_settings()
        self._commit_state(models, is_new)
        yield self._twin
        vars(self._optimizer).update(_attributes(self._twin))
        for ours, theirs in zip(self._twin.param_groups, self._optimizer.param_groups, strict=True):
            theirs.update(_settings(ours))
        self._publish_state(models)

    def _match(self, models: Sequence[WholeModel]) -> bool:
        """Build the twin again if the groups or the pipelines have changed, and return whether they had."""
        groups = self._optimizer.param_groups
        handles = [handle for whole in models for handle in whole.parameters.values()]
        made_for: list[object] = [*(whole.pipeline for whole in models), *(slot_of(handle).home for handle in handles)]
        made_for += [part for group in groups for part in (*group["params"], None)]
        if list(map(id, made_for)) == list(map(id, self._made_for)):
            return False
        self._made_for, self._names, self._held = made_for, {}, {}
        trained = set(parameters_of(self._optimizer))
        for whole in models:
            own = {name: handle for name, handle in whole.parameters.items() if handle in trained}
            self._names |= {handle: f"{whole.name}/{name}" for name, handle in own.items()}
            self._held |= {own[name]: held for name, held in whole.held_parameters().items() if name in own}

        earlier = states_of(self._twin)
        self._twin = empty_copy(self._optimizer, [self._group_like(group) for group in groups])
        self._twin.state.update({held: earlier[held] for held in self._held.values() if held in earlier})
        _repeat_module_overrides(self._optimizer, self._held)
        for whole in models:
            if whole.pipeline is not None:
                whole.pipeline.use(self._twin)
        return True

    def _group_like(self, group: dict[str, Any]) -> dict[str, Any]:
        """Other ranks' parameters keep their places, by which bitsandbytes looks up settings. They get no gradient."""

        def own(parameter: Tensor) -> Tensor:
            if parameter not in self._names:
                return parameter
            return (
                self._held[parameter] if parameter in self._held else nn.Parameter(parameter.detach().to("meta"), False)
            )

        return _settings(group) | {"params": list(map(own, group["params"]))} | ({STATE: {}} if STATE in group else {})

    def _require_equal_settings(self) -> None:
        groups = [
            {key: value for key, value in _settings(group).items() if isinstance(value, _PLAIN)}
            for group in self._optimizer.param_groups
        ]
        by_rank = gather_objects(repr(groups))
        if len(set(by_rank)) > 1:
            raise FlashPipeError(
                "The processes' optimizers have different settings, such as learning rates, so under DDP their models "
                "would part. Set them alike, and give a scheduler a loss that is gathered over the processes."
            )

    def _commit_state(self, models: Sequence[WholeModel], is_new: bool) -> None:
        """The script may have loaded, replaced or changed any of the state."""
        states, handles = states_of(self._optimizer), dict[str, Handle]()
        for parameter, name in self._names.items():
            state = states.get(parameter, {})
            for key in [key for key, value in state.items() if type(value) in (Tensor, Handle)]:
                handles[f"{name}/{key}"] = state[key] = _as_handle(state[key], parameter, models)
        slots = {name: slot_of(handle) for name, handle in handles.items()}
        if (changes := compare(slots)) is None or changes.differing:
            raise FlashPipeError("The processes' optimizers have different states. Load the same one on every process.")

        elsewhere = _updated_elsewhere(models)
        holders: dict[str, Any] = {name: slot.home and slot.home.holders for name, slot in slots.items()}
        if is_new or changes.homeless:
            by_rank = gather_objects({self._names[p] for p, held in self._held.items() if held not in elsewhere})
            owners = {name: tuple(r for r, own in enumerate(by_rank) if name in own) for name in self._names.values()}
            holders = {name: owners[name.rpartition("/")[0]] for name in slots}
        commit(slots, changes, holders, lambda name, values: values.to(handles[name].device, copy=True))

        changing = [*slots.values(), *map(slot_of, self._names)]
        protect_snapshots({slot.home for slot in changing})
        gather_objects(None)  # from here on, the twin may change them
        own_states = states_of(self._twin)
        for parameter in parameters_of(self._optimizer):
            if parameter not in self._names:
                self._twin.state[parameter] = _table(self._optimizer, parameter).setdefault(parameter, {})
        for parameter, held in self._held.items():
            kept = own_states.get(held, {})
            _table(self._twin, held).pop(held, None)
            if states.get(parameter) and held not in elsewhere:
                _table(self._twin, held)[held] = {
                    key: _real(value, kept.get(key)) for key, value in states[parameter].items()
                }

    def _publish_state(self, models: Sequence[WholeModel]) -> None:
        own_states, elsewhere = states_of(self._twin), _updated_elsewhere(models)
        own = {
            self._names[parameter]: {key: _describe(value) for key, value in own_states[held].items()}
            for parameter, held in self._held.items()
            if own_states.get(held) and held not in elsewhere
        }
        is_known = bool(self._described) and own == self._described[this_rank()]
        told = gather_objects(None if is_known else own)
        self._described = [self._described[rank] if new is None else new for rank, new in enumerate(told)]

        for parameter, name in self._names.items():
            holders = tuple(rank for rank, described in enumerate(self._described) if name in described)
            table = _table(self._optimizer, parameter)
            if not holders:
                table.pop(parameter, None)
                continue
            state, described = table.setdefault(parameter, {}), self._described[holders[0]][name]
            for key in state.keys() - described.keys():
                del state[key]
            for key, value in described.items():
                if not isinstance(value, _Layout):
                    state[key] = _StaysWithItsHolder(*value) if isinstance(value, list) else value
                    continue
                state[key] = _handle_for(value, holders, parameter.device, state.get(key))
                home: Any = slot_of(state[key]).home
                if home.is_here:
                    home.tensor = own_states[self._held[parameter]][key]
        gather_objects(None)  # from here on, all may read it


def _as_handle(value: Tensor, parameter: Tensor, models: Sequence[WholeModel]) -> Handle:
    """The state of a bfloat16 weight is float32, as its updates are made in that."""
    if value.dtype == parameter.dtype == torch.bfloat16 and any(whole.pipeline for whole in models):
        value = value.float()
    if isinstance(value, Handle) and view_of(value) is None:
        return value
    return Handle(Slot.holding(ordinary(value), stays_in_memory=True), value.device)


def _handle_for(layout: _Layout, holders: tuple[int, ...], device: torch.device, present: object) -> Tensor:
    if (
        isinstance(present, Handle)
        and slot_of(present).is_settled
        and (present.shape, present.dtype, slot_of(present).holders) == (layout.shape, layout.dtype, holders)
    ):
        return present
    slot = Slot(layout.shape, layout.dtype)
    slot.settle(Shared(holders))
    return Handle(slot, torch.device("cpu") if layout.is_on_host else device)


def _describe(value: object) -> object:
    """A list stands for what can't be described."""
    if type(value) is Tensor:
        return _Layout(value.shape, value.dtype, value.device.type == "cpu")
    return value if isinstance(value, _PLAIN) else [type(value).__name__]


def _real(value: Any, kept: object) -> object:
    if isinstance(value, Handle):
        home: Any = slot_of(value).home
        return home.tensor
    return kept if isinstance(value, _StaysWithItsHolder) else value


def _table(optimizer: Optimizer, parameter: Tensor) -> dict[Tensor, Any]:
    """Where the optimizer keeps that parameter's state."""
    for group in optimizer.param_groups:
        if STATE in group and any(member is parameter for member in group["params"]):
            return group[STATE]
    return optimizer.state


def _updated_elsewhere(models: Sequence[WholeModel]) -> set[Tensor]:
    return {held for whole in models if whole.pipeline for held in whole.pipeline.runner.updated_elsewhere()}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {name: value for name, value in plain_attributes(optimizer).items() if not name.startswith("_optimizer_")}


def _repeat_module_overrides(optimizer: Any, held: dict[Tensor, Tensor]) -> None:
    """bitsandbytes keeps an embedding's state in 32 bits, and finds that weight through the script's module."""
    overrides = getattr(getattr(optimizer, "mng", None), "module_weight_config_triple", [])
    for module, name, settings in list(overrides):
        if (handle := getattr(module, name)) in held:
            overrides.append((types.SimpleNamespace(**{name: held[handle]}), name, settings))
