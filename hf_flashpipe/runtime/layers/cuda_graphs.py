"""Keeps CUDA graphs out of a pipeline's compiled layers.

A graph's outputs are overwritten by its next call after any backward. In a pipeline they are by then the activations
of other micro-batches.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from hf_flashpipe.torch_private import inductor_options

_GRAPHS = "triton.cudagraphs"


def without_cuda_graphs(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`torch.compile`'s keywords, with all else that they ask for."""
    backend, changed = keywords.get("backend", "inductor"), dict[str, Any]()
    if backend == "cudagraphs":
        changed = {"backend": "aot_eager", "mode": None}
    elif backend == "inductor":
        options = inductor_options(keywords.get("mode")) | (keywords.get("options") or {})
        changed = {"mode": None, "options": options | {_GRAPHS: False}} if options[_GRAPHS] else {}
    if changed:
        warnings.warn(
            "The layers are compiled without CUDA graphs, which would overwrite the activations of the micro-batches "
            "in flight.",
            stacklevel=1,
        )
    return {**keywords, **changed}
