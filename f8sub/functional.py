"""The product as a function, and its explanation."""

import numpy
import torch
import torch.nn.functional as F

from ._torch import is_any_autocast_enabled
from .core import hardware
from .core.formats import MX_BLOCK, SMALLEST_SCALE, check_code_dtype, dtype_name
from .core.grid import Grid
from .core.specs import MxRule
from .kernels.operands import Epilogue
from .ops import plans
from .ops.attention.library import DECODE
from .ops.gemm.choose import GEMM
from .ops.gemm.description import Operands, as_rows, why_x_stays_dense
from .ops.plans import Explanation
from .sdpa import explain_attention, read_call
from .tensor import Float8Tensor
from .tensor.matmul import check_dtypes, codes_and_scale, recipe_for, static_scale
from .tensor.outputs import project_to_float8
from .tensor.sdpa import decode_operands

_OUT_GROUPS = 16, 32, 128


def linear(
    x: torch.Tensor,
    weight: Float8Tensor,
    bias: torch.Tensor | None = None,
    *,
    out_scale: torch.Tensor | float | None = None,
    out_group_size: int | None = None,
    out_float8_dtype: torch.dtype | None = None,
    out_mx_rule: MxRule | None = None,
    seed: torch.Tensor | int | None = None,
) -> torch.Tensor:
    """`x @ weight.T + bias` for a float8 weight. `x` is dense or a Float8Tensor.

    With `out_scale` or `out_group_size` the kernel quantizes the result, and no gradient flows through it.

    Args:
        out_scale: The one scale of a float8 result: a positive number, or a float32 tensor on the weight's device.
            Under torch.compile, one that changes must be a tensor.
        out_group_size: 16, 32 or 128 neighbouring features share a scale, which the kernel computes.
        out_float8_dtype: The result's format; e4m3 by default.
        out_mx_rule: "ceil" or "floor", to make groups of 32 an MXFP8 tensor.
        seed: Round stochastically. An int, or an int64 tensor on the weight's device, which a CUDA graph can change.
    """
    _checked_weight(weight)
    if all(option is None for option in (out_scale, out_group_size, out_float8_dtype, out_mx_rule, seed)):
        return F.linear(x, weight, bias)
    _check_shapes(x, weight, bias, "A float8 output")
    _check_output(out_scale, out_group_size, out_mx_rule)
    out_float8_dtype = out_float8_dtype or torch.float8_e4m3fn
    check_code_dtype(out_float8_dtype, "out_float8_dtype")
    x, bias = x.detach(), bias if bias is None else bias.detach()
    if is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), bias if bias is None else bias.to(dtype)
    else:
        check_dtypes(x, weight, bias)
    scale = None if out_scale is None else _scale_on(weight.device, _unboxed(out_scale))
    seed = None if seed is None else _seed_on(weight.device, _unboxed(seed))
    return project_to_float8(x, weight.detach(), bias, scale, seed, out_group_size or 0, out_float8_dtype, out_mx_rule)


def _check_output(scale: object, group_size: object, mx_rule: object) -> None:
    if (scale is None) == (group_size is None):
        raise ValueError("A float8 output needs either out_scale or out_group_size, and not both")
    if group_size is not None and not (isinstance(group_size, int) and group_size in _OUT_GROUPS):
        raise ValueError(f"out_group_size must be one of {_OUT_GROUPS}; got {group_size!r}")
    if mx_rule is not None and (mx_rule not in ("ceil", "floor") or group_size != MX_BLOCK):
        raise ValueError(f'out_mx_rule must be "ceil" or "floor", with out_group_size={MX_BLOCK}; got {mx_rule!r}')


def _unboxed(value: object) -> object:
    return value.item() if isinstance(value, numpy.generic) else value


def _scale_on(device: torch.device, scale: object) -> torch.Tensor:
    if isinstance(scale, int | float) and not isinstance(scale, bool) and SMALLEST_SCALE <= scale <= 2.0**127:
        return torch.full((1,), scale, dtype=torch.float32, device=device)
    return _one_element(scale, torch.float32, device, "out_scale must be a number from 2^-126 to 2^127")


