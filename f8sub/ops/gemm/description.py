"""The description of a GEMM that backends are given."""

import functools
import itertools
import json
from dataclasses import asdict
from typing import NamedTuple

import torch

from ...core.formats import E8M0, dtype_name, dtype_named
from ...core.grid import WHOLE, Axis, Grid
from ...core.hardware import Gpu, native_dtype
from ...core.specs import ActivationSpec, Float8MMConfig, Prologue
from ...kernels.operands import NO_EPILOGUE, NO_PROLOGUE, Epilogue, Experts, Matrix, PrologueInputs
from ...kernels.tiles import MMA_DEPTH, longest_step

MatrixAxes = tuple[Axis, Axis]


class GemmRecipe(NamedTuple):
    """All that a product x[M, K] · weight[N, K]ᵀ depends on, apart from its tensors."""

    weight_axes: MatrixAxes
    x_axes: MatrixAxes | None  # The grid of x's codes; None if x stays dense.
    cast: ActivationSpec | None  # How x becomes codes; None if it arrives as codes or stays dense.
    mm_config: Float8MMConfig
    out_dtype: torch.dtype
    prologue: Prologue | None = None  # Only with a cast.
    output: ActivationSpec | None = None  # How the result becomes codes; `out_dtype` is then what they stand for.

    @property
    def is_static(self) -> bool:
        return self.cast is not None and self.cast.is_static

    def to_text(self) -> str:
        """The form in which a recipe travels through torch.library ops, and so through exported programs."""
        return json.dumps(
            {
                "weight_axes": [axis[:3] for axis in self.weight_axes],
                "x_axes": self.x_axes and [axis[:3] for axis in self.x_axes],
                "cast": self.cast and self.cast.to_plain(),
                "mm_config": asdict(self.mm_config),
                "out_dtype": dtype_name(self.out_dtype),
                "prologue": self.prologue and asdict(self.prologue),
                "output": self.output and self.output.to_plain(),
            }
        )


@functools.lru_cache(maxsize=1024)
def recipe_from_text(text: str) -> GemmRecipe:
    plain = json.loads(text)
    return GemmRecipe(
        (Axis(*plain["weight_axes"][0]), Axis(*plain["weight_axes"][1])),
        plain["x_axes"] and (Axis(*plain["x_axes"][0]), Axis(*plain["x_axes"][1])),
        plain["cast"] and ActivationSpec.from_plain(plain["cast"]),
        Float8MMConfig(**plain["mm_config"]),
        dtype_named(plain["out_dtype"]),
        plain["prologue"] and Prologue(**plain["prologue"]),
        plain.get("output") and ActivationSpec.from_plain(plain["output"]),
    )


def why_x_stays_dense(k_axis: Axis, activation: ActivationSpec | None) -> str | None:
    if activation is None:
        return "the weight has no activation spec"
    if not k_axis.is_k:
        return "the product does not contract the weight's K axis"
    if longest_step([k_axis]) is None:
        return f"the weight's grid is too fine along K for float8 MMA, which needs blocks of a multiple of {MMA_DEPTH}"
    return None


@functools.lru_cache(maxsize=1024)
def make_recipe(
    weight_axes: tuple[Axis, ...],
    x_axes: tuple[Axis, ...] | None,
    activation: ActivationSpec | None,
    mm_config: Float8MMConfig,
    out_dtype: torch.dtype,
    static_grid: Grid | None,
    prologue: Prologue | None,
) -> GemmRecipe:
    """The recipe for the last two axes of each operand. `x_axes` is None for a dense x.

    The recipe has the `prologue` only if it has a cast.
    """
    rows, k = weight_axes[-2:]
    matrix = (rows.geometry, k.geometry)
    if x_axes is not None:
        return GemmRecipe(matrix, (x_axes[-2].geometry, x_axes[-1].geometry), None, mm_config, out_dtype)
    if activation is None or why_x_stays_dense(k, activation):
        return GemmRecipe(matrix, None, None, mm_config, out_dtype)
    if static_grid is not None:  # Kernels want groups to have a scale for each token, so the cast repeats them.
        groups = static_grid.axes[-1].geometry
        cast_axes = (Axis(WHOLE if groups.is_whole else 1), groups)
    else:  # Groups take the weight's offset, so that both operands change scale at the same places.
        offset = 0 if activation.k_block == WHOLE else k.offset % activation.k_block
        cast_axes = (Axis(activation.token_block), Axis(activation.k_block, offset))
    return GemmRecipe(matrix, cast_axes, activation, mm_config, out_dtype, prologue)


