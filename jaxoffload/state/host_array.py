"""This process's share of a leaf, in host memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from jaxoffload import kernel
from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box, Shape
from jaxoffload.state.layout import Layout


@dataclass(eq=False)
class HostArray:
    """A piece for each local device of the layout's mesh or, without a layout, the whole leaf."""

    pieces: list[np.ndarray]
    layout: Layout | None = None

    @classmethod
    def zeros(cls, layout: Layout, dtype: DTypeLike) -> Self:
        pieces = [kernel.zeros(layout.piece_shape, dtype) for _ in layout.mesh.local_devices]
        return cls(pieces, layout)

    @property
    def shape(self) -> Shape:
        return self.layout.shape if self.layout else self.pieces[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.pieces[0].dtype

    @property
    def is_partitioned(self) -> bool:
        return self.layout is not None and self.layout.mesh.size > 1

    def regions(self) -> Iterator[tuple[Box, np.ndarray]]:
        """The parts of the leaf that are here, each with a view of its memory."""
        if not self.is_partitioned or self.layout is None:
            yield boxes.whole(self.shape), self.pieces[0]
            return
        for device, piece in zip(self.layout.mesh.local_devices, self.pieces, strict=True):
            yield from views_of(piece, self.layout.boxes(device))

    def assign(self, leaf: np.ndarray) -> None:
        """Copies this process's share out of the whole leaf."""
        for box, view in self.regions():
            np.copyto(view, leaf[boxes.index(box)], casting="unsafe")

    def assemble(self) -> np.ndarray:
        """A new array of the leaf's shape. What other processes hold is left zero."""
        leaf = kernel.zeros(self.shape, self.dtype)
        for box, view in self.regions():
            leaf[boxes.index(box)] = view
        return leaf


def views_of(piece: np.ndarray, contents: list[Box]) -> Iterator[tuple[Box, np.ndarray]]:
    start = 0
    for box in contents:
        stop = start + boxes.volume(box)
        yield box, piece.reshape(-1)[start:stop].reshape(boxes.extent(box))
        start = stop


def pieces_of(arrays: Any, slots: Any = None) -> list[np.ndarray]:
    """The pieces of all `arrays` in one list, for the kernel: all, or those at `slots`."""
    return [array.pieces[i] for array in arrays for i in slots or range(len(array.pieces))]
