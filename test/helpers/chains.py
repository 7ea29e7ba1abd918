"""Seeded random chains of views, copies and writes, each step checked against a dense model."""

import math
import random

import torch
from support import assert_exact, uneven

from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core import numerics
from f8sub.core.formats import FORMATS, SMALLEST_SCALE


def aliases(first, second):
    return torch._C._is_alias_of(first, second)


def rough(shape, device="cpu"):
    """Values whose magnitude changes from each row and column to the next, so that no two scales agree."""
    return uneven(*shape, block=1, device=device)


def small_tensor(rng, mx_rule=None):
    """Small blocks put an edge everywhere."""
    shape = [rng.choice([1, 2, 3, 4, 6, 8, 12, 13, 16, 24]) for _ in range(rng.choice([1, 2, 2, 3]))]
    blocks = PerBlock([rng.choice([1, 2, 3, 4, 4, 8]) for _ in shape])
    granularity = rng.choice([PerTensor(), PerRow(), PerRow(0), blocks, blocks, blocks])
    float8_dtype, dtype = rng.choice(list(FORMATS)), rng.choice([torch.float32, torch.bfloat16])
    values = rough(shape)
    if mx_rule is not None and rng.random() < 0.3:  # Byte 0, with codes under it or without.
        values[: len(values) // 2] *= rng.choice([0, 1e-38])
    return Float8Tensor.from_hp(values.to(dtype), granularity, float8_dtype=float8_dtype, mx_rule=mx_rule)


class Chain:
    """`tensor` is a view of `root`, and `positions` is the same view of the indices of root's elements."""

    def __init__(self, root, rng):
        self.rng, self.history = rng, [repr(root)]
        self._start_at(root)

    def _start_at(self, root):
        self.root = self.tensor = root
        self.positions = torch.empty_strided(root.shape, root.stride(), dtype=torch.int64, device=root.device)
        self.positions.copy_(torch.arange(root.numel()).view(root.shape))
        self.knows_sharing = True  # After a step or a reshape, a view may take a cell of its own for a shared one.

    def run(self, moves, length):
        for _ in range(length):
            try:
                self.rng.choice(moves)(self)
            except Exception as error:
                raise AssertionError("\n".join(["This chain failed:", *self.history])) from error
        return self.tensor

    def apply(self, expression):
        """Evaluate Python text in `t`, so that a failing chain prints as code."""
        self.history.append(expression)
        result, positions, expected = (
            eval(expression, {"t": t, "torch": torch}) for t in (self.tensor, self.positions, self.tensor.dequantize())
        )
        assert_exact(result, expected)
        assert result.scale.shape == result._grid.scale_shape(result.shape)
        assert (result.stride(), result.storage_offset()) == (result.qdata.stride(), result.qdata.storage_offset())
        assert (result.activation, result.mx_rule) == (self.tensor.activation, self.tensor.mx_rule)
        assert result.scale.dtype == self.tensor.scale.dtype
        if result.numel() == 0:
            return
        is_view = aliases(positions, self.positions)
        assert aliases(result.qdata, self.root.qdata) == aliases(result.scale, self.root.scale) == is_view
        if is_view:
            self.tensor, self.positions = result, positions
        else:
            self._start_at(result)

    def _dim(self):
        return self.rng.randrange(-self.tensor.dim(), self.tensor.dim())

    def _index(self, dim, text):
        self.apply(f"t[{':, ' * (dim % self.tensor.dim())}{text}]")

    def _bounds(self, dim):
        size = self.tensor.shape[dim]
        return self.rng.randint(0, size // 2), self.rng.randint(size - size // 3, size + 1)

    def slice(self):
        if self.tensor.dim():
            dim = self._dim()
            start, end = self._bounds(dim)
            start -= self.rng.choice([0, 0, self.tensor.shape[dim]])
            self._index(dim, f"{start}:{end}")

    def step(self):
        if self.tensor.dim():
            dim, self.knows_sharing = self._dim(), False
            self._index(dim, f"{self.rng.randint(0, 3)}::{self.rng.choice([2, 2, 3, 4, 5, 9])}")

    def select(self):
        if self.tensor.dim():
            size = self.tensor.shape[dim := self._dim()]
            self.apply(f"t.select({dim}, {self.rng.randrange(-size, size)})")

    def chunk(self):
        if self.tensor.dim():
            self.apply(f"t.chunk({self.rng.randint(1, 3)}, {self._dim()})[{self.rng.choice([0, -1])}]")

    def permute(self):
        self.apply(f"t.permute({self.rng.sample(range(self.tensor.dim()), self.tensor.dim())})")

    def squeeze(self):
        self.apply(self.rng.choice(["t.squeeze()", "t.squeeze(-1)", "t.unsqueeze(0)", "t.unsqueeze(-1)"]))

    def expand(self):
        if self.tensor.numel() < 2000:
            self.apply(f"t.expand({[self.rng.choice([1, 3]) if n == 1 else -1 for n in self.tensor.shape]})")

    def reshape(self):
        shape, dim = list(self.tensor.shape) or [1], self.rng.randrange(max(self.tensor.dim(), 1))
        merged = math.prod(shape[dim : (end := dim + self.rng.choice([1, 2]))])
        outer = self.rng.choice([n for n in range(1, merged + 1) if merged % n == 0])
        shape[dim:end] = self.rng.choice([[merged], [outer, merged // outer]])
        self.knows_sharing = False
        try:
            self.apply(f"t.reshape({shape})")
        except ValueError as refusal:
            assert "refine" in str(refusal)
            self.refine([1] * self.tensor.dim())
            self.apply(f"t.reshape({shape})")

    def copy(self):
        self.apply(self.rng.choice(["t.clone()", "t.contiguous()", "t.detach()"]))

    def refine(self, block_size=None):
        block_size = block_size or [
            self.rng.choice([n for n in range(1, block + 1) if block % n == 0]) for block in self.tensor.block_size
        ]
        self.history.append(f"t.refine({block_size})")
        refined = self.tensor.refine(block_size)
        assert_exact(refined, self.tensor)
        assert refined.block_size == tuple(block_size)
        assert not aliases(refined.qdata, self.root.qdata) and not aliases(refined.scale, self.root.scale)
        self._start_at(refined)

    def gather(self):
        if self.tensor.dim():
            size = self.tensor.shape[dim := self._dim()]
            picks = self.rng.choices(range(size), k=self.rng.randint(1, size + 1))
            if self.rng.random() < 0.5:
                self.apply(f"t.index_select({dim}, torch.tensor({picks}, device=t.device))")
            else:
                self._index(dim, [pick - self.rng.choice([0, size]) for pick in picks])

    def cat(self):
        """Pieces of the tensor: neighbours, which may rejoin, or any others."""
        if self.tensor.dim() and self.tensor.numel() < 500_000:
            dim = self._dim()
            start, end = self._bounds(dim)
            spans = self.rng.choice([[(0, start), (start, end), (end, None)], [(start, None), (0, end)]])
            pieces = ", ".join(f"t.transpose(0, {dim})[{a}:{b}].transpose(0, {dim})" for a, b in spans)
            self.apply(f"torch.cat([{pieces}], {dim})")

    def cat_shifted(self):
        """Pieces whose grids disagree along another dimension."""
        if self.tensor.dim() > 1 and self.tensor.numel() < 500_000:
            shift, join = self.rng.randint(1, 4), self.rng.choice(["cat", "stack"])
            self.apply(f"torch.{join}([t[{shift}:], t[:-{shift}]], {self.rng.choice([1, -1])})")

    def write(self):
        tensor, shape = self.tensor, self.tensor.shape
        if self.positions.unique().numel() != tensor.numel():  # Expanded: not even a dense tensor can be written.
            return
        kind = self.rng.choice(["same scales", "other scales", "other grid", "in range", "dense", "delta"])
        self.history.append(f"write: {kind}")
        if kind in ("in range", "dense", "delta"):
            old = tensor.dequantize(torch.float32)
            source = old * -0.7 if kind == "in range" else rough(shape, tensor.device) * self.rng.choice([0.01, 1, 50])
        elif kind == "other grid":
            blocks = PerBlock([self.rng.choice([1, 2, 3, 4]) for _ in shape])
            granularity = self.rng.choice([PerTensor(), blocks]) if shape else PerTensor()
            dense = rough(shape, tensor.device).to(tensor.dtype)
            source = Float8Tensor.from_hp(dense, granularity, float8_dtype=tensor.qdata.dtype, mx_rule=tensor.mx_rule)
        else:
            source = tensor.clone()
            source.qdata.copy_(torch.randn(shape).mul(50).clamp(-200, 200))
            source.scale.copy_(source.scale.float() * (1 if kind == "same scales" else 2 if tensor.mx_rule else 1.5))

        cells, before = _cell_numbers(self.root).flatten(), _elements(self.root)
        is_outside = torch.ones_like(cells, dtype=torch.bool).index_fill_(0, self.positions.flatten(), False)
        shares = torch.isin(cells[~is_outside], cells[is_outside]).any()
        fits = kind != "other grid" or source.scale.numel() == 1
        must_succeed = kind == "same scales" or (fits and self.knows_sharing and not shares)
        if kind == "in range":  # Unless it is too small for a shared scale, which takes a subnormal code.
            codes = tensor.qdata.float().abs() * 0.7
            is_small = (codes < torch.finfo(tensor.qdata.dtype).smallest_normal) | _has_byte_0(tensor)
            must_succeed |= not ((codes > 0) & is_small).any()
        try:
            tensor.add_(source) if kind == "delta" else tensor.copy_(source)
        except ValueError as refusal:
            assert not must_succeed and "refine" in str(refusal)
            assert_exact(_elements(self.root), before)
            return
        assert_exact(_elements(self.root)[is_outside], before[is_outside])
        assert_exact(self.root.dequantize().flatten()[self.positions], tensor)
        if isinstance(source, Float8Tensor):
            assert_exact(tensor, source)
        else:
            _assert_rounded(tensor, old + source if kind == "delta" else source)


VIEWS = [Chain.slice, Chain.slice, Chain.step, Chain.select, Chain.chunk, Chain.permute, Chain.squeeze, Chain.expand]
COPIES = [Chain.copy, Chain.refine, Chain.gather, Chain.cat, Chain.cat_shifted]
ALL_MOVES = [*VIEWS, *COPIES, Chain.reshape, Chain.reshape, *[Chain.write] * 5]
MATRIX_MOVES = [*[Chain.slice] * 4, Chain.step, Chain.chunk, Chain.permute, Chain.copy, Chain.refine, Chain.gather]
MATRIX_MOVES += [Chain.cat, Chain.write]


def small_chain(seed, length=10, mx_rule=None):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    return Chain(small_tensor(rng, mx_rule), rng).run(ALL_MOVES, length)


def matrix_chain(weight, seed, length=4):
    """A matrix that is cut, rearranged and written from `weight`."""
    return Chain(weight, random.Random(seed)).run(MATRIX_MOVES, length)


def _element_scales(tensor, scale):
    return numerics.spread(scale.float(), tensor.shape, tensor._grid.axes).expand(tensor.shape)


def _has_byte_0(tensor):
    return (_element_scales(tensor, tensor.scale) < SMALLEST_SCALE) & (tensor.mx_rule is not None)


def _cell_numbers(tensor):
    numbers = torch.arange(tensor.scale.numel(), dtype=torch.float32, device=tensor.device)
    return _element_scales(tensor, numbers.view(tensor.scale.shape))


def _elements(tensor):
    """A row of (code, scale) for each element. A write may set the scale of zeros, if it is unset."""
    codes, scales = tensor.qdata.float(), _element_scales(tensor, tensor.scale)
    return torch.stack([codes.flatten(), scales.where((codes != 0) | (tensor.mx_rule is None), 0).flatten()], 1)


def _assert_rounded(tensor, values):
    """Each element is within half a step between codes of its value, and no scale is larger than it needs to be."""
    info, scales = torch.finfo(tensor.qdata.dtype), _element_scales(tensor, tensor.scale)
    relative_step = 2**-3 if info.max < 1000 else 2**-2
    half_step = torch.maximum(values.abs(), scales * info.smallest_normal) * relative_step / 2
    if tensor.mx_rule == "floor":
        values = values.clamp(-scales * info.max, scales * info.max)
    is_rounded = (tensor.dequantize(torch.float32) - values).abs() <= half_step * (1 + 1e-5)
    assert (is_rounded | (_has_byte_0(tensor) & (values.abs() < 1e-33))).all()
    if not tensor._grid.shares and values.any() and not _has_byte_0(tensor).all():
        assert tensor.qdata.float().abs().max() >= info.max / (2 if tensor.mx_rule else 1)
