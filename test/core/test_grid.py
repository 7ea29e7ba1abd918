"""The grid's arithmetic, against lists of cell numbers."""

import itertools

import pytest

from f8sub.core.grid import WHOLE, Axis, Grid, common_axis, concatenated_axis, may_continue

BLOCKED = [Axis(block, offset) for block in (1, 2, 3, 4, 6) for offset in range(block)]
AXES = [Axis(WHOLE), *BLOCKED, Axis(4, 1, 3), Axis(3, 2, 2), Axis(2, 0, 5)]


def cells_of(axis, size):
    return [axis.cell(index) for index in range(size)]


def is_finer(fine, coarse):
    """Whether elements that share a cell of `fine` share one of `coarse`."""
    return len(set(zip(fine, coarse, strict=True))) == len(set(fine))


def test_an_element_uses_the_scale_of_its_offset_position():
    assert cells_of(Axis(4, 3), 7) == [0, 1, 1, 1, 1, 2, 2]
    assert cells_of(Axis(4, 1, 3), 4) == [0, 1, 1, 2]
    assert cells_of(Axis(WHOLE), 3) == [0, 0, 0]
    assert [axis.cells(7) for axis in (Axis(4, 3), Axis(1), Axis(WHOLE))] == [3, 7, 1]
    assert [axis.cells(0) for axis in (Axis(4, 3), Axis(1), Axis(WHOLE))] == [0, 0, 1]


@pytest.mark.parametrize("axis", AXES, ids=lambda axis: str(axis[:3]))
def test_every_cut_keeps_each_element_on_its_scale_and_knows_what_it_shares(axis):
    size = 13
    parent = cells_of(axis, size)
    for start, end, step in itertools.product(range(size), range(size + 1), (1, 2, 3, 4, 7)):
        kept = range(size)[start:end:step]
        grid, cells = Grid((axis,)).cut(0, size, start, len(kept), step)
        scales = range(axis.cells(size))[cells]
        assert grid.scale_shape([len(kept)]) == (len(scales),)
        assert [scales[cell] for cell in cells_of(grid.axes[0], len(kept))] == [parent[i] for i in kept]
        outside = {parent[i] for i in range(size) if i not in kept}
        shares = any(parent[i] in outside for i in kept)
        if kept:
            assert grid.shares == shares if step == 1 else grid.shares >= shares


def test_a_cut_remembers_what_its_parent_shares():
    shard, _ = Axis(4).cut(16, 2, 12, 1)
    flags = [shard.cut(12, start, length, 1)[0][3:5] for start, length in [(0, 2), (2, 8), (10, 2), (0, 12)]]
    assert flags == [(True, True), (False, False), (True, True), (True, True)]


@pytest.mark.parametrize("axis", AXES, ids=lambda axis: str(axis[:3]))
def test_refined_blocks_lie_inside_the_old_ones(axis):
    for block in range(1, 14):
        refined = axis.refined(12, block)
        assert refined is not None or block > 1
        assert refined is None or is_finer(cells_of(refined, 12), cells_of(axis, 12))


def test_a_common_axis_is_finer_than_both_and_no_finer_than_needed():
    for pair in itertools.product(AXES, AXES):
        assert all(is_finer(cells_of(common_axis(pair), 24), cells_of(axis, 24)) for axis in pair)
    assert common_axis([Axis(128), Axis(128, 64), Axis(WHOLE)]) == Axis(64)
    assert common_axis([Axis(128, 5), Axis(WHOLE)]) == Axis(128, 5)


def test_a_concatenated_axis_has_an_edge_wherever_a_part_has():
    for left, right, left_size, right_size in itertools.product(AXES, AXES, (1, 4, 6), (1, 4, 9)):
        joined = concatenated_axis([(left, left_size), (right, right_size)], [False, False])
        parts = cells_of(left, left_size) + [100 + cell for cell in cells_of(right, right_size)]
        assert is_finer(cells_of(joined, left_size + right_size), parts)


def test_concatenated_axes_stay_coarse():
    qkv = [(Axis(WHOLE), 4096), (Axis(WHOLE), 1024), (Axis(WHOLE), 1024)]
    assert concatenated_axis(qkv, [False] * 3) == Axis(1024)
    shards = [(Axis(128), 192), (Axis(128, 64), 192)]
    assert may_continue(Axis(128), 192, Axis(128, 64))
    assert not may_continue(Axis(128), 192, Axis(128))
    assert concatenated_axis(shards, [False, True]) == Axis(128)
    assert concatenated_axis(shards, [False, False]) == Axis(64)


@pytest.mark.parametrize(
    ("old_axes", "old_shape", "new_shape", "new_axes"),
    [
        ([Axis(1), Axis(WHOLE)], (4, 6), (24,), [Axis(6)]),
        ([Axis(1), Axis(WHOLE)], (4, 6), (2, 12), [Axis(1), Axis(6)]),
        ([Axis(1), Axis(WHOLE)], (4, 6), (8, 3), [Axis(2), Axis(WHOLE)]),
        ([Axis(1), Axis(WHOLE)], (4, 6), (6, 4), None),
        ([Axis(WHOLE), Axis(WHOLE)], (4, 6), (6, 4), [Axis(WHOLE), Axis(WHOLE)]),
        ([Axis(1), Axis(4), Axis(4)], (3, 8, 5), (24, 5), [Axis(4), Axis(4)]),
        ([Axis(1), Axis(4), Axis(4)], (3, 6, 5), (18, 5), None),
        ([Axis(4), Axis(4)], (8, 8), (64,), None),
        ([Axis(4, 2)], (8,), (4, 2), [Axis(2, 1), Axis(WHOLE)]),
        ([Axis(4, 1)], (8,), (4, 2), None),
    ],
)
def test_reshape(old_axes, old_shape, new_shape, new_axes):
    assert Grid(tuple(old_axes)).reshape(old_shape, new_shape) == (new_axes and Grid(tuple(new_axes)))
