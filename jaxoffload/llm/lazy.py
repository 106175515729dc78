"""Weights that are read or made when they are asked for, a few MiB at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box
from jaxoffload.state.in_files import Extent

PIECE = 1 << 20  # Elements to convert at a time: enough to hide the cost of opening a file.
STDDEV = 0.02

Read = Callable[[int, int], np.ndarray]


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """An array that holds no values. `np.asarray(weight)` reads them all, `weight[a:b]` those rows.

    Attributes:
        read: `read(begin, end)` gives those elements of the flattened array, in any floating dtype.
        extents: Where the elements lie in files, if those have them just so.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Read = field(repr=False)
    extents: Sequence[Extent] | None = field(default=None, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, int | np.integer):
            row = range(self.shape[0])[index]
            return self[row : row + 1][0]
        if not isinstance(index, slice) or index.step not in (None, 1):
            return self[:][index]
        rows = range(self.shape[0])[index]
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        first = rows.start * math.prod(self.shape[1:])
        for begin, end in pieces(values.size):
            values.reshape(-1)[begin:end] = self.read(first + begin, first + end)
        return values

    def read_box(self, box: Box) -> np.ndarray:
        """For a box that is contiguous."""
        begin = int(np.ravel_multi_index([start for start, _ in box], self.shape))
        values = self.read(begin, begin + boxes.volume(box))
        return np.asarray(values, self.dtype).reshape(boxes.extent(box))


def pieces(size: int) -> Iterator[tuple[int, int]]:
    return ((begin, min(begin + PIECE, size)) for begin in range(0, size, PIECE))


def join(shape: tuple[int, ...], dtype: DTypeLike, sources: Sequence[Read]) -> LazyWeight:
    """From parts of one size, which follow each other."""
    if len(sources) == 1:
        return LazyWeight(shape, np.dtype(dtype), sources[0])
    size = math.prod(shape) // len(sources)

    def read(begin: int, end: int) -> np.ndarray:
        starts = range(begin - begin % size, end, size)
        parts = [sources[x // size](max(begin - x, 0), min(end - x, size)) for x in starts]
        return np.concatenate(parts, dtype=dtype, casting="unsafe")

    return LazyWeight(shape, np.dtype(dtype), read)


def cast(weight: LazyWeight, dtype: DTypeLike) -> LazyWeight:
    return (
        weight if weight.dtype == dtype else LazyWeight(weight.shape, np.dtype(dtype), weight.read)
    )


def by_rows(width: int, rows: Callable[[int, int], np.ndarray]) -> Read:
    """For a matrix of which `rows(first, last)` makes those rows."""

    def read(begin: int, end: int) -> np.ndarray:
        first, last = begin // width, -(-end // width)
        return rows(first, last).reshape(-1)[begin - first * width : end - first * width]

    return read


def constant(shape: tuple[int, ...], dtype: DTypeLike, value: float) -> LazyWeight:
    return LazyWeight(shape, np.dtype(dtype), lambda begin, end: np.full(end - begin, value, "f4"))


def uniform(
    shape: tuple[int, ...], dtype: DTypeLike, seed: list[int], deviation: float = STDDEV
) -> LazyWeight:
    """Random. The values do not depend on how they are sliced."""

    def read(begin: int, end: int) -> np.ndarray:
        # Four values from each 64-bit draw: many times quicker than a normal distribution.
        draws, skipped = divmod(begin, 4)
        count = end - begin
        bits = np.random.PCG64(seed).advance(draws).random_raw((skipped + count + 3) // 4)
        values = bits.view(np.int16)[skipped : skipped + count]
        return values * np.float32(deviation * math.sqrt(3) / 2**15)

    return LazyWeight(shape, np.dtype(dtype), read)
