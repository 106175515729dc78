"""This process's share of an array, which is lent out a chunk at a time."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box, Shape
from jaxoffload.state.layout import Layout

# What a copy or a conversion takes at a time: 4 MiB of float32.
PART_ELEMENTS = 1 << 20

Reader = Callable[[Box], np.ndarray]  # Gives the values of any box of one array.


class Chunk(NamedTuple):
    """Consecutive elements of the piece that belongs to local device number `slot`."""

    slot: int
    begin: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.begin


class Tensor(abc.ABC):
    """A flat piece for each local device of the layout's mesh or, with no layout, the whole array.

    A subclass says how a chunk is borrowed. Its users need not know whether the values lie in RAM,
    on a disk, or in another encoding.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, layout: Layout | None) -> None:
        self.shape, self.dtype, self.layout = shape, dtype, layout

    @abc.abstractmethod
    def borrow(self, chunk: Chunk, write: bool = False) -> AbstractContextManager[np.ndarray]:
        """Lends a flat array. With `write`, the borrower fills all of it, and it is kept on exit.

        Several threads may borrow chunks that do not overlap.
        """

    @contextlib.contextmanager
    def lease(self, box: Box, write: bool = False) -> Iterator[np.ndarray]:
        """`borrow`, for one of `self.boxes()`, or for a part of one that is contiguous in it."""
        with self.borrow(self.locate(box), write) as values:
            yield values.reshape(boxes.extent(box))

    @property
    def is_partitioned(self) -> bool:
        return self.layout is not None and self.layout.mesh.size > 1

    def boxes(self) -> list[Box]:
        """What this process holds."""
        return list(self._regions)

    def parts(self) -> list[Box]:
        """The same, cut small enough to copy, and in the order of the leading axis."""
        return sorted(part for box in self._regions for part in boxes.split(box, PART_ELEMENTS))

    def chunks(self, most: int) -> list[Chunk]:
        """All the pieces, padding included, cut at multiples of `most`."""
        size = math.prod(self.layout.piece_shape if self.layout else self.shape)
        slots = range(len(self.layout.mesh.local_devices) if self.layout else 1)
        starts = range(0, size, most)
        return [Chunk(slot, start, min(start + most, size)) for start in starts for slot in slots]

    def locate(self, box: Box) -> Chunk:
        if box in self._regions:
            return self._regions[box]
        for held, chunk in self._regions.items():
            if boxes.overlap(box, held) == box:
                corner = [start - origin for (start, _), (origin, _) in zip(box, held, strict=True)]
                begin = chunk.begin + int(np.ravel_multi_index(corner, boxes.extent(held)))
                return Chunk(chunk.slot, begin, begin + boxes.volume(box))
        raise IndexError(f"this process does not hold {box} of an array of shape {self.shape}")

    def fill(self, read: Reader) -> None:
        for part in self.parts():
            with self.lease(part, write=True) as values:
                np.copyto(values, read(part), casting="unsafe")

    def assign(self, whole: np.ndarray) -> None:
        """Copies this process's share out of the whole array."""
        self.fill(lambda box: whole[boxes.index(box)])

    def assemble(self) -> np.ndarray:
        """A new array of the whole shape. What other processes hold is left zero."""
        whole = np.zeros(self.shape, self.dtype)
        for part in self.parts():
            with self.lease(part) as values:
                whole[boxes.index(part)] = values
        return whole

    @functools.cached_property
    def _regions(self) -> dict[Box, Chunk]:
        if self.layout is None or not self.is_partitioned:
            return {boxes.whole(self.shape): Chunk(0, 0, math.prod(self.shape))}
        chunks = {}
        for slot, device in enumerate(self.layout.mesh.local_devices):
            end = 0
            for box in self.layout.boxes(device):
                chunks[box] = Chunk(slot, end, end := end + boxes.volume(box))
        return chunks
