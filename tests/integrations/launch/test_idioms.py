"""The oracle is the same idiom under DDP: all that each process has seen."""

import random
from collections.abc import Mapping

import numpy as np
import pytest
import torch

from tests.integrations.launch import rebuilt_models  # noqa: F401
from tests.integrations.launch.backbone_idioms import BACKBONE_IDIOMS
from tests.integrations.launch.idioms import IDIOMS, Script
from tests.integrations.launch.launches import launched, never_alone, under_ddp

SAMPLE = set(random.Random(0).sample(sorted(IDIOMS), 20)) | set(list(BACKBONE_IDIOMS)[::2])
# The processes, whether the head is tied, and the plugin.
LAYOUTS = {
    "stages": (2, True, {}),
    "zero bubble": (3, False, {"schedule": "zero_bubble"}),
    "replicas": (4, True, {"num_stages": 2, "tied_weight": "last"}),
}


def flattened(value, path=""):
    """Tensors become arrays, as they may be handles, and as a pipe would pass ordinary ones through shared memory."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {name: leaf for key, part in parts for name, leaf in flattened(part, f"{path}/{key}").items()}
    return {path: (value.detach().double() + 0).cpu().numpy() if isinstance(value, torch.Tensor) else value}


def run_idiom(name, source, folder):
    folder.mkdir(exist_ok=True)
    if name in IDIOMS:
        return flattened(IDIOMS[name](Script(source, folder)))
    with never_alone():
        return flattened(BACKBONE_IDIOMS[name](Script(source, folder)))


def assert_as_under_ddp(name, layout, sources, processes, folder):
    count, tied, plugin = LAYOUTS[layout]
    expected = processes("ddp", count).run(under_ddp, run_idiom, name, sources[tied], folder / "ddp")
    ours = processes(layout, count).run(launched, run_idiom, name, sources[tied], folder / "ours", **plugin)
    assert any(value is not None for value in expected[0].values())
    for rank, (seen, exact) in enumerate(zip(ours, expected, strict=True)):
        assert seen.keys() == exact.keys()
        for key, value in exact.items():
            if isinstance(value, str | None):
                assert seen[key] == value, key
            else:
                assert np.shape(seen[key]) == np.shape(value), key
                np.testing.assert_allclose(seen[key], value, rtol=1e-4, atol=1e-5, err_msg=f"{key} on rank {rank}")


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        pytest.param(layout, name, marks=() if layout == "stages" and name in SAMPLE else pytest.mark.exhaustive)
        for layout in LAYOUTS
        for name in IDIOMS | BACKBONE_IDIOMS
    ],
)
def test_an_idiom_gives_what_it_does_under_ddp(layout, name, sources, processes, tmp_path):
    assert_as_under_ddp(name, layout, sources, processes, tmp_path)
