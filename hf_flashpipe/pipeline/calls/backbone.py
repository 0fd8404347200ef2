"""A call of the backbone. All forwards run first, and all backwards once the callers have computed their losses."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

import torch

from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.distributed.watchdog import count_step
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.padded_rows import PaddedRows
from hf_flashpipe.pipeline.calls.exports import Exchange
from hf_flashpipe.pipeline.calls.switches import Switches
from hf_flashpipe.pipeline.language_model import CutLanguageModel
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.planning.batch_planner import Caller
from hf_flashpipe.runtime.activations import Exports, Field
from hf_flashpipe.runtime.executor import MicrobatchState


class BackboneCall:
    """Building one is collective, and so are `forward` and `backward`."""

    def __init__(self, pipeline: Pipeline, rows: PaddedRows, autocast_dtype: torch.dtype | None, reads: str) -> None:
        self._trains = torch.is_grad_enabled()
        if self._trains and not (schedule := pipeline.settings.schedule).flushes:
            raise FlashPipeError(
                f"A loss on logits or hidden states needs a flush, which the {schedule.name} schedule lacks. Use 1f1b, "
                "or give labels and read only .loss. To evaluate, use torch.no_grad()."
            )
        count_step()
        pipeline.drain()
        self.pipeline = pipeline
        self.batch, origins = cast(CutLanguageModel, pipeline.cut).split_rows(rows, pipeline.splitter)
        self.batch_of_rank = list(map(pipeline.splitter.sharing.index_of, range(count_ranks())))
        self._readers = [[rank for rank, own in enumerate(self.batch_of_rank) if own == origin] for origin in origins]
        self._autocast_dtype = autocast_dtype
        self._caller = Caller(reads, rows.input_ids.numel(), held_bytes=0)
        self._switches = Switches(pipeline.model) if self._trains else None
        self._states: list[MicrobatchState] = []
        self._held_bytes = 0

    def forward(self, earlier: Collection["BackboneCall"]) -> Exports:
        """`earlier` calls still wait for their backward. They give up their activations if this one has no room."""
        pipeline, caller = self.pipeline, self._caller._replace(held_bytes=sum(call._held_bytes for call in earlier))
        options, use = pipeline.choose_options(self.batch, self._autocast_dtype, caller)
        if not use.fits and caller.held_bytes:
            for call in earlier:
                call._keep_only_inputs()
            options = replace(
                pipeline.choose_options(self.batch, self._autocast_dtype, self._caller)[0], recompute_stages=True
            )
        self.batch = replace(self.batch, options=options)
        self._held_bytes = use.activation_bytes
        with pipeline.running():
            self._states = pipeline.runner.forward(self.batch)
            self._exchange = Exchange(pipeline.network.transport, self._states, self._readers)
            exports = self._exchange.deliver(self._states)
        pipeline.tokens_trained += self.batch.tokens * self._trains
        return exports

    def backward(self, gradients: Exports, reached: Sequence[Collection[Field]]) -> None:
        """Add the sum of the batches' gradients to `.grad` on this rank. `reached` is as `Exchange` takes it."""
        assert self._switches is not None
        with self.pipeline.running(), self._switches.restored(), torch.enable_grad():
            states = self._states or self.pipeline.runner.forward(self.batch)  # which a second backward needs
            self._states = []
            self._held_bytes = 0
            self._exchange.return_gradients(states, gradients, reached)
            self.pipeline.runner.backward(states)

    def _keep_only_inputs(self) -> None:
        self._held_bytes = 0
        for state in self._states:
            state.drop_graphs()
