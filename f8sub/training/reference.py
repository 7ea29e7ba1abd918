"""The training casts in plain torch. They define the numbers, and `kernels.cast.transposed` must match them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import numerics
from ..core.grid import WHOLE, Axis
from .recipe import OperandScaling


def fill_amax(scaling: OperandScaling, x: Tensor, amax: Tensor, sums: Tensor) -> None:
    """`amax` gets the one amax, or those of the rows and then of the columns. MX needs none. `sums` may be empty."""
    if scaling.rule.mx_rule is None:
        grids = [scaling.axes] if scaling.axes[0].is_whole else [scaling.axes, (Axis(WHOLE), Axis(1))]
        amax.copy_(torch.cat([numerics.cell_amax(x, axes).flatten() for axes in grids]))
    if len(sums):
        torch.sum(x, 0, dtype=torch.float32, out=sums)


def fill_operands(
    scaling: OperandScaling, x: Tensor, amax: Tensor, seed: Tensor | None, *outputs: Tensor | None
) -> None:
    """`outputs` are the codes and scales of x, then of its transpose. An element has the same noise in both."""
    uniform = None if seed is None else numerics.noise(seed, *x.shape)
    of_rows, of_columns = (amax, amax) if scaling.axes[0].is_whole else (amax[: len(x)], amax[len(x) :])
    _fill_operand(x, of_rows, uniform, outputs[0], outputs[1], scaling)
    _fill_operand(x.t(), of_columns, None if uniform is None else uniform.t(), outputs[2], outputs[3], scaling)


def _fill_operand(
    x: Tensor,
    amax: Tensor,
    uniform: Tensor | None,
    codes: Tensor | None,
    scales: Tensor | None,
    scaling: OperandScaling,
) -> None:
    if codes is None or scales is None:
        return
    axes, rule, _ = scaling
    amax = numerics.cell_amax(x, axes) if rule.mx_rule else amax[:, None]
    scales.copy_(numerics.scale_for(amax, codes.dtype, rule))
    if uniform is None:
        encoded = numerics.encode(x, scales, axes, codes.dtype, rule)
    else:
        scaled = x.float() * numerics.spread(numerics.reciprocal(scales, rule), x.shape, axes)
        encoded = numerics.rounded_stochastically(scaled.nan_to_num(0.0), uniform, codes.dtype).to(codes.dtype)
    codes.view(torch.uint8).copy_(F.pad(encoded.view(torch.uint8), (0, codes.shape[1] - x.shape[1])))
