"""Products as the tile rules and the kernels' plans meet them, without any tensor."""

import torch

from f8sub.core.grid import WHOLE, Axis
from f8sub.core.specs import ScaleRule
from f8sub.kernels.operands import GemmDesc, Matrix

CODES = torch.float8_e4m3fn


def problem(m, n, k, has_blocks=False, is_dense=False, out_group=0):
    along_k = Axis(128 if has_blocks else WHOLE)
    x = Matrix(m, k, torch.bfloat16, (k, 1)) if is_dense else Matrix(m, k, CODES, (k, 1), (Axis(1), along_k))
    weight = Matrix(n, k, CODES, (k, 1), (Axis(128 if has_blocks else 1), along_k))
    out = Matrix(m, n, CODES, (n, 1), (Axis(1), Axis(out_group)) if out_group else None)
    return GemmDesc(x, weight, out, ScaleRule(), None, is_precise=True, follows_cast=True)
