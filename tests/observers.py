"""What torch's operators do inside a block."""

import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


class PeakBytes(TorchDispatchMode):
    """Of floating-point storage made inside. Token ids are left out: those of the whole batch are always held."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.ndim:
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


class Operators(TorchDispatchMode):
    """The calls of each by name, and the (name, shape) of each that made a new tensor."""

    def __init__(self):
        super().__init__()
        self.counts, self.made = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        self.counts[name] += 1
        if isinstance(result, torch.Tensor) and not operator._schema.returns[0].alias_info:
            self.made.append((name, result.shape))
        return result


def count_flops():
    """torch's counter leaves out products that are added in place."""

    def in_place(_, left, right, **__):
        return 2 * left.numel() * right[1]

    return FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place})
