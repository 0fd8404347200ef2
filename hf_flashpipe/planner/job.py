"""What is to be planned, and the ways to run it that its settings leave open."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from hf_flashpipe.limits import MAX_SLICES
from hf_flashpipe.planner.cuts.partition import even_partition
from hf_flashpipe.planner.hardware import Cluster
from hf_flashpipe.planner.profile import Stretch, Workload
from hf_flashpipe.planner.slices import Chains, Slicer, require_few_slices
from hf_flashpipe.schedules.catalogue import AUTO_SCHEDULES, DEFAULT_CHUNKS, DEFAULT_SCHEDULE, SCHEDULES, Schedule

_GRANULES = 16
_MICROBATCHES_PER_WORKER = 4  # where the batch is unknown: GPipe's rule of thumb for a small bubble
# To keep the search quick, slices are shorter than the usual only in a step that then has few.
_USUAL_SLICE, _MOST_SLICES = 2048, 2048
_FOR_MEMORY = 4  # slices may be this many times shorter than their least, if nothing else fits


@dataclass(frozen=True)
class Option:
    """Everything but the cut."""

    schedule: Schedule
    replicas: tuple[int, ...] | None  # None: chosen together with the cut
    microbatches: int  # of all the step's batches together. A chain of slices counts as one
    recompute: str


@dataclass(frozen=True)
class Job:
    """None and "auto" leave a choice to the planner."""

    cluster: Cluster
    workload: Workload | None  # None: every micro-batch is the profiled one
    num_stages: int | None = None
    replicas: tuple[int, ...] | Literal["equal", "auto"] = "auto"
    batches: int = 1  # per step. More than one needs as many replicas of every stage
    num_microbatches: int | None = None  # per batch
    schedule: str = DEFAULT_SCHEDULE.name
    partition: tuple[float, ...] | Literal["even"] | None = None  # layers per stage or chunk
    recompute: str = "auto"
    chunks: int = DEFAULT_CHUNKS
    vertical_sync: bool = False
    shards_optimizer: bool = True
    syncs_tied_rows_sparsely: bool = False
    cuts_layers: bool = False  # whether a cut that is searched for may fall inside a layer
    slice_tokens: int | None = None
    chooses_slices: bool = False  # whether the search sets `slice_tokens`
    chains: Chains = ()  # of a real batch, for which memory must suffice in place of the workload's

    @property
    def units_per_layer(self) -> int:
        """A cut counts units: layers, or their halves."""
        is_dictated = isinstance(self.partition, tuple) and any(count % 1 for count in self.partition)
        return 2 if self.cuts_layers or is_dictated else 1

    @property
    def units(self) -> int:
        return self.cluster.layers * self.units_per_layer

    def in_units(self, cut: Iterable[range | Stretch]) -> list[range]:
        return [range(*(round(end * self.units_per_layer) for end in (span.start, span.stop))) for span in cut]

    @property
    def slicer(self) -> Slicer | None:
        flushes = self.schedule == "auto" or SCHEDULES[self.schedule].flushes
        return self.cluster.profiles[0].slicer if self.workload and flushes else None

    def slice_choices(self) -> list[int]:
        """For `slice_tokens`, the largest first."""
        if not (self.chooses_slices and self.slicer and self.workload):
            return []
        longest = max(self.workload.document_length, self.workload.longest_document)
        tokens = max(longest, self.workload.documents * self.batches * self.workload.document_length)
        least = max(
            self.slicer.least_tokens / _FOR_MEMORY, min(tokens / _MOST_SLICES, _USUAL_SLICE), tokens / MAX_SLICES
        )
        return [size for power in reversed(range(longest.bit_length())) if least <= (size := 2**power) <= longest / 1.5]

    def typical_slices(self) -> tuple[int, ...]:
        """Those of a document of the mean length, if it is cut."""
        if self.chains or not (self.slicer and self.workload and self.slice_tokens):
            return ()
        require_few_slices(length := self.workload.document_length, self.slice_tokens)
        return self.slicer.cut([length], self.slice_tokens) if length > self.slice_tokens else ()

    def largest_chains(self, microbatches: int) -> Chains:
        """Of a step that has the longest document, if that is cut."""
        if self.chains or not (self.slicer and self.workload and self.slice_tokens):
            return self.chains
        mean, documents = self.workload.document_length, self.workload.documents * self.batches
        lengths = [max(mean, self.workload.longest_document), *[mean] * (documents - 1)]
        if lengths[0] <= self.slice_tokens:
            return ()
        dealt = self.slicer.deal(lengths, [[index] for index in range(documents)], microbatches, self.slice_tokens)
        return tuple(chain.sizes for chain in dealt)

    def options(self) -> Iterator[Option]:
        for schedule in AUTO_SCHEDULES if self.schedule == "auto" else (SCHEDULES[self.schedule],):
            as_run = schedule.in_two_passes if self.workload and self.workload.reads else schedule
            # With all micro-batches alive, even the inputs of every layer can be too much.
            modes = ("auto", "stage") if as_run.holds_all and self.recompute == "auto" else (self.recompute,)
            for replicas in self._replica_choices(schedule):
                for count in self._microbatch_choices(schedule, replicas):
                    yield from (Option(as_run, replicas, count, mode) for mode in modes)

    @property
    def granule(self) -> int:
        """Unequal replicas come in multiples of this, which keeps the search of a large cluster quick."""
        return max(1, self.cluster.workers // max(_GRANULES, (self.num_stages or 0) + _GRANULES // 2))

    def spread(self) -> tuple[int, ...]:
        """The longest pipeline that the settings allow, with the workers shared out as equally as they can be."""
        workers = self.cluster.workers
        return tuple(map(len, even_partition(workers, self.num_stages or min(workers, self.cluster.layers))))

    def _replica_choices(self, schedule: Schedule) -> Iterator[tuple[int, ...] | None]:
        workers, takes_unequal = self.cluster.workers, schedule.takes_unequal_replicas
        if isinstance(self.replicas, tuple):
            choices = [self.replicas]
        else:
            stage_counts = [self.num_stages] if self.num_stages else range(1, workers + 1)
            choices = [(workers // stages,) * stages for stages in stage_counts if workers % stages == 0]
            choices += [self.spread()] * (self.replicas == "auto" and self.spread() not in choices)
        for replicas in choices:
            is_pointless = len(replicas) == 1 and self.schedule == "auto" and schedule != DEFAULT_SCHEDULE
            allowed = (takes_unequal or len(set(replicas)) == 1) and not is_pointless
            if allowed and schedule.placement(replicas, self.chunks).chunks <= self.cluster.layers:
                yield replicas
        has_room = self.num_stages not in (1, workers) and workers > 2 and not self.slice_tokens
        if self.replicas == "auto" and takes_unequal and has_room and (self.num_stages or not self.partition):
            yield None

    def _microbatch_choices(self, schedule: Schedule, replicas: tuple[int, ...] | None) -> list[int]:
        """Most first. Each replica gets the same number where it can."""
        documents = self.workload.documents * self.batches if self.workload else math.inf
        if self.typical_slices():  # each is a chain
            return [int(documents)]
        if self.num_microbatches:
            too_few = self.num_microbatches < schedule.least_microbatches(len(replicas) if replicas else 1)
            return [] if too_few else [int(min(self.num_microbatches * self.batches, documents))]
        if self.workload is None:
            return [_MICROBATCHES_PER_WORKER * self.cluster.workers]

        documents, turns = int(documents), replicas[0] if replicas and len(set(replicas)) == 1 else 1
        each = max(1, documents // turns)
        shares = [share for share in range(1, each + 1) if each % share == 0 or share.bit_count() == 1]
        least = schedule.least_microbatches(len(replicas or self.spread()) * self.batches)
        counts = {count for share in shares if least <= (count := share * turns) <= documents}
        # A count is by batch, so that it can be given back as `num_microbatches`.
        choices = sorted({count for count in counts if count % self.batches == 0} | {documents}, reverse=True)
        is_slow = replicas is None and self.cluster.workers > _GRANULES  # each would take seconds
        return choices[:1] if is_slow else choices
