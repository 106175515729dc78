"""Host arrays laid out for streaming through the kernel."""

import contextlib
import ctypes
import itertools
import math
import mmap
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from jaxoffload._host import format_bytes

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
OWN_MAPPING_FROM = 128 << 10
MADV_WIPEONFORK = 18  # Linux's; Python has no name for it.

# Arrays that all start on a huge page meet in the same cache sets at every index, so each starts
# a few lines and a small page later than the one before.
_staggers = itertools.cycle(range(0, 8 * (4096 + 5 * CACHE_LINE), 4096 + 5 * CACHE_LINE))


def zeros(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """A zeroed array aligned to a cache line and, if large, on huge pages."""
    return _allocate(shape, dtype, is_inherited=True)


def private_zeros(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `zeros`, but a forked child gets zeros in place of a large array's values.

    Otherwise a data loader's workers would keep the old pages, and each update would copy them.
    """
    return _allocate(shape, dtype, is_inherited=False)


def private_pages(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `private_zeros`, but even a small array shares no page, so that it can be pinned."""
    return _allocate(shape, dtype, is_inherited=False, mapped_from=1)


def free_pages(array: np.ndarray) -> None:
    """Gives the whole pages of a part of a private array back to the system. They read as zeros."""
    start = array.ctypes.data + -array.ctypes.data % mmap.PAGESIZE
    if (size := array.ctypes.data + array.nbytes - start) >= mmap.PAGESIZE:
        size -= size % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _allocate(
    shape: int | Sequence[int],
    dtype: DTypeLike,
    is_inherited: bool,
    mapped_from: int = OWN_MAPPING_FROM,
) -> np.ndarray:
    dimensions = tuple(map(operator.index, np.atleast_1d(np.array(shape, object))))
    if any(length < 0 for length in dimensions):
        raise ValueError(f"shape {dimensions} has a negative length")
    size = math.prod(dimensions) * np.dtype(dtype).itemsize
    if size < mapped_from:
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
    else:
        memory, start = _map_pages(size, is_inherited)
    return memory[start : start + size].view(dtype).reshape(dimensions)


def _map_pages(size: int, is_inherited: bool) -> tuple[np.ndarray, int]:
    """Fresh pages, which go back to the system when freed, and where the array starts in them."""
    stagger = next(_staggers)
    try:
        pages = mmap.mmap(-1, size + stagger + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {format_bytes(size)}: {error}") from None
    if not is_inherited:
        with contextlib.suppress(OSError):  # Before Linux 4.14, a fork only costs memory.
            pages.madvise(MADV_WIPEONFORK)
    memory = np.frombuffer(pages, np.uint8)
    boundary = -memory.ctypes.data % HUGE_PAGE
    # Only whole huge pages: the array's tail must not make a spare 2 MiB resident.
    if (whole := (size + stagger) // HUGE_PAGE * HUGE_PAGE) and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # A system without them is only slower.
            pages.madvise(mmap.MADV_HUGEPAGE, boundary, whole)
    return memory, boundary + stagger
