"""What a kernel must know of an operand before it has the data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..core.formats import E8M0, MX_BLOCK
from ..core.grid import WHOLE, Axis
from ..core.specs import ScaleRule


class ScaleRows(NamedTuple):
    """A kernel argument. Row i's scales start at `(i * step + offset) // block * stride`, and lie `k_stride` apart."""

    block: int
    offset: int
    step: int
    stride: int
    k_stride: int


class Matrix(NamedTuple):
    rows: int
    columns: int
    dtype: torch.dtype
    strides: tuple[int, int]
    axes: tuple[Axis, Axis] | None = None  # None for a dense operand.
    scale_strides: tuple[int, ...] = (0, 0)
    scale_dtype: torch.dtype = torch.float32
    scale_alignment: int = 1  # In bytes, of every row of scales.

    @classmethod
    def of(
        cls, tensor: torch.Tensor, axes: tuple[Axis, Axis] | None = None, scale: torch.Tensor | None = None
    ) -> "Matrix":
        """Of a stack of matrices, it describes each."""
        scales: Any = ()
        if scale is not None:
            scales = scale.stride()[-2:], scale.dtype, math.gcd(16, scale.data_ptr(), *scale.stride()[:-1])
        return cls(
            tensor.shape[-2], tensor.shape[-1], tensor.dtype, (tensor.stride(-2), tensor.stride(-1)), axes, *scales
        )

    def dense(self, dtype: torch.dtype) -> "Matrix":
        return Matrix(self.rows, self.columns, dtype, (self.columns, 1))

    @property
    def is_mx(self) -> bool:
        """Whether it has a scale byte for each 32 elements of a row, from the first on."""
        return self.scale_dtype == E8M0 and self.axes == (Axis(1), Axis(MX_BLOCK))

    @property
    def has_blocks(self) -> bool:
        """Whether it has float32 scales that change along K."""
        return self.scale_dtype != E8M0 and not self.k_axis.is_whole

    @property
    def k_axis(self) -> Axis:
        """WHOLE unless the scales really change along K."""
        return Axis(WHOLE) if self.axes is None or self.axes[1].cells(self.columns) == 1 else self.axes[1]

    @property
    def scale_rows(self) -> ScaleRows:
        k_stride = 0 if self.k_axis.is_whole else self.scale_strides[1]
        if self.axes is None or self.axes[0].is_whole:
            return ScaleRows(1, 0, 0, 0, k_stride)
        return ScaleRows(*self.axes[0][:3], self.scale_strides[0], k_stride)


class Experts(NamedTuple):
    """A kernel argument: how many weights a grouped product has, and how far apart their codes and scales lie."""

    number: int
    stride: int
    scale_stride: int


class PrologueInputs(NamedTuple):
    """The tensors that a cast's `Prologue` reads. Kernels take it as one argument."""

    norm_weight: torch.Tensor | None = None  # K elements of x's dtype.


class Epilogue(NamedTuple):
    """What happens to a tile of x · weightᵀ before it is stored. Kernels take it as one argument."""

    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None  # It is added to the rounded result, and is laid out like the output.
    out_scale: torch.Tensor | None = None  # A float8 output's scales, contiguous, which the kernel fills.
    given_scale: torch.Tensor | None = None  # The scale of a static float8 output.
    seed: torch.Tensor | None = None  # One int64, for an output that is rounded stochastically.
    factor: torch.Tensor | None = None  # One float32, by which the result is multiplied before it meets the residual.


NO_PROLOGUE, NO_EPILOGUE = PrologueInputs(), Epilogue()


class GemmDesc(NamedTuple):
    """x · weightᵀ = out, as a kernel meets it after any cast."""

    x: Matrix
    weight: Matrix
    out: Matrix  # With axes, it is quantized by `out_rule`.
    out_rule: ScaleRule
    experts: Experts | None
    is_precise: bool
    follows_cast: bool  # Our cast runs directly before, so the weight may be read at once.
    has_residual: bool = False

    @property
    def experts_used(self) -> int:
        """At most."""
        return min(self.x.rows, self.experts.number) if self.experts else 1

    @property
    def out_group(self) -> int:
        """A tile must hold whole groups of this many features."""
        return 1 if self.out.axes is None else self.out.axes[1].block or 1


class Kernel(NamedTuple):
    description: str
    launch: Callable[..., None]  # It takes (x, x scales, weight, weight scales, out, routes, epilogue).
    tokens: int  # In a tile, and so in a route.
    alignment: int = 1  # Of a route's first row.
