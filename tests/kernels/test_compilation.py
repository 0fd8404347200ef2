"""The interpreter accepts code that the compiler rejects, so the kernels are also compiled, with no GPU.

`make test` compiles a sample. `make compile-check` compiles every entry of the tile table.
"""

import importlib.metadata
import itertools
import json
import os
import subprocess
import sys

import pytest

from hf_flashpipe.kernels.tiles import SPECIALISED_TILES, active_table, architecture_of
from tests.kernels.reference import needs_triton
from tests.sweeps import sampled

pytestmark = needs_triton

# Shared memory per block, the matrix instruction, and the asynchronous load. gfx942 has none: it must load wide.
CARDS = {
    80: (166_912, "HMMA", "LDGSTS"),
    86: (101_376, "HMMA", "LDGSTS"),
    89: (101_376, "HMMA", "LDGSTS"),
    90: (232_448, "HGMMA", "UTMALDG"),
    100: (232_448, "UTCHMMA", "UTMALDG"),
    120: (101_376, "HMMA", "LDGSTS"),
    "gfx942": (65_536, "v_mfma", "load_dwordx4"),
}
LAUNCHES = ("forward", "query_gradient", "key_value_gradient", "delta", "all_gradients", "decode", "merge")
# At head sizes 64 and 128 nothing spills registers but the kernels that own keys, by these bytes per thread.
SPILLS = {
    (128, "key_value_gradient"): {80: 40, 86: 64, 89: 64, 120: 120},
    (128, "all_gradients"): {80: 104, 86: 16, 89: 16, 90: 96, 100: 8, 120: 48},
    (64, "all_gradients"): {80: 40, 120: 104},
}
SPILLS_ON_TRITON_3_6 = {(128, "key_value_gradient"): {90: 24}}


def compile_launches(*case):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", json.dumps(case)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("arch", "dim"),
    sampled([(arch, dim) for arch in CARDS for dim in (64, 128, 256)], [(90, 128)]),
)
def test_the_table_fits_the_card_and_uses_its_fast_instructions(arch, dim):
    shared_bytes, *instructions = CARDS[arch]
    kernels = dict(zip(LAUNCHES, compile_launches(arch, "bfloat16", dim, "plain"), strict=True))
    table = active_table()[architecture_of("cuda" if isinstance(arch, int) else "hip", arch)][dim]
    spills = [SPILLS, *[SPILLS_ON_TRITON_3_6] * importlib.metadata.version("triton").startswith("3.6.")]
    for name, tile in table.by_kernel().items():
        kernel, expected = kernels[name], set(instructions)
        if isinstance(arch, int) and tile.outer < 64:  # too few rows for a warp group's instructions
            expected = {"HMMA", "UTMALDG" if tile.tma else "LDGSTS"}
        assert kernel["shared_bytes"] <= shared_bytes, name
        assert expected <= set(kernel["instructions"]), name
        if dim <= 128:
            assert kernel["spilled_bytes"] <= max(known.get((dim, name), {}).get(arch, 0) for known in spills), name


@pytest.mark.parametrize(
    ("arch", "dim", "choice"), sampled(list(itertools.product((90, 100), (64, 128), range(3))), [(90, 128, 0)])
)
def test_the_specialised_forward_gives_its_warps_roles_and_compiles_once(arch, dim, choice):
    shared_bytes, *instructions = CARDS[arch]
    [kernel] = compile_launches("specialised", arch, dim, SPECIALISED_TILES[f"sm_{arch}"][choice])
    assert {*instructions, "USETMAXREG"} <= set(kernel["instructions"])  # the last deals registers out by role
    assert kernel["shared_bytes"] <= shared_bytes and not kernel["moves_twice"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arch", "dtype", "dim"),
    [(arch, "float16", dim) for arch in CARDS for dim in (16, 64, 80, 256)]
    + [(arch, "float32", dim) for arch in CARDS for dim in (64, 128, 256)],
)
def test_it_still_fits_with_padding_soft_capping_and_dropout(arch, dtype, dim):
    assert max(kernel["shared_bytes"] for kernel in compile_launches(arch, dtype, dim, "all")) <= CARDS[arch][0]


@pytest.mark.parametrize(("arch", "dim"), sampled([(arch, 128) for arch in CARDS], [(89, 128)]))
def test_the_kernels_that_add_to_a_slice_s_sums_fit_and_spill_little(arch, dim):
    kernels = compile_launches("slices", arch, dim)
    assert len(kernels) == 2 and max(kernel["shared_bytes"] for kernel in kernels) <= CARDS[arch][0]
    assert max(kernel["spilled_bytes"] for kernel in kernels) <= max(max(known.values()) for known in SPILLS.values())


@pytest.mark.exhaustive
def test_new_lengths_compile_nothing_new():
    lengths = [(300, 300), (17, 17), (64, 64), (48, 1001), (1024, 1024), (4097, 4097)]
    assert len(compile_launches(90, "bfloat16", 128, "plain", lengths)) == len(LAUNCHES)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    sampled([(arch, dtype) for arch in CARDS for dtype in ("bfloat16", "float32")], [(90, "bfloat16")]),
)
def test_the_loss_compiles_once_for_all_lengths_and_does_not_spill(arch, dtype):
    assert [kernel["spilled_bytes"] for kernel in compile_launches("loss", arch, dtype)] == [0, 0]
