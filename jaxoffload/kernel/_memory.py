"""Host arrays laid out for streaming through the kernel."""

import contextlib
import itertools
import math
import mmap
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from jaxoffload._machine import format_bytes

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
OWN_MAPPING_FROM = 128 << 10

# Arrays that all start on a huge page meet in the same cache sets at every index, so each starts
# a few lines and a small page later than the one before.
_staggers = itertools.cycle(range(0, 8 * (4096 + 5 * CACHE_LINE), 4096 + 5 * CACHE_LINE))


def zeros(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """A zeroed array aligned to a cache line and, if large, on huge pages."""
    dimensions = tuple(map(operator.index, np.atleast_1d(np.array(shape, object))))
    if any(length < 0 for length in dimensions):
        raise ValueError(f"shape {dimensions} has a negative length")
    size = math.prod(dimensions) * np.dtype(dtype).itemsize
    if size < OWN_MAPPING_FROM:
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
    else:
        memory, start = _map_pages(size)
    return memory[start : start + size].view(dtype).reshape(dimensions)


def _map_pages(size: int) -> tuple[np.ndarray, int]:
    """Fresh pages, which go back to the system when freed, and where the array starts in them."""
    stagger = next(_staggers)
    try:
        pages = mmap.mmap(-1, size + stagger + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {format_bytes(size)}: {error}") from None
    memory = np.frombuffer(pages, np.uint8)
    boundary = -memory.ctypes.data % HUGE_PAGE
    # Only whole huge pages: the array's tail must not make a spare 2 MiB resident.
    if (whole := (size + stagger) // HUGE_PAGE * HUGE_PAGE) and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # A system without them is only slower.
            pages.madvise(mmap.MADV_HUGEPAGE, boundary, whole)
    return memory, boundary + stagger
