"""Process groups that pose as NCCL's. All are gloo's, but one that was asked for as such is a group of its own.

So ranks that wait for each other, one over NCCL and one over gloo, never meet, as on real cards.
"""

import inspect
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.stand_in_card.faults import note
from tests.stand_in_card.tensors import is_on_card, unwatched

_OF_TENSORS = "all_reduce broadcast isend irecv send recv all_gather all_gather_into_tensor all_gather_single"
_OF_OBJECTS = "all_gather_object gather_object broadcast_object_list scatter_object_list send_object_list"

_on_host = set()


def install():
    init, new_group, barrier = dist.init_process_group, dist.new_group, dist.barrier

    def new_group_over_gloo(*args, backend=None, pg_options=None, **options):
        group = new_group(*args, **options)
        if backend == "gloo":
            _on_host.add(group)
        return group

    dist.init_process_group = lambda backend=None, device_id=None, **options: init("gloo", **options)
    dist.new_group = new_group_over_gloo
    dist.get_backend = lambda group=None: "gloo" if group in _on_host else "nccl"
    dist.barrier = lambda group=None, device_ids=None: barrier(group)
    dist.ProcessGroupNCCL = SimpleNamespace(Options=lambda: SimpleNamespace(config=SimpleNamespace()))
    for names, check in ((_OF_TENSORS, _check_tensors), (_OF_OBJECTS, _check_objects)):
        for name in set(names.split()) & set(vars(dist)):
            setattr(dist, name, _checked(getattr(dist, name), check))


def _checked(collective, check):
    def run(*args, **options):
        given = inspect.signature(collective).bind(*args, **options).arguments
        tensors = [leaf for leaf in tree_leaves(list(given.values())) if isinstance(leaf, torch.Tensor)]
        check(collective.__name__, tensors, given.get("group"))
        with unwatched():
            if collective.__name__ in ("all_gather_into_tensor", "all_gather_single"):  # NCCL takes any shapes
                args = [tensor.view(-1) for tensor in args]
            return collective(*args, **options)

    return run


def _check_tensors(name, tensors, group):
    for tensor in tensors:
        if is_on_card(tensor) == (group in _on_host):
            note(f"{name} of a tensor on {tensor.device} over {dist.get_backend(group)}")
        if not tensor.is_contiguous():
            note(f"{name} of a tensor that is not contiguous")


def _check_objects(name, tensors, group):
    if any(map(is_on_card, tensors)):
        note(f"{name} of a tensor on the card, which the other ranks would put on this rank's")
