"""Products of bfloat16 weights in float32, for CPUs that have no bfloat16 arithmetic.

On those, torch's own backward runs at about a hundredth of the speed.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_WEIGHTS_PER_BLOCK = 2**21  # 8 MiB in float32


def cpu_lacks_bfloat16() -> bool:
    """Without the instructions a bf16 product is emulated: 4 times slower than float32 with AVX-512, 70 with AVX2."""
    return torch.cpu.get_capabilities().get("avx512_bf16") is False


def needs_widening(weight: Tensor) -> bool:
    is_slow = weight.dtype == torch.bfloat16 and weight.is_cpu and cpu_lacks_bfloat16()
    return is_slow and not torch.is_autocast_enabled("cpu")


@dataclass(frozen=True)
class WidenedProduct:
    """A `Product` that widens the weight again in the backward, and never holds all of it in float32."""

    weight: Tensor

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        wide, output = rows.float(), rows.new_empty((len(rows), len(self.weight)), dtype=torch.float32)
        for features, block in _widened_blocks(self.weight):
            torch.mm(wide, block.T, out=output[:, features])
        return (output if onto is None else output.add_(onto)).to(rows.dtype)

    def input_gradient(self, output_grad: Tensor, onto: Tensor | None = None) -> Tensor:
        wide = output_grad.float()
        total = wide.new_zeros(len(wide), self.weight.shape[1]) if onto is None else onto.float()
        for features, block in _widened_blocks(self.weight):
            total.addmm_(wide[:, features], block)
        return total.to(output_grad.dtype)


def add_widened_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, rounded once."""
    wide = right.float()
    for features, block in _widened_blocks(total):
        total[features] = block.addmm_(left[features].float(), wide)


def _widened_blocks(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the weight in float32, all in one buffer.

    That is mapped apart from the heap, where freed blocks between live activations added 2 GB for Llama-3-8B.
    """
    step, width = min(len(weight), max(1, _WEIGHTS_PER_BLOCK // weight.shape[1])), weight.shape[1]
    buffer = torch.frombuffer(mmap.mmap(-1, 4 * step * width), dtype=torch.float32).view(step, width)
    for start in range(0, len(weight), step):
        block = weight[start : start + step]
        yield slice(start, start + step), buffer[: len(block)].copy_(block)
