"""What the casts hand to the attention kernels, and the numbers that they share with the reference. It needs no Triton.

Scores are counted in *steps*. Eight steps double a probability, as eight codes of e4m3 double a value.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

CODES = torch.float8_e4m3fn
KEY_BLOCK = 128
WIDTHS = 64, 128, 256  # A head is padded to the next of these.
SAMPLE = 128  # Tokens from which a head's mean and power are estimated.
QUIETEST_CHANNEL = 1e-4  # No channel counts as having less than this part of the mean power.

STEPS_PER_DOUBLING = 8
STEPS_PER_UNIT = STEPS_PER_DOUBLING / math.log(2)
PEAK_CODE, PEAK_WEIGHT = 126, 448.0  # The largest code, which a block's highest score gets, and its value.
ABSORBING = -(2.0**22)  # An additive mask this low leaves nothing of a score, as float32's lowest value does in SDPA.
LOWEST_PEAK, HIGHEST_PEAK = -(2.0**23), 2.0**23  # Between these, float32 counts whole steps exactly.


class Problem(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_size: int
    diagonal: int | None  # Query i sees the keys up to i + diagonal.
    scale: float

    @classmethod
    def of(cls, query: Tensor, key: Tensor, diagonal: int | None, scale: float) -> "Problem":
        """Keys that no query sees are left out."""
        (batch, heads, queries, head_size), (_, key_heads, keys, _) = query.shape, key.shape
        keys = keys if diagonal is None else max(0, min(keys, queries + diagonal))
        diagonal = None if diagonal is None or diagonal >= keys - 1 else diagonal
        return cls(batch, heads, key_heads, queries, keys, head_size, diagonal, scale)

    @property
    def width(self) -> int:
        return next(width for width in WIDTHS if width >= self.head_size)

    @property
    def blocks(self) -> int:
        return -(-self.keys // KEY_BLOCK)

    @property
    def group(self) -> int:
        return self.heads // self.key_heads


class Codes(NamedTuple):
    """Heads count on through the batch."""

    query: Tensor  # [head × query, width]
    key: Tensor  # [key head × block × key, width]
    value: Tensor  # [key head × block × channel, key], since float8 tensor cores cannot transpose.
    bias: Tensor  # [head × block × key], in steps. It is -inf for a hidden key, and for the sink.


class Factors(NamedTuple):
    """All else that an attention kernel reads."""

    rows: Tensor  # [head × query, 2]: the scale from a product of codes to steps, and the sink's score.
    blocks: Tensor  # [key head × block, 2]: the keys' scale, and the values' in steps.
    sink_value: Tensor  # [head, width]
    first_seeing: Tensor  # [key head]: the first query that sees a key.
