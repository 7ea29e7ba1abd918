"""The four float8 number formats, exact conversions of their codes, and the two formats of scales."""

from typing import NamedTuple

import torch

from .library import define

SMALLEST_SCALE = 2.0**-126
E8M0 = torch.float8_e8m0fnu  # An MX scale: byte b is 2^(b - 127), and 255 is NaN. It has no zero.
MX_BLOCK = 32
_SIGN = 0x80  # Alone, this byte is -0 in an OCP format and NaN in a fnuz one.


class Format(NamedTuple):
    largest: float
    is_fnuz: bool
    twin: torch.dtype  # The format with the same fields, and an exponent bias that differs by one.
    largest_shared_byte: int  # Magnitudes up to this byte are finite in both twins.

    @property
    def nan_byte(self) -> int:
        return _SIGN if self.is_fnuz else 0x7F


FORMATS = {
    torch.float8_e4m3fn: Format(448.0, False, torch.float8_e4m3fnuz, 0x7E),
    torch.float8_e4m3fnuz: Format(240.0, True, torch.float8_e4m3fn, 0x7E),
    torch.float8_e5m2: Format(57344.0, False, torch.float8_e5m2fnuz, 0x7B),
    torch.float8_e5m2fnuz: Format(57344.0, True, torch.float8_e5m2, 0x7B),
}
DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_code_dtype(dtype: object, role: str) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in FORMATS:
        raise ValueError(f"{role} must be one of {', '.join(map(str, FORMATS))}; got {dtype!r}")


def check_dense_dtype(dtype: object, role: str) -> None:
    if dtype not in DENSE_DTYPES:
        raise ValueError(f"{role} must be one of {', '.join(map(str, DENSE_DTYPES))}; got {dtype!r}")


def holds_codes(dtype: torch.dtype) -> bool:
    """Tell whether it is a float of one byte, which includes MX's scales and pairs of float4."""
    return dtype.is_floating_point and dtype.itemsize == 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name)


def movable(scale: torch.Tensor) -> torch.Tensor:
    """Return the scales in a dtype that torch can gather, join, pad and send, as E8M0 is not. Zero is byte 0.

    Inductor cannot compile even a view of E8M0 as bytes for a CPU, but it leaves conversions to torch's own kernels.
    """
    if scale.dtype != E8M0:
        return scale
    is_traced = torch.compiler.is_compiling() or type(scale) is not torch.Tensor
    return scale.float() if is_traced else scale.view(torch.uint8)


def stored(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undo `movable`."""
    if scale.dtype == dtype:
        return scale
    return scale.view(dtype) if scale.dtype == torch.uint8 else _to_e8m0(scale)


# An op of our own gets its input in the traced layout, so Inductor has no E8M0 result to lay out again.
_to_e8m0 = define(
    "to_e8m0(Tensor powers) -> Tensor",
    lambda powers: powers.to(E8M0),
    lambda powers: torch.empty_like(powers, dtype=E8M0),
)


def fits_twin(codes: torch.Tensor, scale: torch.Tensor | None = None) -> bool:
    """Tell whether `to_twin` keeps every finite value.

    The top fnuz codes are NaN or infinity in the OCP twin, and an MX scale at the end of its range cannot move on.
    """
    source = FORMATS[codes.dtype]
    if codes.is_meta:
        return True
    if scale is not None and scale.dtype == E8M0 and (scale.view(torch.uint8) == (0 if source.is_fnuz else 254)).any():
        return False
    return not (source.is_fnuz and ((codes.view(torch.uint8) & 0x7F) > source.largest_shared_byte).any())


def to_twin(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The twin format gets the same values: a byte is worth half as much in fnuz, and the scale makes up for it."""
    source = FORMATS[codes.dtype]
    raw = codes.view(torch.uint8)
    scale = (scale.float() * (0.5 if source.is_fnuz else 2)).to(scale.dtype)
    if source.is_fnuz:
        return raw.masked_fill(raw == _SIGN, 0x7F).view(source.twin), scale
    non_finite = (raw & 0x7F) > source.largest_shared_byte
    return raw.masked_fill(raw == _SIGN, 0).masked_fill_(non_finite, _SIGN).view(source.twin), scale


class Decoder:
    """A call gives `codes.float() / unit` for some rows of a matrix, and overwrites the result before it.

    On a CPU torch converts float8 one element at a time, and fresh memory costs as much again. Shifting the bits into
    a float16, in buffers that stay in the cache, is about ten times faster.
    """

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
        self._values = torch.empty(rows, columns, dtype=torch.float32, device=device)
        self._bits = torch.empty(rows, columns, dtype=torch.int16, device=device)
        self._shifts = device.type == "cpu" and not FORMATS[dtype].is_fnuz and columns > 0
        self.unit = 256 if self._shifts and dtype == torch.float8_e4m3fn else 1

    def __call__(self, codes: torch.Tensor) -> torch.Tensor:
        values, bits, signed = self._values[: len(codes)], self._bits[: len(codes)], codes.view(torch.int8)
        if not self._shifts:
            return values.copy_(codes)
        if codes.dtype == torch.float8_e5m2:  # The upper byte of a float16.
            return values.copy_(bits.copy_(signed).mul_(1 << 8).view(torch.float16))
        if signed.amax().item() == 0x7F or codes.view(torch.uint8).amax().item() == 0xFF:  # NaN does not shift.
            return values.copy_(codes).div_(self.unit)
        # In float16's fields, with the second copy of the sign cleared, the bits mean code / 256.
        return values.copy_(bits.copy_(signed).mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16))
