"""The pipeline's schedule gives every piece of the output to exactly one program.

Gluon has no interpreter, so the schedule's functions run here as plain Python, on integers.
"""

import collections
import itertools
import types

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from problems import problem
from support import GPUS

from f8sub.kernels.tiles import for_pipeline

schedule = pytest.importorskip("f8sub.kernels.gemm.hopper.schedule")
H100 = GPUS["H100"]


def as_python(gl):
    names = vars(schedule) | {"gl": gl, "GROUPS": schedule.GROUPS.value, "GROUP_ROWS": schedule.GROUP_ROWS.value}
    functions = "count_tiles", "count_whole", "locate", "locate_tail"
    names |= {name: types.FunctionType(getattr(schedule, name).fn.__code__, names) for name in functions}
    return types.SimpleNamespace(**names)


def pieces_by_program(m, n, has_blocks=False):
    desc = problem(m, n, 4096, has_blocks)
    tile = for_pipeline(desc, H100)
    steps, *constants = schedule.tiling_for(tile, desc, 4, tokens_are_tall=True)
    tiling, extent = schedule.Tiling(steps, *(c.value for c in constants)), schedule.Extent(m, n, None, ())
    programs = schedule.program_count(desc, 128, tile.width, 1, H100)
    gl = types.SimpleNamespace(
        cdiv=lambda size, part: -(-size // part),
        minimum=min,
        to_tensor=int,
        num_programs=lambda axis: programs,
        program_id=lambda axis: program,
    )
    run, shares = as_python(gl), []
    counts = run.count_tiles(extent, tiling)
    whole = run.count_whole(counts, tiling)
    assert whole >= programs  # The loader asks for a whole tile's weights before it knows its share.
    for program in range(programs):
        tiles = [run.locate(index, counts, extent, tiling) for index in range(program, whole, programs)]
        has_piece, last = run.locate_tail(counts, extent, tiling)
        pieces = [(t.token, t.feature + piece * tile.piece) for t in tiles for piece in range(tile.pieces)]
        shares.append(pieces + [(last.token, last.feature)] * has_piece)
    return tile, shares


@given(st.integers(65, 5000), st.integers(1, 20000), st.booleans())
@example(4096, 3584, False)
def test_each_piece_is_computed_once(m, n, has_blocks):
    tile, shares = pieces_by_program(m, n, has_blocks)
    expected = itertools.product(range(0, m, 128), range(0, n + -n % tile.width, tile.piece))
    assert collections.Counter(itertools.chain(*shares)) == collections.Counter(expected)


@pytest.mark.parametrize(("n", "pieces"), [(3584, 7), (4608, 9), (4096, 8)])
def test_a_tail_leaves_no_program_more_than_its_share(n, pieces):
    tile, shares = pieces_by_program(4096, n)
    assert (tile.piece, max(map(len, shares))) == (128, pieces)
