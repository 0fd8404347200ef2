"""What stands behind a script's model: who holds which weight, and the pipeline, which is cut when first needed."""

import contextlib
import gc
import math
import uuid
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.handles.commit import Changes, commit, compare, copy_from_first_rank
from hf_flashpipe.distributed.handles.handle import ordinary, slot_of, view_of
from hf_flashpipe.distributed.handles.requests import this_rank
from hf_flashpipe.distributed.handles.shared import Shared, wait_for_releases
from hf_flashpipe.distributed.handles.slot import Slot
from hf_flashpipe.distributed.meetings import Priority, Topic, attend, require_all_ranks
from hf_flashpipe.distributed.ranks import announce, count_ranks, gather_objects
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import NO_HEAD, Family, find_weight_shared_by_layers, without_adapters
from hf_flashpipe.models.handles.conversion import use_handles
from hf_flashpipe.models.handles.lazy import forget_what_was_read
from hf_flashpipe.models.handles.quantized import scales_of
from hf_flashpipe.pipeline.cutter import Cutter, accept
from hf_flashpipe.pipeline.decoding.loop import Decoding
from hf_flashpipe.pipeline.notices import say_once
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.planning.out_of_memory import Expectation, explaining_out_of_memory
from hf_flashpipe.pipeline.whole.gradients import Gradients
from hf_flashpipe.pipeline.whole.head_copies import HeadCopies
from hf_flashpipe.pipeline.whole.mirror import Mirror
from hf_flashpipe.pipeline.whole.script_code import find_rebuilt_part
from hf_flashpipe.planner.profile import Workload

# For a call that gives the same result if this process makes it alone. A usual one waits out another rank's checkpoint.
_PATIENCE_SECONDS = {Priority.OPTIONAL: 5, Priority.USUAL: 600}


