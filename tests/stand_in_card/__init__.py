"""A stand-in card: CPU tensors that pose as an H100's, so that we and our dependencies take our CUDA branches.

`install()` changes the process for good. It then notes, and `checked()` fails on:

- tensors of the host and the card in one operator, or a host tensor in a Triton kernel;
- a tensor in the wrong kind of process group, or one of the card's in a pickle that goes to another rank;
- a wait of the host for the card, inside the executor;
- a large float32 product, inside an executor that is to compute in bfloat16.

It has no streams, no CUDA graphs and no memory of its own, its autocast has the CPU's lists of operators, and
`torch.compile` leaves its frames uncompiled. Triton's kernels run in the interpreter.
"""

from tests.stand_in_card import cuda, groups, tensors
from tests.stand_in_card.faults import checked, watch_the_executor

__all__ = ["checked", "install"]


def install():
    import bitsandbytes  # noqa: F401 (it would look for CUDA's libraries, and its operators run on the CPU here)

    cuda.install()
    groups.install()
    watch_the_executor()
    tensors.install()
