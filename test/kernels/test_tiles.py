"""The tile rules give something that can be launched for any shape, and fill the card where the shape allows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GPUS

from f8sub.core.grid import WHOLE, Axis
from f8sub.core.specs import ScaleRule
from f8sub.kernels import tiles
from f8sub.kernels.operands import GemmDesc, Matrix

H100 = GPUS["H100"]
CODES = torch.float8_e4m3fn


def problem(m, n, k, has_blocks=False, is_dense=False, out_group=0):
    along_k = Axis(128 if has_blocks else WHOLE)
    x = Matrix(m, k, torch.bfloat16, (k, 1)) if is_dense else Matrix(m, k, CODES, (k, 1), (Axis(1), along_k))
    weight = Matrix(n, k, CODES, (k, 1), (Axis(128 if has_blocks else 1), along_k))
    out = Matrix(m, n, CODES, (n, 1), (Axis(1), Axis(out_group)) if out_group else None)
    return GemmDesc(x, weight, out, ScaleRule(), None, is_precise=True, follows_cast=True)


@given(
    st.integers(1, 300),
    st.integers(1, 40000),
    st.integers(1, 256),
    st.sampled_from([16, 128]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 16, 32, 128]),
)
def test_a_stream_tile_is_valid(m, n, steps, step, has_blocks, is_dense, out_group):
    tile = tiles.for_small_m(problem(m, n, steps * step, has_blocks, is_dense, out_group), H100)
    assert tile.stages >= 2
    assert tile.height // tile.fold >= out_group
    assert tile.tokens * tile.fold <= 64
    assert tile.fold == 1 or steps * step % (tile.fold * 128) == 0


@pytest.mark.parametrize("m", [1, 3, 16])
@pytest.mark.parametrize("n", [1024, 3584, 4096])
def test_narrow_weights_are_folded_over_most_sms(m, n):
    tile = tiles.for_small_m(problem(m, n, 4096), H100)
    assert -(-m // tile.tokens) * n * tile.fold // 64 >= 64


@pytest.mark.parametrize(("m", "n", "width"), [(256, 4096, 64), (256, 6144, 128), (1024, 6144, 192), (4096, 4096, 256)])
def test_pipeline_tiles_fill_their_last_wave(m, n, width):
    assert tiles.for_pipeline(problem(m, n, 4096), H100).width == width
