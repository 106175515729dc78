"""Where planes of state lie, and in which order they pass the kernel."""

import contextlib
import enum
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxoffload.kernel.chunks import CHUNK_ELEMENTS
from jaxoffload.state.arrays import Chunk, HostArray
from jaxoffload.state.partition import Partition

Planes: TypeAlias = Mapping[int, Sequence["Use"]]  # By leaf.
Order: TypeAlias = Sequence[tuple[int, int, int]]  # Each a leaf, and a range of its pieces.
Batch: TypeAlias = list[tuple[int, Chunk]]  # Chunks, each with its leaf.
Visit: TypeAlias = Callable[[list["Lease"]], None]

# A sweep in a given order follows it this closely, in batches that still keep many threads busy.
ORDERED_CHUNK_ELEMENTS, ORDERED_BATCH_ELEMENTS = 1 << 22, 1 << 24
LEAST_ORDERED_BATCHES = 32  # Whoever follows the sweep waits for the whole of the first.


class Tier(enum.IntEnum):
    """What a plane holds, in the order in which planes leave RAM for a disk."""

    IN_FILES = enum.auto()  # Frozen weights that their owner's files hold already.
    STILL = enum.auto()  # The master weights of a leaf that the optimizer never moves.
    MOMENTS = enum.auto()
    MASTER = enum.auto()
    GRADIENTS = enum.auto()
    FROZEN = enum.auto()
    WEIGHTS = enum.auto()


class PlaneType(NamedTuple):
    """A plane that has not been allocated."""

    partition: Partition
    dtype: np.dtype


def total_bytes(types: Iterable[PlaneType]) -> int:
    """Over all processes."""
    return sum(partition.size * dtype.itemsize for partition, dtype in types)


def piece_bytes(types: Iterable[PlaneType]) -> list[int]:
    """The size of one device's piece of each plane."""
    return [math.prod(partition.piece_shape) * dtype.itemsize for partition, dtype in types]


def elements_within(room: int, elements: int, dtype: np.dtype) -> int:
    """How many of a piece's elements stay in so many bytes of RAM: all, or whole chunks."""
    if elements * dtype.itemsize <= room:
        return elements
    return room // dtype.itemsize // CHUNK_ELEMENTS * CHUNK_ELEMENTS


class Use(NamedTuple):
    """What a sweep does with a plane. If it does not read it, it writes every element."""

    plane: HostArray
    reads: bool = True
    writes: bool = True


class Lease(NamedTuple):
    """One chunk of each of a leaf's planes, for the length of a visit."""

    leaf: int
    chunk: Chunk
    arrays: list[np.ndarray]


class Store:
    """Keeps planes in RAM, unless a subclass has another place. It takes nothing until asked."""

    batch_elements = sys.maxsize  # That a batch may cover. Chunks begin at multiples of it.

    def buffer_bytes(self, elements: int, element_bytes: int) -> int:
        """What sweeps take in RAM, if a leaf's planes have up to so many bytes an element."""
        return 0

    def require_disk(self, size: int) -> None:
        """Raises unless so many bytes are free."""

    def allot(
        self,
        room: Mapping[Tier, int],
        unpinned: Callable[[HostArray], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """Limits the RAM of these tiers, in bytes for each device. A plane moves `unpinned`."""

    def allocate(self, types: Sequence[PlaneType], tier: Tier) -> list[HostArray]:
        """The planes, zeroed."""
        return [HostArray.zeros(*plane) for plane in types]

    def sweep(self, planes: Planes, visit: Visit) -> None:
        """Shows all the planes to `visit`, a batch at a time. Some may be no planes of its own."""
        for _ in self.sweeping(planes, visit):
            pass

    def sweeping(
        self, planes: Planes, visit: Visit, order: Order | None = None
    ) -> Iterator[list[Lease]]:
        """Lends each batch of a sweep again once it is stored. What `order` touches comes first."""
        for batch in self._batches(planes, order):
            leases = [Lease(i, c, [x.plane.view(c) for x in planes[i]]) for i, c in batch]
            visit(leases)
            yield leases

    def close(self) -> None:
        """Frees what only sweeps need. A plane stays readable for as long as it is referred to."""

    def discard(self) -> None:
        """Gives up the planes too."""

    def _chunks(self, uses: Sequence[Use], size: int) -> list[Chunk]:
        return uses[0].plane.chunks(size)

    def _batches(self, planes: Planes, order: Order | None) -> list[Batch]:
        most = self.batch_elements
        size = most if order is None else min(most, ORDERED_CHUNK_ELEMENTS)
        chunks = [(i, chunk) for i, uses in planes.items() for chunk in self._chunks(uses, size)]
        if order is not None:
            slots = len({chunk.slot for _, chunk in chunks})
            share = max(sum(chunk.size for _, chunk in chunks) // LEAST_ORDERED_BATCHES, size)
            most = min(most, slots * ORDERED_BATCH_ELEMENTS, share)
            ranks: dict[tuple[int, int], int] = {}
            for leaf, begin, end in order:
                for start in range(begin - begin % size, end, size):
                    ranks.setdefault((leaf, start), len(ranks))
            chunks.sort(key=lambda x: ranks.get((x[0], x[1].begin // size * size), len(ranks)))

        batches, left = list[Batch](), 0
        for leaf, chunk in chunks:
            if chunk.size > left:
                batches.append([])
                left = most
            batches[-1].append((leaf, chunk))
            left -= chunk.size
        return batches
