"""The matrices within a stored stack of experts, each read as if it were a tensor of its own."""

from typing import NamedTuple, NoReturn

import torch

from .tensor_files import Stored


class StoredRows(NamedTuple):
    """Some rows of a stored matrix, or of its transpose."""

    matrix: Stored
    is_transposed: bool
    first: int
    shape: tuple[int, int]

    def read(self) -> torch.Tensor:
        return self.read_span(0, 0, self.shape[0])

    def read_span(self, dim: int, start: int, length: int) -> torch.Tensor:
        """The arguments are those of `narrow`."""
        if dim != 0:
            return self.read().narrow(dim, start, length)
        values = self.matrix.read_span(int(self.is_transposed), self.first + start, length)
        return values.t() if self.is_transposed else values

    def fail(self, cause: str) -> NoReturn:
        self.matrix.fail(cause)


StoredMatrix = Stored | StoredRows


def matrices_in(stack: Stored, is_transposed: bool, sections: int) -> list[list[StoredMatrix]]:
    """A stack [experts, sections × N, K], or its transpose, has a matrix [N, K] for each expert and section."""
    first = stack._replace(shape=stack.shape[1:])
    outputs, inputs = first.shape[::-1] if is_transposed else first.shape
    height = outputs // sections
    experts = (first._replace(start=first.start + index * first.nbytes) for index in range(stack.shape[0]))
    return [[StoredRows(one, is_transposed, i * height, (height, inputs)) for i in range(sections)] for one in experts]
