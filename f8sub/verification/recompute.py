"""What a product should have given, computed on the CPU."""

from collections.abc import Iterator

import torch

from .. import hardware, numerics
from ..backends import reference
from ..backends.product import Operands, Product, Recipe, as_rows
from .weights import Piece, Weights


def compared_pieces(
    recipe: Recipe, operands: Operands, out: torch.Tensor, against: str, weights: Weights
) -> Iterator[tuple[Piece, torch.Tensor, torch.Tensor]]:
    """For each layer in the product, its actual and its expected output."""
    codes, gpu = operands.weight, hardware.describe(out.device)  # The card decides which float8 format x is cast to.
    operands = Operands._make(map(_on_cpu, operands._replace(x=as_rows(operands.x))))
    if against == "bf16":
        recipe, operands = _without_cast(recipe, operands)
    actual, pieces = as_rows(out.cpu()), list(weights.pieces(codes))
    if any(piece.original is None for piece in pieces):
        from_codes = reference.plan(Product(recipe, operands, gpu)).run(operands)
    for piece in pieces:
        if piece.original is None:
            expected = from_codes[:, piece.rows]
        else:
            expected = operands.x.float() @ piece.original.cpu().float().t()
            expected = (expected if operands.bias is None else expected + operands.bias[piece.rows]).to(out.dtype)
        yield piece, actual[:, piece.rows], expected


def _on_cpu(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or tensor.is_cpu:
        return tensor
    return tensor.view(torch.uint8).cpu().view(tensor.dtype) if tensor.itemsize == 1 else tensor.cpu()


def _without_cast(recipe: Recipe, operands: Operands) -> tuple[Recipe, Operands]:
    """The weight-only product on x as it was before the cast. An x that came as codes has no such form."""
    x = numerics.apply_prologue(operands.x, recipe.prologue, operands.norm_weight)
    if recipe.cast is None and recipe.x_axes is not None and operands.x_scale is not None:
        x = numerics.dequantize(x, operands.x_scale, recipe.x_axes)
    dense = operands._replace(x=x, x_scale=None, norm_weight=None)
    return recipe._replace(x_axes=None, cast=None, prologue=None), dense
