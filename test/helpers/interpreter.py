"""Mends Triton's interpreter where it differs from a GPU, so that it can check our kernels bit for bit.

Its own conversions round float8 wrongly, truncate to bfloat16, and multiply bfloat16 as integers.
"""

import numpy as np
import pytest
import torch


def mend(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    tl = interpreter.tl
    dtypes = {
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e5: torch.float8_e5m2,
        tl.bfloat16: torch.bfloat16,
        tl.float16: torch.float16,
        tl.float32: torch.float32,
    }

    def convert(handle, to):
        raw = torch.from_numpy(np.array(handle.data).reshape(-1).view(np.uint8))
        converted = raw.view(dtypes[handle.dtype.scalar]).to(dtypes[to.scalar]).view(torch.uint8).numpy()
        data = converted.view(interpreter._get_np_dtype(to.scalar)).reshape(handle.data.shape)
        return interpreter.TensorHandle(data, to.scalar)

    def dot(_, a, b, total, *options):
        product = convert(a, tl.float32).data @ convert(b, tl.float32).data
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    def dot_scaled(_, a, a_bytes, a_format, b, b_bytes, b_format, *options):
        """As Triton documents it: scales are [M, K / 32] and [N, K / 32], though b is [K, N]."""
        a_scale, b_scale = (np.ldexp(1.0, s.data.astype(int) - 127).repeat(32, 1) for s in (a_bytes, b_bytes))
        product = (convert(a, tl.float32).data * a_scale) @ (convert(b, tl.float32).data * b_scale.T)
        return interpreter.TensorHandle((product + options[-1].data).astype(np.float32), tl.float32)

    builder = interpreter.InterpreterBuilder
    for name in ("create_fp_to_fp", "create_fp_ext", "create_fp_trunc"):
        monkeypatch.setattr(builder, name, lambda _, handle, to, *rounding: convert(handle, to))
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "create_dot_scaled", dot_scaled, raising=False)
    semantic = interpreter.TritonSemantic.dot_scaled

    def with_constant_formats(*arguments):
        return semantic(*(tl.constexpr(value) if isinstance(value, str) else value for value in arguments))

    monkeypatch.setattr(interpreter.TritonSemantic, "dot_scaled", with_constant_formats)

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_numpy_2_4(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # A loop bound.

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_for_numpy_2_4)
