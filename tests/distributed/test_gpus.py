"""What happens on a machine with a GPU, with stand-ins for the driver's answers."""

import os
from unittest import mock

import pytest
import torch

from hf_flashpipe import FlashPipeAccelerator, FlashPipeError, cli
from hf_flashpipe.distributed import devices, gpus
from hf_flashpipe.runtime.layers.products import add_product_
from tests.kernels.reference import DEVICE

GIB = 2**30


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)


def test_a_torch_without_cuda_beside_a_gpu_stops_a_run_and_the_doctor(unusable_gpu, capsys):
    with pytest.raises(FlashPipeError, match=r"built for CPUs only. Install a CUDA build"):
        FlashPipeAccelerator()
    assert cli.main(["doctor"]) == 1 and "built for CPUs only" in capsys.readouterr().err


def test_a_driver_that_is_too_old_is_named_unless_the_gpu_is_hidden(unusable_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The NVIDIA driver is too old.")))
    with pytest.raises(FlashPipeError, match=r"driver is too old. Update the driver"):
        gpus.refuse_unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpus.refuse_unusable_gpu()


def test_a_card_that_torch_has_no_kernels_for_is_named(monkeypatch):
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no kernel image is available")))
    with pytest.raises(FlashPipeError, match=r"no kernel image.*install a torch that is built for it"):
        gpus.refuse_unbuilt_gpu(torch.device("cuda"))


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("", ["expandable_segments:True"]),
        ("max_split_size_mb:64", ["max_split_size_mb:64,expandable_segments:True"]),
        ("expandable_segments:False", []),
        ("backend:cudaMallocAsync", []),
    ],
)
def test_segments_are_expandable_unless_the_user_has_chosen(own, expected, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own)
    with mock.patch.object(gpus, "configure_allocator") as configure:
        gpus.use_expandable_segments()
    assert [call.args[0] for call in configure.call_args_list] == expected


def test_torch_s_allocator_still_takes_its_settings_from_us():
    with pytest.raises((RuntimeError, ValueError), match=r"True.*False"):
        gpus.configure_allocator("expandable_segments:Perhaps")


def test_a_card_s_memory_is_what_is_free_or_already_torch_s_shared_among_its_ranks(monkeypatch):
    others = [("shared", 20 * GIB, 3 * GIB), ("alone", 11 * GIB + 12345, 0)]
    monkeypatch.setattr(devices, "gather_objects", lambda own: [own, *others])
    monkeypatch.setattr(devices, "locate_device", lambda _: "shared")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
    assert devices.memory_by_rank(torch.device("cuda")) == (12 * GIB, 12 * GIB, 11 * GIB)


def test_where_the_device_can_a_bfloat16_product_is_summed_into_float32_unrounded(monkeypatch):
    def as_cublas(total, left, right, *, out_dtype, out):
        return out.copy_(total + left.to(out_dtype) @ right.to(out_dtype))

    if DEVICE == "cpu":
        schema = torch.ops.aten.addmm.dtype_out._schema
        assert [argument.name for argument in schema.arguments if not argument.has_default_value()][3:] == [
            "out_dtype",
            "out",
        ]
        monkeypatch.setattr(torch, "addmm", as_cublas)
        monkeypatch.setattr("hf_flashpipe.runtime.layers.products._sums_across_dtypes", lambda *_: True)
    left, right = torch.randn(2, 32, 32, device=DEVICE).bfloat16()
    total = torch.ones(32, 32, device=DEVICE)
    add_product_(total, left.T, right)
    torch.testing.assert_close(total, 1 + left.T.float() @ right.float())
