"""What a run needs to resume, under names that don't depend on the stages or replicas."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.checkpoints.migration import migrated
from hf_flashpipe.checkpoints.optimizer_state import flattened, load_optimizer, states_of
from hf_flashpipe.checkpoints.parameter_groups import describe_groups, find_sources, regrouped, settings_of
from hf_flashpipe.checkpoints.tensor_store import StoredTensors, write_tensors
from hf_flashpipe.distributed.ranks import failing_together, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError


@dataclass(frozen=True)
class TrainingState:
    """Its methods are collective. `shared` and `per_rank` name things that have a `state_dict`."""

    weights: Mapping[str, Tensor]  # this rank's
    written_here: Collection[Tensor]  # those of them that no other rank writes
    states_here: Collection[Tensor]  # likewise for their optimizer state
    updated_elsewhere: Collection[Tensor]  # this rank holds no optimizer state for these
    optimizers: Sequence[Optimizer] = ()
    shared: Mapping[str, Any] = field(default_factory=dict)  # the same on all ranks, such as schedulers
    per_rank: Mapping[str, Any] = field(default_factory=dict)  # such as a loader's position
    optional: Collection[str] = ()  # the weights that a checkpoint may leave to the base model

    def save(self, folder: Path, notes: Mapping[str, object]) -> None:
        """`notes` are plain values, which `load` returns."""
        tensors, scalars = dict[str, Tensor](), dict[str, Any]()
        all_states = list(map(states_of, self.optimizers))
        for name, weight in self.weights.items():
            if weight in self.written_here:
                tensors[f"weights/{name}"] = weight.detach()
            for number, states in enumerate(all_states if weight in self.states_here else ()):
                for key, value in flattened(states.get(weight, {})):
                    (tensors if isinstance(value, Tensor) else scalars)[f"optimizer{number}/{name}/{key}"] = value

        own = {name: part.state_dict() for name, part in self.per_rank.items()}
        groups = [describe_groups(optimizer, self._names) for optimizer in self.optimizers]
        schedulers = {name: self.shared[name].state_dict() for name in self._scheduled()}
        ranks = gather_objects(
            {"scalars": scalars, "random": _random_state(), "parts": own, "groups": groups, "schedulers": schedulers}
        )
        plain = {
            "notes": dict(notes),
            "optimizers": [_describe(optimizer) for optimizer in self.optimizers],
            "shared": {name: part.state_dict() for name, part in self.shared.items()},
            "ranks": ranks,
        }
        write_tensors(folder, tensors, plain)

    def load_weights(self, folder: Path) -> None:
        with failing_together():
            stored = StoredTensors(folder)
        weights = {
            f"weights/{name}": weight.detach()
            for name, weight in self.weights.items()
            if name not in self.optional or f"weights/{name}" in stored.index
        }
        ours = {name: tuple(weights[name].shape) for name in weights}
        ours = {name: shape for part in gather_objects(ours) for name, shape in part.items()}
        theirs = {name: tuple(entry.size) for name, entry in stored.index.items() if name.startswith("weights/")}
        if differing := ours.items() ^ theirs.items():
            name, _ = min(differing)
            raise FlashPipeError(
                f"{name.split('/', 2)[2]} is {theirs.get(name, 'absent')} in {folder}, but {ours.get(name, 'absent')} "
                "in the model. Resume with the model and adapters that the checkpoint was saved from."
            )
        stored.read_into(weights)

    def load(self, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the notes, and the random state for the caller to restore when it is ready to go on."""
        with failing_together():
            stored = StoredTensors(folder)
            plain = migrated(stored.read_plain())
            own = plain["ranks"][rank := own_rank() % len(plain["ranks"])]
            self._require_the_same_parts(folder, plain, own)
        self.load_weights(folder)
        with failing_together():
            groups, shared = self._by_parameter_name(folder, plain, rank)
        scalars = {name: value for rank in plain["ranks"] for name, value in rank["scalars"].items()}
        held = {weight: name for weight, name in self._names.items() if weight not in self.updated_elsewhere}
        with failing_together():
            for number, (optimizer, settings) in enumerate(zip(self.optimizers, groups, strict=True)):
                names = {weight: f"optimizer{number}/{name}" for weight, name in held.items()}
                load_optimizer(optimizer, settings, names, stored, scalars)
        for parts, states in ((self.shared, shared), (self.per_rank, own["parts"])):
            for name, part in parts.items():
                part.load_state_dict(states[name])
        return plain["notes"], own["random"]

    @property
    def _names(self) -> dict[Tensor, str]:
        return {weight: name for name, weight in self.weights.items()}

    def _scheduled(self) -> dict[str, int]:
        """The shared parts that are schedulers, perhaps in wrappers, and the number of each one's optimizer."""
        found = {}
        for name, part in self.shared.items():
            inner = getattr(part, "scheduler", part)
            while hasattr(inner, "optimizer"):
                inner = inner.optimizer
            if inner in self.optimizers:
                found[name] = self.optimizers.index(inner)
        return found

    def _by_parameter_name(
        self, folder: Path, plain: dict[str, Any], rank: int
    ) -> tuple[list[list[dict[str, Any]]], dict[str, Any]]:
        """The settings of each optimizer's groups on this rank, and the shared parts' states to go with them."""
        ranks, shared, groups = plain["ranks"], dict(plain["shared"]), []
        for number, optimizer in enumerate(self.optimizers):
            saved = [each["groups"][number] for each in ranks]
            sources = find_sources(describe_groups(optimizer, self._names), saved, rank, folder)
            groups.append([saved[source.rank][source.group]["settings"] for source in sources])
            for name, scheduled in self._scheduled().items():
                if scheduled == number and name in ranks[0]["schedulers"]:
                    shared[name] = regrouped([each["schedulers"][name] for each in ranks], rank, sources)
        return groups, shared

    def _require_the_same_parts(self, folder: Path, plain: dict[str, Any], own: dict[str, Any]) -> None:
        def listed(optimizers: Sequence[Mapping[str, Any]], *parts: Mapping[str, Any]) -> list[str]:
            return [each["class"] for each in optimizers] + [name for part in parts for name in part]

        theirs = listed(plain["optimizers"], plain["shared"], own["parts"])
        ours = listed(list(map(_describe, self.optimizers)), self.shared, self.per_rank)
        if ours != theirs:
            raise FlashPipeError(
                f"{folder} holds the state of {', '.join(theirs) or 'the model alone'}, but this run has "
                f"{', '.join(ours) or 'the model alone'}. Set it up as the run that saved it."
            )


def restore_random_state(saved: Mapping[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["cpu"])
    if saved["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"])


def _random_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _describe(optimizer: Optimizer) -> dict[str, Any]:
    return {"class": type(optimizer).__name__, "groups": list(map(settings_of, optimizer.param_groups))}
