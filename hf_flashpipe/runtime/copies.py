"""Checks that the ranks which hold the same weight, as replicas or as the ends of a tie, keep it the same."""

import collections
import math
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.distributed.ranks import gather_objects, gather_scalars
from hf_flashpipe.errors import FlashPipeError

_PROBE_VALUES = 2**16
_TOLERANCE = 1e-5  # of the norm, as cards of different kinds may round an update differently


def require_equal_copies(trained: Mapping[str, Tensor]) -> None:
    """Collective. They are compared by a random projection, so no weight is sent."""
    holders = collections.Counter(name for held in gather_objects(list(trained)) for name in held)
    own = {name: _project(weight) for name, weight in trained.items() if holders[name] > 1}
    firsts: dict[str, tuple[int, float]] = {}
    for rank, held in enumerate(gather_objects(own)):
        for name, (projection, norm) in held.items():
            first, expected = firsts.setdefault(name, (rank, projection))
            if abs(projection - expected) > _TOLERANCE * norm:
                raise FlashPipeError(
                    f"The copies of {name} on ranks {first} and {rank} have drifted apart, so the stages are no "
                    "longer one model. Give it the same optimizer settings, and make the same changes to it, on "
                    "every rank."
                )


def require_like_optimizers(
    optimizers: Sequence[Optimizer], tied: Sequence[Tensor], names: Mapping[Tensor, str], device: torch.device
) -> None:
    """Collective. Refuses a step that would update the copies of a tied weight differently, or update nothing."""
    settings = {names.get(weight): _settings_for(weight, optimizers) for weight in tied}
    checksum = zlib.crc32(repr(list(settings.values())).encode()) if tied else -1
    held = sum(len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups)
    checksums, counts = gather_scalars(torch.tensor([checksum, held], device=device)).T.tolist()
    if not any(counts):
        raise FlashPipeError("The optimizer has no parameter on any stage. Check which ones you freeze or leave out.")
    if len(set(checksums) - {-1}) > 1:
        first, *others = filter(None, gather_objects(settings))
        name, other = next((name, other[name]) for other in others for name in first if other[name] != first[name])
        keys = [key for key in first[name] | other if first[name].get(key) != other.get(key)]
        ours, theirs = (
            ", ".join(f"{key} {one[key]}" for key in keys if key in one) or "no optimizer"
            for one in (first[name], other)
        )
        raise FlashPipeError(
            f"The head is tied to {name}, which gets {ours} on the first stage but {theirs} on the last. Choose its "
            "parameter group by that name, or through model.get_input_embeddings(), which both stages have."
        )


def _settings_for(weight: Tensor, optimizers: Sequence[Optimizer]) -> dict[str, str]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if any(member is weight for member in group["params"]):
                values = {key: group[key] for key in (*optimizer.defaults, "initial_lr") if key in group}
                plain = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in values.items()}
                return {key: str(value) for key, value in {"optimizer": type(optimizer).__name__, **plain}.items()}
    return {}


def _project(weight: Tensor) -> tuple[float, float]:
    """Its product with a fixed random tensor of rank one, and its norm. Only small pieces are copied, to the host."""
    generator, width = torch.Generator().manual_seed(0), max(1, weight.shape[-1] if weight.ndim else 1)
    across, projection, squares = torch.randn(width, generator=generator), 0.0, 0.0
    for piece in weight.detach().reshape(-1, width).split(max(1, _PROBE_VALUES // width)):
        values = piece.cpu().float()
        projection += float(torch.randn(len(values), generator=generator) @ (values @ across))
        squares += float(torch.linalg.vector_norm(values)) ** 2
    return projection, math.sqrt(squares)