def _seed_on(device: torch.device, seed: object) -> torch.Tensor:
    if isinstance(seed, int) and not isinstance(seed, bool) and -(2**63) <= seed < 2**64:
        return torch.full((1,), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)
    return _one_element(seed, torch.int64, device, "seed must be an int of 64 bits")


def _one_element(value: object, dtype: torch.dtype, device: torch.device, rule: str) -> torch.Tensor:
    """Its value is not checked, since that would wait for the device. A bad scale gives NaN."""
    if isinstance(value, torch.Tensor) and (value.numel(), value.dtype, value.device) == (1, dtype, device):
        return value.detach().reshape(1)
    raise ValueError(f"{rule}, or a tensor of one {dtype_name(dtype)} on {device}; got {value!r}")


def explain(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Explanation:
    """Which backend and kernel would run `linear(x, weight, bias)`, and why the others would not. Runs nothing.

    Given a dense query, key and value, it explains `float8_attention` with these options instead. Given a 4-D query,
    and float8 keys and values, it explains a decoding step of their attention.
    """
    if not isinstance(weight, Float8Tensor) and isinstance(bias, torch.Tensor) and bias.dim() > 1:
        return explain_attention(read_call(x, weight, bias, attn_mask, is_causal, scale, enable_gqa))
    weight = _checked_weight(weight)
    if attn_mask is not None or is_causal or scale is not None or enable_gqa:
        raise TypeError("attn_mask, is_causal, scale and enable_gqa are for a dense query, key and value")
    if weight.dim() == 4 and isinstance(bias, Float8Tensor):
        return plans.explain(DECODE, x.shape[-1] ** -0.5, decode_operands(x, weight, bias), "left dense")
    _check_shapes(x, weight, bias, "explain")
    check_dtypes(x, weight, bias)
    rows = as_rows(x)
    recipe = recipe_for(rows, weight, x.dtype)
    codes, x_scale = codes_and_scale(rows if isinstance(x, Float8Tensor) else x)
    x_scale = static_scale(recipe, weight) if x_scale is None else x_scale
    if recipe.x_axes is None:
        activations = f"left dense (weight-only), because {why_x_stays_dense(weight._grid.axes[1], weight.activation)}"
    else:
        dtype = codes.dtype if recipe.cast is None else hardware.dtype_on(x.device, recipe.cast.dtype)
        how = "already" if recipe.cast is None else "cast to"
        activations = f"{how} {dtype_name(dtype)} in blocks of {Grid(recipe.x_axes).block_size(rows.shape)}"
        activations += ", with a static scale" if recipe.is_static else ""
    return plans.explain(
        GEMM, recipe, Operands(codes, x_scale, weight.qdata, weight.scale, Epilogue(bias)), activations
    )


def _checked_weight(weight: object) -> Float8Tensor:
    if not isinstance(weight, Float8Tensor):
        raise TypeError(f"weight must be a Float8Tensor, not {type(weight).__name__}; see Float8Tensor.from_hp")
    return weight


def _check_shapes(x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None, subject: str) -> None:
    if not isinstance(x, torch.Tensor) or not (bias is None or isinstance(bias, torch.Tensor)):
        raise TypeError(f"x and bias must be tensors; got {type(x).__name__} and {type(bias).__name__}")
    if isinstance(bias, Float8Tensor):
        raise TypeError("bias must be dense; call dequantize() on it first")
    shapes = [tuple(tensor.shape) for tensor in (x, weight, bias) if tensor is not None]
    if weight.dim() != 2 or shapes[0][-1:] != shapes[1][1:] or (bias is not None and shapes[2] != shapes[1][:1]):
        raise ValueError(f"{subject} needs x[..., K], weight[N, K] and bias[N]; got {', '.join(map(str, shapes))}")
