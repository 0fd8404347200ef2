"""The stock forward on handles, for a call that the pipeline can't take. One process runs all the layers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.handles.handle import slot_of
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.handles.lazy import keeping_what_is_read
from hf_flashpipe.pipeline.notices import say_once
from hf_flashpipe.pipeline.whole.model import WholeModel, neftune_alpha


def run_alone(whole: WholeModel, forward: Callable[[], Any], reason: str | None) -> Any:
    if whole.pipeline is not None:
        say_once(
            "a call of the model runs in its own process, with the other stages' weights, because "
            f"{str(reason).rstrip('.')}. That is exact, but slower than a pipeline, and keeps all layers' activations."
        )
    whole.is_running_alone = True
    try:
        with keeping_what_is_read(), _adding_noise(whole):
            return forward()
    finally:
        whole.is_running_alone = False


def guard_against_changes(whole: WholeModel) -> Callable[[str], None]:
    """For a result that is computed only if it is read. The guard raises if it would no longer be this call's."""
    state = whole.version, whole.describe_switches()

    def require_unchanged(name: str) -> None:
        is_written = not all(slot_of(handle).is_settled for handle in whole.parameters.values())
        if is_written or not whole.current_mirror() or state != (whole.version, whole.describe_switches()):
            raise FlashPipeError(
                f"A pipeline computes {name} only when it is needed. But the model's weights, mode or adapters have "
                "changed since this call. Use it right after the call."
            )

    return require_unchanged


@contextlib.contextmanager
def _adding_noise(whole: WholeModel) -> Iterator[None]:
    """Our Trainer leaves NEFTune to the pipeline, so a call that is no step of it must add the noise itself."""
    alpha = neftune_alpha(whole.pipeline) if whole.pipeline and whole.base.training else 0

    def add(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        return embedded + torch.empty_like(embedded).uniform_(-1, 1) * alpha / embedded[0].numel() ** 0.5

    base: Any = whole.base
    with base.get_input_embeddings().register_forward_hook(add) if alpha else contextlib.nullcontext():
        yield
