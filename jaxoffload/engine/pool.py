"""A model of XLA's pool of pinned host memory: its limit, and what it takes from the host.

Each GPU has a pool of its own, a best-fit allocator (`tsl::BFCAllocator`) that pins regions of
doubling size and never returns one. So a pool can take twice what it holds, or more.
"""

import bisect
import itertools
import math
import os
from collections.abc import Sequence

from jaxoffload._host import format_bytes

SETTING = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # In GiB, despite its name.
PREALLOCATE_SETTING = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
DEFAULT_GIB, DEFAULT_PREALLOCATED_GIB = 64, 16
BASELINE_BYTES = int(4.8 * 2**30)  # What a process with CUDA takes by itself, run on an H200.

_ALIGNMENT = 256
_FIRST_REGION = 2 << 20
_MOST_PADDING = 128 << 20  # A free block is split rather than waste this much, or half of it.


def preallocates() -> bool:
    """Whether the environment has XLA pin the whole limit at once."""
    return os.environ.get(PREALLOCATE_SETTING, "").lower() in ("1", "true")


def limit() -> int:
    """The bytes that XLA will pin for each GPU, as the environment sets them."""
    try:
        return max(int(os.environ.get(SETTING, "")), 0) << 30
    except ValueError:  # XLA too takes its default in place of anything but an integer.
        return (DEFAULT_PREALLOCATED_GIB if preallocates() else DEFAULT_GIB) << 30


def reserved_bytes(allocations: Sequence[int], limit: int | None = None) -> int:
    """What one GPU's pool takes from the host, once `allocations` are all live.

    Args:
        allocations: Their sizes in bytes, in the order in which they are made.
        limit: The pool's limit in bytes, or None for a pool that grows without one. If the
            environment asks for preallocation, the result is twice this: XLA keeps a second
            pool, for staging transfers, and pins both whole.

    Raises:
        MemoryError: The allocations do not fit `limit`.
    """
    if limit is not None and preallocates():
        _replay(allocations, limit, region=limit)
        return 2 * limit
    return _replay(allocations, limit)


def tightest_limit_gib(allocations: Sequence[int]) -> int:
    """The least value of `SETTING` that `allocations` fit, in a pool that is not preallocated."""
    for gib in itertools.count(max(math.ceil(sum(allocations) / 2**30), 1)):
        try:
            _replay(allocations, gib << 30)
        except MemoryError:
            continue
        break
    return gib


def _replay(allocations: Sequence[int], limit: int | None, region: int = _FIRST_REGION) -> int:
    """The bytes of all regions. `region` is the size of the first."""
    reserved = 0
    free: list[int] = []  # The sizes of the free blocks, ascending.
    for size in (-(-size // _ALIGNMENT) * _ALIGNMENT for size in allocations if size):
        if free and size <= free[-1]:
            block = free.pop(bisect.bisect_left(free, size))
        else:
            if limit is not None and size > limit - reserved:
                raise MemoryError(
                    f"{format_bytes(sum(allocations))} of buffers do not fit a pinned pool of "
                    f"{format_bytes(limit)}"
                )
            was_large_enough = size <= region
            while region < size:
                region *= 2
            block = region if limit is None else min(region, limit - reserved)
            reserved += block
            if was_large_enough:
                region *= 2
        if block - size >= min(size, _MOST_PADDING):
            bisect.insort(free, block - size)
    return reserved
