"""Compiles the kernels for a GPU that need not be present, and prints what came out as JSON.

It runs as a process of its own, because the interpreter and the compiler can't share one.
"""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.mask import build_mask
from hf_flashpipe.kernels.tiles import Tile, architecture_of
from hf_flashpipe.kernels.triton import backend as triton_backend
from hf_flashpipe.kernels.triton import loss as triton_loss

KERNELS = [name for name in vars(triton_backend) if name.endswith("_kernel")]
INSTRUCTIONS = r"\b(HMMA|HGMMA|UTCHMMA|LDGSTS|UTMALDG|USETMAXREG|v_mfma|(?:buffer|global)_load_dwordx4)"


class AbsentGpu:
    def __init__(self, arch):
        self.target = GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)

    def get_current_device(self):
        return self.target.arch  # Triton keeps one cache per device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


class CompileOnly:
    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.compiled.append(self.kernel.warmup(*args, grid=grid, **kwargs))


def describe(kernel):
    if "amdgcn" in kernel.asm:
        dump = kernel.asm["amdgcn"]
        spilled = 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", dump)[1])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
            dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        spilled = int(re.search(r"STACK:(\d+)", dump)[1])
    instructions = sorted(
        {name.removeprefix("buffer_").removeprefix("global_") for name in re.findall(INSTRUCTIONS, dump)}
    )
    sizes = {"shared_bytes": kernel.metadata.shared, "spilled_bytes": spilled}
    return {**sizes, "instructions": instructions, "moves_twice": moves_twice(kernel.asm["ttgir"])}


def moves_twice(ttgir):
    """Whether Hopper's second warp group adds its range, moved by half a tile, to a coordinate that was moved too."""
    second_group = ttgir.partition("partition1(")[2]
    stored_at = re.search(r"async_tma_copy_local_to_global %\w+\[(%\w+),", second_group)
    return bool(stored_at and re.search(rf"tt\.splat {stored_at[1]} ", second_group))


@contextlib.contextmanager
def compiling_for(arch):
    """Inside, the product's own launcher compiles its kernels into the list that this gives."""
    gpu, compiled = AbsentGpu(arch), []
    triton.runtime.driver.set_active(gpu)
    card = triton_backend.Card(architecture_of(gpu.target.backend, arch), 108)
    replaced = {name: CompileOnly(getattr(triton_backend, name), compiled) for name in KERNELS}
    with mock.patch.multiple(triton_backend, describe_card=lambda _: card, **replaced):
        yield compiled


def compile_launches(arch, dtype, dim, features, lengths=((300, 300),)):
    """Every kernel that runs for these (queries, keys), with either backward, and for decoding."""
    scoring = Scoring(0.1, 30.0, 0.1, torch.tensor(1)) if features == "all" else Scoring(0.1)
    with compiling_for(arch) as compiled:
        for queries, keys in lengths:
            query, key, mask = inputs(queries, keys, dim, getattr(torch, dtype), padded=features != "plain")
            output, log_sum_exp = triton_backend.forward(query, key, key, mask, scoring)
            for backward in (triton_backend.split_backward, triton_backend.atomic_backward):
                backward([output, query, key, key, output, log_sum_exp], mask, scoring)
            query, key, mask = inputs(1, keys, dim, getattr(torch, dtype), padded=features != "plain")
            triton_backend.forward(query, key, key, mask, Scoring(*scoring[:2]))
    return list(dict.fromkeys(compiled))


def compile_slices(arch, dim):
    """The kernels that add to the sums of the keys' gradients, with either backward."""
    with compiling_for(arch) as compiled:
        query, key, mask = inputs(300, 1000, dim, torch.bfloat16, padded=False)
        saved, sums = [query, query, key, key, query, torch.zeros(query.shape[:3])], [key.float(), key.float()]
        for backward in (triton_backend.split_backward, triton_backend.atomic_backward):
            backward(saved, mask, Scoring(0.1), sums=sums)
    return compiled[1::2]


def compile_specialised(arch, dim, tile):
    forced = {"specialised_forward": Tile(*tile)}
    with compiling_for(arch) as compiled:
        for length in (300, 1024):
            query, key, mask = inputs(length, length, dim, torch.bfloat16, padded=False)
            triton_backend.specialised_forward(query, key, key, mask, Scoring(0.1), forced)
    return list(dict.fromkeys(compiled))


def compile_loss(arch, dtype):
    """With and without a cap and measures, for several numbers of tokens."""
    compiled = []
    triton.runtime.driver.set_active(AbsentGpu(arch))
    with mock.patch.object(
        triton_loss, "cross_entropy_kernel", CompileOnly(triton_loss.cross_entropy_kernel, compiled)
    ):
        for tokens, softcap in itertools.product((1, 16, 21), (None, 30.0)):
            logits, targets = torch.empty(tokens, 128256, dtype=getattr(torch, dtype)), torch.zeros(tokens).long()
            measures = softcap and torch.empty(tokens, 3)
            triton_loss.cross_entropy_(logits, targets, torch.ones(tokens), softcap, True, measures)
    return list(dict.fromkeys(compiled))


def inputs(queries, keys, dim, dtype, padded):
    real = torch.ones(1, keys, dtype=torch.bool) if padded else None
    real_queries = real[:, :queries] if padded else None
    mask = build_mask(torch.arange(queries)[None], keys, causal=True, real_keys=real, real_queries=real_queries)
    return torch.zeros(1, 32, queries, dim, dtype=dtype), torch.zeros(1, 8, keys, dim, dtype=dtype), mask


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    others = {"loss": compile_loss, "specialised": compile_specialised, "slices": compile_slices}
    kernels = others[case[0]](*case[1:]) if case[0] in others else compile_launches(*case)
    print(json.dumps([describe(kernel) for kernel in kernels]))