class Operands(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None  # The scales of x's codes; or, with a static cast, the vector that it casts by.
    weight: torch.Tensor
    weight_scale: torch.Tensor
    epilogue: Epilogue = NO_EPILOGUE
    prologue: PrologueInputs = NO_PROLOGUE
    offsets: torch.Tensor | None = None  # Where each expert's rows end. The weight and all scales are then stacked.
    out: torch.Tensor | None = None  # A contiguous tensor to write to, which may be the residual.


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def rows_by_expert(offsets: torch.Tensor, rows: int) -> list[tuple[int, slice]]:
    """For the experts that have any. It waits for the device."""
    spans = list(itertools.pairwise([0, *offsets.tolist()]))
    for expert, (start, end) in enumerate(spans):
        if not start <= end <= rows:
            raise ValueError(
                f"offs must be running totals of the {rows} rows, but expert {expert}'s would go from {start} to "
                f"{end}; pass the cumsum of each expert's count"
            )
    return [(expert, slice(start, end)) for expert, (start, end) in enumerate(spans) if start < end]


class Gemm(NamedTuple):
    """One GEMM on one device, with x as a matrix."""

    recipe: GemmRecipe
    operands: Operands
    gpu: Gpu | None
    token_shape: tuple[int, ...] | None = None  # The leading dimensions that x had before it became a matrix.

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.operands.x.shape[0], self.operands.weight.shape[-2], self.operands.weight.shape[-1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        m, n, _ = self.mnk
        return (m, n) if self.token_shape is None else (*self.token_shape, n)

    @property
    def x_dtype(self) -> torch.dtype:
        """x's dtype when it meets the weight."""
        cast = self.recipe.cast
        return self.operands.x.dtype if cast is None else native_dtype(cast.dtype, self.gpu)

    @property
    def code_dtypes(self) -> tuple[torch.dtype, ...]:
        weight_dtype = self.operands.weight.dtype
        inputs = (weight_dtype,) if self.recipe.x_axes is None else (weight_dtype, self.x_dtype)
        return inputs if self.recipe.output is None else (*inputs, self.recipe.output.dtype)

    @property
    def x_matrix(self) -> Matrix:
        """x as it is given."""
        x, scale = self.operands[:2]
        return Matrix.of(x) if scale is None or self.recipe.cast else Matrix.of(x, self.recipe.x_axes, scale)

    @property
    def weight_matrix(self) -> Matrix:
        return Matrix.of(self.operands.weight, self.recipe.weight_axes, self.operands.weight_scale)

    @property
    def out_axes(self) -> MatrixAxes | None:
        output = self.recipe.output
        return None if output is None else (Axis(output.token_block), Axis(output.k_block))

    @property
    def out_matrix(self) -> Matrix:
        (m, n, _), output = self.mnk, self.recipe.output
        return Matrix(m, n, output.dtype if output else self.recipe.out_dtype, (n, 1), self.out_axes)

    @property
    def experts(self) -> Experts | None:
        weight, scale = self.operands[2:4]
        return None if self.operands.offsets is None else Experts(len(weight), weight.stride(0), scale.stride(0))

    @property
    def casts_by_expert(self) -> bool:
        """Whether all of an expert's tokens share activation scales, which the next expert's do not."""
        cast = self.recipe.cast
        return self.experts is not None and cast is not None and (cast.is_static or cast.token_block == WHOLE)

    @property
    def has_byte_scales(self) -> bool:
        x_scale_dtype = self.recipe.cast.rule.scale_dtype if self.recipe.cast else self.x_matrix.scale_dtype
        return E8M0 in (x_scale_dtype, self.operands.weight_scale.dtype)

    @property
    def has_standard_blocks(self) -> bool:
        """Whether the weight is in 128×128 blocks from its first element on, and x dense or in 1×128 groups."""
        x_axes, weight_axes = self.recipe.x_axes, self.recipe.weight_axes
        return weight_axes == (Axis(128), Axis(128)) and x_axes in (None, (Axis(1), Axis(128)))

    @property
    def has_one_scale_along_k(self) -> bool:
        x_axes, k = self.recipe.x_axes, self.mnk[2]
        return self.recipe.weight_axes[1].cells(k) == 1 and (x_axes is None or x_axes[1].cells(k) == 1)
