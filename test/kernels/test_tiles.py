"""The tile rules give something that can be launched for any shape, and fill the card where the shape allows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import problem
from support import GPUS

from f8sub.kernels import tiles

H100 = GPUS["H100"]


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
