"""Weights that are read or made when they are asked for, a few rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

PIECE = 1 << 22  # Elements to convert at a time: enough to hide the cost of opening a file.
STDDEV = 0.02


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """An array that holds no values. `np.asarray(weight)` reads them all, `weight[a:b]` those rows.

    Attributes:
        read: `read(start, stop)` gives those rows of the first axis, in any floating dtype.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray] = field(repr=False)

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
        for piece in pieces(values.shape):
            values[piece] = self.read(rows.start + piece.start, rows.start + piece.stop)
        return values


def pieces(shape: tuple[int, ...]) -> list[slice]:
    """Cuts the first axis into runs of about `PIECE` elements, or of one row if that is larger."""
    step = max(PIECE // math.prod(shape[1:]), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def constant(shape: tuple[int, ...], dtype: DTypeLike, value: float) -> LazyWeight:
    read = lambda start, stop: np.broadcast_to(np.float32(value), (stop - start, *shape[1:]))
    return LazyWeight(shape, np.dtype(dtype), read)


def uniform(shape: tuple[int, ...], dtype: DTypeLike, seed: list[int]) -> LazyWeight:
    """Random, with a deviation of `STDDEV`. The values do not depend on how they are sliced."""
    row = math.prod(shape[1:])

    def read(start: int, stop: int) -> np.ndarray:
        # Four values from each 64-bit draw: many times quicker than a normal distribution.
        draws, skipped = divmod(start * row, 4)
        count = (stop - start) * row
        bits = np.random.PCG64(seed).advance(draws).random_raw((skipped + count + 3) // 4)
        values = bits.view(np.int16)[skipped : skipped + count].reshape(-1, *shape[1:])
        return values * np.float32(STDDEV * math.sqrt(3) / 2**15)

    return LazyWeight(shape, np.dtype(dtype), read)
