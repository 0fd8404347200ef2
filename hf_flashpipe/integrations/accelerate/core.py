"""What the accelerators of our own classes and of a launched script share."""

import contextlib
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import nn
from torch.optim import Optimizer

from hf_flashpipe.distributed.watchdog import destroy_group_at_exit
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate import state
from hf_flashpipe.integrations.accelerate.private import stock_optimizer
from hf_flashpipe.integrations.setup import compile_options, launch_cutter, settings_for
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.tracing import tracing

Stages = tuple[Sequence[nn.Module], Sequence[Optimizer]]

_OTHER_ENGINES = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)


class PipelineAccelerator(Accelerator):
    num_pipelines: int  # the batches in a step

    def __init__(self, plugin: FlashPipePlugin | Cutter | None, /, *args: Any, **kwargs: Any) -> None:
        if isinstance(plugin, Cutter):
            super().__init__(*args, **kwargs)
            self.cutter = plugin
        else:
            settings = settings_for(plugin, use_cpu=kwargs.get("cpu", False))
            super().__init__(*args, **kwargs)
            self.cutter = Cutter(
                settings,
                self.device,
                self.mixed_precision,
                compiling=compile_options(self.state.dynamo_plugin),
                batch_per_process=launch_cutter() is not None,
            )
        self.plugin = self.cutter.settings.plugin
        self._stock_optimizers = weakref.WeakKeyDictionary[Optimizer, None]()  # in order, unlike a set
        if self.distributed_type in _OTHER_ENGINES:
            self._refuse(str(self.distributed_type.value))
        if self.parallelism_config is not None:
            self._refuse("parallelism_config")

    def pipeline_of(self, model: nn.Module) -> Pipeline:
        """The pipeline that trains the model. This is collective if the model is yet to be cut."""
        raise NotImplementedError

    def on_stages(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = (), *, writes: bool = False
    ) -> contextlib.AbstractContextManager[Stages]:
        """Collective. Yields this rank's parts of the models and optimizers, to read, or with `writes` to load."""
        raise NotImplementedError

    def sharing_batches(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Around an evaluation."""
        return contextlib.nullcontext()

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        self._stock_optimizers[stock_optimizer(optimizer)] = None
        return super().prepare_optimizer(optimizer, device_placement)

    def save_state(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> Path:
        """Collective. Save weights, optimizers, schedulers, random state, stateful loaders and registered objects."""
        return state.save_state(self, output_dir, options)

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """Collective. The stages, replicas and schedule may differ from those that saved it."""
        state.load_state(self, input_dir, options)

    def end_training(self) -> None:
        """Finish the trackers. The processes stay joined until they exit, so a save may follow."""
        for tracker in self.trackers:
            tracker.finish()
        destroy_group_at_exit()

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write the steps inside as a Chrome or Perfetto trace, and report where each rank's time went."""
        return tracing(Path(path), self._stock_optimizers, self.device)

    def _refuse(self, setting: str) -> None:
        raise FlashPipeError(f"{setting} can't be combined with a flashpipe pipeline. Turn it off.")
