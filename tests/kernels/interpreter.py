"""What Triton's interpreter lacks, beside the compiler."""

import contextlib
from unittest import mock

import numpy as np
import torch


def teach_bfloat16(monkeypatch):
    """Its products and rounding, so that the kernels run in it as on a GPU.

    Returns a function that tells whether a kernel has loaded bfloat16.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder, loaded = interpreter.InterpreterBuilder, set()
    create_dot, cast_impl, load = builder.create_dot, builder.cast_impl, builder.create_masked_load

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast_impl(self, widen(source), dtype)
        rounded = torch.tensor(widen(source).data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def noted_load(self, pointers, *args, **options):
        loaded.add(str(pointers.get_element_ty()))
        return load(self, pointers, *args, **options)

    monkeypatch.setattr(builder, "create_masked_load", noted_load)
    monkeypatch.setattr(builder, "cast_impl", cast)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: create_dot(self, widen(a), widen(b), *rest))
    for module in ("attention", "loss"):
        monkeypatch.setattr(f"hf_flashpipe.kernels.{module}.triton_is_interpreted", lambda: False)
    return lambda: "bf16" in loaded


@contextlib.contextmanager
def interpreter_fit_for_liger():
    """Unlike the compiler, it has no libdevice, and leaves a kernel's float arguments as Python's."""
    import triton.language as tl
    from triton.runtime import interpreter

    def converted(argument, stock=interpreter._implicit_cvt):
        if not isinstance(argument, float):
            return stock(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    with (
        mock.patch.object(interpreter, "_implicit_cvt", converted),
        mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x)),
        mock.patch("liger_kernel.ops.geglu.tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1),
    ):
        yield
