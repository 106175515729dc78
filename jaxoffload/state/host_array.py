"""A tensor that lies in RAM just as it reads."""

import contextlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from jaxoffload.kernel._memory import private_zeros
from jaxoffload.state.boxes import Shape
from jaxoffload.state.layout import Layout
from jaxoffload.state.tensor import Chunk, Tensor


class HostArray(Tensor):
    """Lends views of its `pieces`: contiguous NumPy arrays, in ordinary or in pinned memory."""

    def __init__(self, pieces: list[np.ndarray], layout: Layout | None = None) -> None:
        super().__init__(layout.shape if layout else pieces[0].shape, pieces[0].dtype, layout)
        self.pieces = pieces

    @classmethod
    def zeros(cls, layout: Layout, dtype: DTypeLike) -> Self:
        pieces = [private_zeros(layout.piece_shape, dtype) for _ in layout.mesh.local_devices]
        return cls(pieces, layout)

    @classmethod
    def whole_zeros(cls, shape: Shape, dtype: DTypeLike) -> Self:
        """Not partitioned: each process has all of it."""
        return cls([private_zeros(shape, dtype)])

    def view(self, chunk: Chunk) -> np.ndarray:
        return self.pieces[chunk.slot].reshape(-1)[chunk.begin : chunk.end]

    def borrow(self, chunk: Chunk, write: bool = False) -> AbstractContextManager[np.ndarray]:
        return contextlib.nullcontext(self.view(chunk))


def pieces_of(arrays: Iterable[HostArray], slots: Sequence[int] | None = None) -> list[np.ndarray]:
    """The pieces of all `arrays` in one list, for the kernel: all, or those at `slots`."""
    return [array.pieces[i] for array in arrays for i in slots or range(len(array.pieces))]
