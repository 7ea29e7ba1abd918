"""What a product should have given, computed on the CPU."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..core import hardware, numerics
from ..core.rows import RowProgram, evaluate
from ..core.specs import ActivationSpec
from ..kernels.operands import NO_PROLOGUE
from ..ops.attention.reference import decode
from ..ops.attention.step import STEP, step_in_torch
from ..ops.gemm import reference
from ..ops.gemm.description import Gemm, GemmRecipe, Operands, as_rows, rows_by_expert
from ..ops.plans import Operation, Tensors
from .weights import Piece, Weights


class SharedCasts:
    """A compiled product may get codes from a cast that it shares. It is checked as if it had cast x itself."""

    def __init__(self) -> None:
        self._dense: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[ActivationSpec, torch.Tensor]]
        self._dense = weakref.WeakKeyDictionary()

    def note(
        self, program: RowProgram, inputs: Tensors, results: Sequence[torch.Tensor]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the actual and the expected rows of each value that the cast stores for other readers."""
        (codes, _, *stored), (x, *kept) = results, evaluate(program, _on_cpu(inputs))
        # A copy, since the graph may write over an input before the last product runs.
        self._dense[codes.untyped_storage()] = program.cast, x.clone()
        return [(as_rows(actual.cpu()), as_rows(expected)) for actual, expected in zip(stored, kept, strict=True)]

    def undone(self, recipe: GemmRecipe, operands: Operands) -> tuple[GemmRecipe, Operands]:
        if (found := self._dense.get(operands.x.untyped_storage())) is None:
            return recipe, operands
        return recipe._replace(cast=found[0]), operands._replace(x=found[1], x_scale=None)


def compared_pieces(
    recipe: GemmRecipe, operands: Operands, out: torch.Tensor, against: str, weights: Weights
) -> Iterator[tuple[Piece, torch.Tensor, torch.Tensor]]:
    """For each layer or expert in the product, its actual and its expected output."""
    on_cpu = _on_cpu(operands._replace(x=as_rows(operands.x)))
    gemm = Gemm(recipe, on_cpu, hardware.describe(out.device))  # The card decides which format x is cast to.
    result = _on_cpu(as_rows(out))
    actual = _values(gemm, result)
    parts = [(tokens, piece) for tokens, codes in _matrices(operands, len(actual)) for piece in weights.pieces(codes)]
    if against == "bf16":
        gemm = _without_casts(gemm)
    if any(piece.original is None for _, piece in parts):
        from_codes = _run(gemm) if gemm.recipe.output is None else _expected_float8(gemm, result)
    x, (bias, residual, *_, factor) = gemm.operands.x, gemm.operands.epilogue
    for tokens, piece in parts:
        if piece.original is None:
            expected = from_codes[tokens, piece.rows]
        else:
            expected = x[tokens].float() @ piece.original.cpu().float().t()
            expected = (expected if bias is None else expected + bias[piece.rows]).to(recipe.out_dtype)
            expected = expected if factor is None else (expected * factor).to(recipe.out_dtype)
            expected = expected if residual is None else expected + residual.view(actual.shape)[tokens, piece.rows]
        yield piece, actual[tokens, piece.rows], expected
    if parts and actual[(end := parts[-1][0].stop) :].any():  # Rows that no expert takes must be zero.
        piece = parts[-1][1]
        yield piece, actual[end:, piece.rows], torch.zeros_like(actual[end:, piece.rows])


def compared_attention(
    operation: Operation, settings: Any, tensors: Tensors, out: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The actual and the expected output of a decoding step, with a row for each sequence."""
    if operation is STEP:  # It appends its token again, to the same slot.
        expected = step_in_torch(settings, *_on_cpu(tensors))
    else:
        query, cache, mask = _on_cpu(tensors)
        expected = decode(query, cache, mask, settings)
    return out.cpu().flatten(1), expected.flatten(1)


def _matrices(operands: Operands, tokens: int) -> list[tuple[slice, torch.Tensor]]:
    """The codes that each run of tokens meets, where they lie: their address tells their layer."""
    if operands.offsets is None:
        return [(slice(0, tokens), operands.weight)]
    return [(rows, operands.weight[expert]) for expert, rows in rows_by_expert(operands.offsets, tokens)]


def _on_cpu(tensor: Any) -> Any:
    if isinstance(tensor, tuple):
        return getattr(tensor, "_make", tuple)(map(_on_cpu, tensor))
    if tensor is None or tensor.is_cpu:
        return tensor
    return tensor.view(torch.uint8).cpu().view(tensor.dtype) if tensor.itemsize == 1 else tensor.cpu()


def _run(gemm: Gemm) -> torch.Tensor:
    return reference.plan(gemm).run(gemm.operands)


def _values(gemm: Gemm, result: torch.Tensor) -> torch.Tensor:
    axes, scale = gemm.out_axes, gemm.operands.epilogue.out_scale
    return result if axes is None or scale is None else numerics.dequantize(result, scale, axes)


def _without_casts(gemm: Gemm) -> Gemm:
    """The weight-only product on x as it was before its cast. An x that came as codes is taken at their values."""
    recipe, operands = gemm.recipe, gemm.operands
    x = numerics.apply_prologue(operands.x, recipe.prologue, *operands.prologue)
    if recipe.cast is None and recipe.x_axes is not None and operands.x_scale is not None:
        x = numerics.dequantize(x, operands.x_scale, recipe.x_axes)
    return gemm._replace(
        recipe=recipe._replace(x_axes=None, cast=None, prologue=None, output=None),
        operands=operands._replace(x=x, x_scale=None, prologue=NO_PROLOGUE),
    )


def _expected_float8(gemm: Gemm, actual_codes: torch.Tensor) -> torch.Tensor:
    """The order of a sum can tip a result to the code on its other side, up to 25% away. That code is as right."""
    unrounded = _run(gemm._replace(recipe=gemm.recipe._replace(output=None, out_dtype=torch.float32)))
    epilogue = gemm.operands.epilogue
    own_scale = torch.empty_like(epilogue.out_scale)  # type: ignore[arg-type]  # The run writes to it.
    gemm = gemm._replace(operands=gemm.operands._replace(epilogue=epilogue._replace(out_scale=own_scale)))
    codes = _run(gemm)
    expected, other = _values(gemm, codes), _values(gemm, actual_codes)
    is_neighbour = (codes.view(torch.uint8).int() - actual_codes.view(torch.uint8)).abs() == 1
    is_between = (expected - unrounded).sign() * (other - unrounded).sign() <= 0
    return torch.where(is_neighbour & is_between & expected.isfinite() & other.isfinite(), other, expected)
