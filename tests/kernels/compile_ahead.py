"""Compiles the kernels for a GPU that need not be present, and prints what came out as JSON.

It runs as a process of its own, because the interpreter and the compiler can't share one.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_flashpipe.kernels import triton_backend
from hf_flashpipe.kernels.mask import build_mask
from hf_flashpipe.kernels.scoring import Scoring


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps one cache per device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompileOnly:
    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.compiled.append(self.kernel.warmup(*args, grid=grid, **kwargs))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", dump)[1]),
        "instructions": sorted(set(re.findall(r"\b(HMMA|HGMMA|UTCHMMA|LDGSTS)\b", dump))),
    }


def compile_all(capability, dtype, dim, features):
    """The three kernels, through the product's own launcher."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    query, key = (torch.zeros(1, heads, 300, dim, dtype=getattr(torch, dtype)) for heads in (32, 8))
    real = torch.ones(1, 300, dtype=torch.bool) if features != "plain" else None
    mask = build_mask(torch.arange(300)[None], 300, causal=True, real_keys=real, real_queries=real)
    scoring = Scoring(0.1, 30.0, 0.1, torch.tensor(1)) if features == "all" else Scoring(0.1)
    compiled.clear()
    output, log_sum_exp = triton_backend.forward(query, key, key, mask, scoring)
    triton_backend.backward(output, query, key, key, output, log_sum_exp, mask, scoring)
    return [describe(kernel) for kernel in compiled]


if __name__ == "__main__":
    compiled = []
    for name in ("forward_kernel", "query_gradient_kernel", "key_value_gradient_kernel"):
        setattr(triton_backend, name, CompileOnly(getattr(triton_backend, name), compiled))
    print(json.dumps([compile_all(*case) for case in json.loads(sys.argv[1])]))