class WholeModel:
    """It is an attribute of the transformers model, and so is freed with that."""

    launch_cutter: ClassVar[Cutter]  # for a model that no accelerator has prepared
    alive: ClassVar["weakref.WeakKeyDictionary[WholeModel, None]"] = weakref.WeakKeyDictionary()

    def __init__(self, base: nn.Module) -> None:
        self.base = base
        self.root = base  # with its PeftModel around it, once that is prepared
        self.cutter = self.launch_cutter
        self.name = ""  # the same on all ranks, once they have met for it
        self.parameters: dict[str, Any] = {}  # the handles, as of the last meeting
        self.gradients = Gradients(self)
        self.pipeline: Pipeline | None = None
        self.decoding: Decoding | None = None  # while all ranks are in generate
        self.why_uncut: str | None = None  # its weights are then spread evenly, and every call runs alone
        self.rebuilt_part: str | None = None  # with one, the cut only shares out the weights, and every call runs alone
        self.is_prepared = False  # for training
        self.updates = 0
        self.version = 0  # of the weights that the holders have
        self.is_called_through_wrapper = False
        self.is_running_alone = False
        self.why_alone: str | None = None  # for every call but those of `decoding`, while this process is in generate
        self.is_in_its_forward = False  # which will compute whole logits
        self.reads_logits = {True: False, False: False}  # after its last call with labels, by whether that trained
        self.head_copies = HeadCopies()
        self._mirror: Mirror | None = None
        self._usual_purposes: set[str] = set()
        self._homes: list[Shared] = []
        self._trained: list[bool] = []
        self._holders: dict[str, tuple[int, ...]] = {}
        self._planned_for: tuple[int, bool] | None = None  # the number of layers, and whether a part was rebuilt
        self._is_planned_for_training = False
        self.has_had_a_training_call = False
        self.alive[self] = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is another model, which gets one of these when it is called."""
        return type(None), ()

    @classmethod
    def of(cls, model: nn.Module) -> "WholeModel":
        base = without_adapters(model)
        if vars(base).get("flashpipe_whole") is None:
            vars(base)["flashpipe_whole"] = cls(base)
        return vars(base)["flashpipe_whole"]

    @staticmethod
    def owning(parameter: Tensor) -> "WholeModel | None":
        """The prepared model that the parameter is a part of."""
        whole = vars(parameter).get("_whole", lambda: None)()
        return whole if whole and whole.is_prepared else None

    @property
    def is_placed(self) -> bool:
        return bool(self._holders)

    @property
    def stage(self) -> nn.Module:
        """This rank's part of the mirror."""
        if self._mirror is None:
            raise FlashPipeError(f"This needs a model that runs as a pipeline. {self.why_uncut}")
        return self._mirror.model

    def may_plan(self, *, trains: bool, reads: str | None = None) -> bool:
        """Whether `settle` will make a plan, and so has use for a batch. `reads` is as `Workload`'s."""
        # Our trainers plan before they know whether a script's own loss reads logits.
        planned = self.pipeline and self.pipeline.plan.workload
        is_unfit = bool(reads and planned and not planned.reads and not self.has_had_a_training_call)
        return not self.is_placed or (trains and (is_unfit or not self._is_planned_for_training))

    def note_change(self) -> None:
        """On every rank, when the holders' weights change."""
        self.version += 1
        self.head_copies.drop(only_trained=True)
        self.gradients.calls.note_update()

    def head_weights(self) -> dict[str, Any]:
        """The handles, by their names within the head."""
        head = Family.of(without_adapters(self.stage)).head
        return {} if head == NO_HEAD else dict(self.base.get_submodule(head).named_parameters())

    @contextlib.contextmanager
    def meeting(self, purpose: str, priority: Priority, *, is_patient: bool = False) -> Iterator[bool]:
        """Yield whether all ranks have come to this model for the same purpose."""
        if priority is Priority.OPTIONAL and purpose in self._usual_purposes:
            priority = Priority.USUAL
        patience = math.inf if is_patient else _PATIENCE_SECONDS.get(priority, math.inf)
        with watched(self.cutter.settings.timeout_seconds):
            if all_came := attend(Topic(f"{purpose} {self.name}", priority), patience):
                self._usual_purposes.add(purpose)
            yield all_came

    @contextlib.contextmanager
    def required_meeting(self, call: str) -> Iterator[None]:
        with watched(self.cutter.settings.timeout_seconds):
            require_all_ranks(Topic(f"{call} {self.name}", Priority.STEP), call)
            yield

    def prepare(self, root: nn.Module, cutter: Cutter, *, trains: bool) -> None:
        """With `trains` it is collective, and every rank takes the first one's weights, as DDP has it."""
        self.root = root
        self.cutter = cutter
        for inner in self.base.modules():  # a module of the script's own may have models inside
            if isinstance(inner, PreTrainedModel) and not isinstance(self.base, PreTrainedModel):
                vars(inner)["flashpipe_whole"] = self
        self._own(use_handles(root))
        cutter.cast_weights(root)
        if not trains:
            return
        self.is_prepared = True
        with self.required_meeting("Preparing a model"):
            slots = self._slots()
            if (changes := compare(slots)) is None:
                raise FlashPipeError("The processes' models have different parameters. Build the same one on each.")
            copy_from_first_rank([slots[name] for name in changes.differing])
            buffers = dict(root.named_buffers())
            for name, values in gather_objects({name: buffer.cpu() for name, buffer in buffers.items()})[0].items():
                buffers[name].data.copy_(values)

    @torch.inference_mode(False)
    def settle(self, batch: Workload | None = None, *, trains: bool = False) -> str | None:
        """Collective. Bring the holders and the pipeline up to date with the script's model, cutting it if need be.

        Returns what stands in the way, if the processes no longer have one and the same model.
        """
        current = self.current_mirror()
        self._own(current.handles if current else use_handles(self.root))
        slots = self._slots()
        if (changes := compare(slots)) is None:
            return "the processes' models have different parameters"
        if changes.differing:
            return f"the processes have written different values to {changes.differing[0]}"
        if len(set(slots.values())) < len(slots):
            return "two parameters share their .data, where a tie would share the parameter itself"

        plans = self.may_plan(trains=trains, reads=batch.reads if batch else None)
        is_stale = self._homes != [slot.home for slot in slots.values()] or plans
        is_stale = is_stale or current is not self._mirror
        trained, self._trained = self._trained, [handle.requires_grad for handle in self.parameters.values()]
        if trained != self._trained and self.pipeline and not self.rebuilt_part:
            is_stale = is_stale or bool(find_weight_shared_by_layers(self.base))  # which is fine while it is frozen
        has_changed = not is_stale and current is not None and current.follow(self.cutter.device)
        any_stale, any_changed = map(any, zip(*gather_objects((is_stale, has_changed)), strict=True))
        if changes.written or any_stale:
            self.head_copies.drop()
        if any_stale:
            self._cut(slots, changes, self._workload(batch), trains=trains, plans=plans)
        else:
            commit(slots, changes, self._holders, self._place)
            if any_changed and self.pipeline is not None:
                self.pipeline.cut.sync_model_changes()
        if changes.written:
            self.note_change()
        for name, held in self.held_parameters().items():
            held.requires_grad_(self.parameters[name].requires_grad)
        return None

    def require_settled(self, call: str, *, trains: bool = False) -> None:
        if obstacle := self.settle(trains=trains):
            raise FlashPipeError(
                f"{call} needs one model, but {obstacle}. Make the same change on every process, or make it before "
                "the model is prepared, which copies the first process's weights."
            )

    def held_parameters(self) -> dict[str, Tensor]:
        """The real parameters on this rank, by the names of their handles."""
        homes: dict[str, Any] = {name: slot_of(handle).home for name, handle in self.parameters.items()}
        rank = this_rank()
        return {name: home.tensor for name, home in homes.items() if home is not None and rank in home.holders}

    def describe_switches(self) -> int | None:
        return None if self._mirror is None else self._mirror.describe_switches()

    def current_mirror(self) -> Mirror | None:
        """None if the script has replaced a part of the model since the mirror was built."""
        return self._mirror if self._mirror and self._mirror.has_the_same_structure(self.root) else None

    def _own(self, handles: dict[str, Any]) -> None:
        self.parameters = handles
        reference = weakref.ref(self)
        for handle in self.parameters.values():
            vars(handle)["_whole"] = reference
            if view_of(handle) is not None:
                handle.data = ordinary(handle)

    def _slots(self) -> dict[str, Slot]:
        """Of the parameters, and of the scales of 4-bit ones."""
        slots = {}
        for name, handle in self.parameters.items():
            slots[name] = slot_of(handle)
            slots |= {f"{name}/{path}": slot_of(scale) for path, scale in scales_of(handle).items()}
        return slots

    def _workload(self, batch: Workload | None) -> Workload | None:
        """A trainer knows the data and the optimizer better than one batch shows."""
        known = self.cutter.workload
        if not (known and batch):
            return known or batch
        pictured = known if known.pictures else batch
        return replace(known, reads=batch.reads, pictures=pictured.pictures, picture_tokens=pictured.picture_tokens)

    def _cut(
        self, slots: Mapping[str, Slot], changes: Changes, batch: Workload | None, *, trains: bool, plans: bool
    ) -> None:
        is_first = not self.is_placed
        if is_first:
            gc.collect()  # a model that the script has dropped makes room
            wait_for_releases()
            self.name = gather_objects(uuid.uuid4().hex)[0]
        earlier = self.pipeline
        self._mirror = self._accepted_mirror()
        if self._mirror is None:
            say_once(f"{self.why_uncut} So the processes share out its weights, but each runs all its layers, slowly.")
            self.pipeline = None
            holders = _spread_evenly(self.parameters)
            self._is_planned_for_training = True
        else:
            self.pipeline = self._cut_mirror(self._mirror, batch, trains=trains, plans=plans)
            by_rank = gather_objects(set(self._mirror.own_names))
            holders = {name: tuple(r for r, own in enumerate(by_rank) if name in own) for name in self.parameters}
        self._holders = {name: holders[name.partition("/")[0]] for name in slots}

        if is_first:
            announce("loading each stage's weights")
        expectation = self.pipeline.expectation if self.pipeline else Expectation(None, None, "none")
        with explaining_out_of_memory("loading its weights", expectation):
            commit(slots, changes, self._holders, self._place)
            self._homes = [slot.home for slot in slots.values() if isinstance(slot.home, Shared)]
            self._move_held(self.cutter.device)
        forget_what_was_read()
        if self._mirror is not None and self.pipeline is not None:
            self._mirror.fill(self.parameters)
            self.pipeline.wrapped = self._mirror.model
            self.pipeline.sync_model_changes(self.cutter.autocast_dtype(), master_weights=False)
            if self.cutter.compiling is not None:
                self.pipeline.compile_layers(**self.cutter.compiling)
            vars(self.pipeline.cut)["neftune_noise_alpha"] = neftune_alpha(earlier) if earlier else 0.0

    def _accepted_mirror(self) -> Mirror | None:
        self.why_uncut = None
        if not isinstance(self.base, PreTrainedModel):
            self.why_uncut = f"{type(self.base).__name__} is not one of transformers' models."
            return None
        mirror = Mirror(self.root)
        try:
            accept(base := without_adapters(mirror.model))
        except FlashPipeError as error:
            self.why_uncut = str(error)
            return None
        layers = Family.of(base).layers
        if len(list(base.get_submodule(layers[0].rpartition(".")[0]).children())) != len(layers):
            self.why_uncut = "The model's layers are not as many as its config's num_hidden_layers. Set that too."
            return None
        if len(layers) < self.cutter.settings.placement.chunks and not self.is_prepared:
            self.why_uncut = f"The model has only {len(layers)} layers."
            return None
        self.rebuilt_part = find_rebuilt_part(self.base)
        if self.rebuilt_part:  # its layers may lack the modules that make a half
            replace(Family.of(base), halves=()).attach_to(base)
        return mirror

    def _cut_mirror(self, mirror: Mirror, batch: Workload | None, *, trains: bool, plans: bool) -> Pipeline:
        """A plan that was made for training stands, as a new one would move weights and optimizer state."""
        base = without_adapters(mirror.model)
        parts = len(Family.of(base).layers), bool(self.rebuilt_part)
        if self.pipeline and parts == self._planned_for and not plans:
            return self.cutter.cut_again(base, self.pipeline)
        self._planned_for = parts
        self._is_planned_for_training = trains
        self._move_held(torch.device("cpu"))  # the profile needs the device
        if not trains:
            base.requires_grad_(False)
        cutter = self.cutter if self.is_prepared else self.cutter.for_a_second_model(parts[0])
        return cutter.cut(base, base, batch, profiles=not self.rebuilt_part)

    def _move_held(self, device: torch.device) -> None:
        for home in self._homes:
            if home.is_here:
                home.tensor.data = home.tensor.data.to(device)
                if home.tensor.grad is not None:
                    home.tensor.grad.data = home.tensor.grad.data.to(device)

    def _place(self, name: str, values: Tensor) -> Tensor:
        return nn.Parameter(values.to(self.cutter.device, copy=True), requires_grad=False)


def neftune_alpha(pipeline: Pipeline) -> float:
    return float(getattr(pipeline.cut, "neftune_noise_alpha", 0.0))


def _spread_evenly(parameters: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    total, before = sum(handle.nbytes for handle in parameters.values()), 0
    holders: dict[str, tuple[int, ...]] = {}
    for name, handle in parameters.items():
        holders[name] = (before * count_ranks() // (total + 1),)
        before += handle.nbytes
    return holders
