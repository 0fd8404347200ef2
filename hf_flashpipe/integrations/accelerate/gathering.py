"""accelerate's gathering, over pipelines in place of processes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.errors import FlashPipeError


class GathersOverPipelines(Accelerator):
    num_pipelines: int  # the batches in a step: one for each of a number of equal replicas, else one
    _network: Network  # gathers among the replicas of one stage, which stalls no pipeline

    @property
    def pipeline_index(self) -> int:
        return self.process_index % self.num_pipelines

    def gather(self, tensor: Any) -> Any:
        """Joins the values of the pipelines. The stages of one pipeline all have the same, so it counts once."""
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, but also for lists of any objects. The rows that evened out the last batch are dropped."""
        if not use_gather_object:
            with contextlib.suppress(TypeError):  # not all tensors
                return super().gather_for_metrics(
                    recursively_apply(torch.atleast_1d, input_data, error_on_other_type=True)
                )
        if self.num_pipelines == 1:
            return input_data
        joined = [item for items in self._network.gather_over_replicas(input_data) for item in items]
        state = self.gradient_state
        return joined[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else joined

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Over the pipelines."""
        reductions: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
        if reduction not in (*reductions, "none"):
            raise FlashPipeError(f"reduction is {reduction!r}. Use one of: {', '.join(reductions)}, none.")

        def reduced(value: Tensor) -> Tensor:
            if self.num_pipelines > 1 and reduction != "none":
                values = self._gather_tensor(value[None])
                value = reductions[reduction](values * 1.0 if reduction == "mean" else values, 0)
            return value.clone() if scale == 1 else value * scale

        return recursively_apply(reduced, tensor)

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        if self.num_pipelines == 1:
            return torch.atleast_1d(tensor)
        return torch.cat(self._network.gather_over_replicas(torch.atleast_1d(tensor.detach().cpu()))).to(tensor.device)
