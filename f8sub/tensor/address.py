"""What `data_ptr()` gives for a tensor that has no dense memory."""

import functools
from typing import NoReturn


def refuse_reading() -> NoReturn:
    raise RuntimeError(
        "A Float8Tensor has no dense memory to point to. Use its qdata and scale, or dequantize(). To save a "
        "quantized model, use f8sub.save_pretrained(model, folder) or torch.save(model.state_dict(), path); for "
        "other safetensors files, call dequantize_(model) first."
    )


@functools.total_ordering
class Address:
    """It compares, hashes and adds as the address of the codes does, so it tells ties and moved inputs.

    It is no int, because ctypes and kernel launchers would follow one, and read the codes as dense numbers.
    """

    __slots__ = ("_number",)

    def __init__(self, number: int) -> None:
        self._number = number

    def __eq__(self, other: object) -> bool:
        return other == self._number

    def __lt__(self, other: "Address | int") -> bool:
        return other > self._number

    def __hash__(self) -> int:
        return hash(self._number)

    def __bool__(self) -> bool:
        return self._number != 0

    def __add__(self, count: int) -> "Address":
        return Address(self._number + count)

    __radd__ = __add__

    def __sub__(self, other: "Address | int") -> "Address | int":
        return self._number - other._number if isinstance(other, Address) else self + -other

    def __mod__(self, alignment: int) -> int:
        return self._number % alignment

    def __repr__(self) -> str:
        return f"Address({self._number:#x})"

    def __index__(self) -> NoReturn:
        refuse_reading()

    @property
    def _as_parameter_(self) -> NoReturn:
        """ctypes asks this of an argument that is no int."""
        refuse_reading()
