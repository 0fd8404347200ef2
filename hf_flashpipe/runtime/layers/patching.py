"""Wraps the `forward` of single modules, so that their class, parameters and names stay as they are."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_EARLIER = "flashpipe_earlier_forward"


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the module and its earlier forward, and then the call's arguments. A module takes one.

    The signature stays too, as the Trainer chooses the data's columns by it.
    """
    earlier = module.forward
    replace_forward(module, functools.update_wrapper(functools.partial(wrapper, module, earlier), earlier))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    if _EARLIER not in vars(module):
        vars(module).update({_EARLIER: vars(module).get("forward"), "forward": forward})


def unwrap_forwards(model: nn.Module) -> None:
    """Of the modules inside `model`."""
    for module in model.modules():
        if module is not model and _EARLIER in vars(module):
            del module.forward
            if (earlier := vars(module).pop(_EARLIER)) is not None:
                module.forward = earlier
