"""The interpreter accepts code that the compiler rejects, so the kernels are also compiled."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.reference import needs_triton

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448}


@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "features", "instructions"),
    [
        (80, "bfloat16", 128, "plain", {"HMMA", "LDGSTS"}),
        (80, "float16", 80, "all", {"HMMA", "LDGSTS"}),
        (80, "float32", 64, "padded", set()),
        (89, "bfloat16", 256, "padded", {"HMMA"}),
        (90, "bfloat16", 128, "plain", {"HGMMA", "LDGSTS"}),
        (90, "float16", 64, "all", {"HGMMA", "LDGSTS"}),
        (90, "float32", 128, "plain", set()),
    ],
)
def test_kernels_compile_and_fit_shared_memory(capability, dtype, dim, features, instructions):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", json.dumps([[capability, dtype, dim, features]])]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr

    [kernels] = json.loads(result.stdout)
    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert instructions <= set(kernel["instructions"]), kernel
