import importlib.util

import numpy as np
import pytest
import torch


@pytest.fixture
def true_bfloat16(monkeypatch):
    """Teaches the interpreter bfloat16's products and rounding, so that the kernels run in it as on a GPU.

    Returns a function that tells whether a kernel has loaded bfloat16.
    """
    if torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return lambda: True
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
