"""What a kernel must know of an operand before it has the data."""

from typing import NamedTuple

import torch

from ..grid import WHOLE, Axis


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

    @classmethod
    def of(
        cls, tensor: torch.Tensor, axes: tuple[Axis, Axis] | None = None, scale: torch.Tensor | None = None
    ) -> "Matrix":
        strides = tensor.stride(0), tensor.stride(1)
        return cls(
            len(tensor), tensor.shape[1], tensor.dtype, strides, axes, (0, 0) if scale is None else scale.stride()
        )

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
