"""The store of `state_dir`: RAM keeps as much of a plane as it has room for, a file the rest."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxoffload import _threads
from jaxoffload.kernel.link import Piece
from jaxoffload.kernel.pages import free_pages, private_pages
from jaxoffload.state.arrays import PART_ELEMENTS, Chunk, HostArray
from jaxoffload.state.block_file import BLOCK, BlockFile, aligned_bytes, scratch_bytes, whole_blocks
from jaxoffload.state.stores import (
    Batch,
    Lease,
    Order,
    Planes,
    PlaneType,
    Store,
    Tier,
    Use,
    Visit,
    elements_within,
)

# Batches in RAM at once: two being read, one in the kernel, one being written.
BUFFERS, READ_AHEAD = 4, 2
IO_THREADS = 8


class DiskStore(Store):
    """Brings what is on the disk past the kernel through a ring of buffers."""

    batch_elements = 1 << 22

    def __init__(self, directory: Path) -> None:
        self._directory, self._end = directory, 0
        self._room: dict[Tier, int] = {}  # What is left of it.
        self._planes: list[tuple[Tier, SpilledArray]] = []
        self._ring: list[np.ndarray] = []

    @functools.cached_property
    def _file(self) -> BlockFile:
        return BlockFile(self._directory)

    def buffer_bytes(self, elements: int, element_bytes: int) -> int:
        return BUFFERS * min(self.batch_elements, elements) * element_bytes

    def require_disk(self, size: int) -> None:
        self._file.require(size)

    def allot(
        self,
        room: Mapping[Tier, int],
        unpinned: Callable[[HostArray], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._room = dict(room)
        borders = [(x, self._take(tier, x.kept, x.dtype)) for tier, x in self._planes]
        if moving := [(plane, kept) for plane, kept in borders if kept < plane.kept]:
            self._file.require(sum(x.bytes_between(kept, x.kept) for x, kept in moving))
        for plane, kept in moving:
            with unpinned(plane):
                plane.spill(kept)

    def allocate(self, types: Sequence[PlaneType], tier: Tier) -> list[HostArray]:
        planes = []
        for own in types:
            kept = self._take(tier, math.prod(own.partition.piece_shape), own.dtype)
            planes.append(plane := SpilledArray(own, kept, self._file, self._end))
            self._end += plane.bytes_between(0, plane.length)
        self._file.require(sum(x.bytes_between(x.kept, x.length) for x in planes))
        for plane in planes:
            plane.reserve(plane.kept, plane.length)
        self._planes += [(tier, plane) for plane in planes]
        return [*planes]

    def sweeping(
        self, planes: Planes, visit: Visit, order: Order | None = None
    ) -> Iterator[list[Lease]]:
        batches = self._batches(planes, order)
        sizes = (sum(_buffer_bytes(x.plane, c) for i, c in b for x in planes[i]) for b in batches)
        needed = max(sizes, default=0)
        if not needed:
            yield from super().sweeping(planes, visit, order)
            return
        if not self._ring or self._ring[0].size < needed:
            self._ring.clear()
            self._ring += [aligned_bytes(needed) for _ in range(BUFFERS)]

        with _threads.Pool(IO_THREADS, "jaxoffload-disk") as threads:
            loaded: dict[int, tuple[list[Lease], list[_Extent]]] = {}
            pending: list[list[Future[None]]] = [[] for _ in self._ring]  # Each buffer's I/O.

            def finish(number: int) -> None:
                for future in pending[number % BUFFERS]:
                    future.result()

            def start(number: int, transfer: Callable[..., None], extents: list[_Extent]) -> None:
                futures = [threads.submit(transfer, x.blocks, x.offset) for x in extents]
                pending[number % BUFFERS] = futures

            for number in range(-READ_AHEAD, len(batches) + BUFFERS - READ_AHEAD):
                finish(ahead := number + READ_AHEAD)
                if ahead >= BUFFERS:
                    yield loaded.pop(ahead - BUFFERS)[0]
                if ahead < len(batches):
                    loaded[ahead] = _place(planes, batches[ahead], self._ring[ahead % BUFFERS])
                    start(ahead, self._file.read, [x for x in loaded[ahead][1] if x.use.reads])
                if 0 <= number < len(batches):
                    finish(number)
                    leases, extents = loaded[number]
                    visit(leases)
                    start(number, self._file.write, [x for x in extents if x.use.writes])

    def close(self) -> None:
        self._ring.clear()
        self._planes.clear()

    def discard(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def _take(self, tier: Tier, elements: int, dtype: np.dtype) -> int:
        """How many of a piece's elements stay in RAM."""
        room = self._room.get(tier, 0)
        elements = elements_within(room, elements, dtype)
        self._room[tier] = room - elements * dtype.itemsize
        return elements

    def _chunks(self, uses: Sequence[Use], size: int) -> list[Chunk]:
        """None lies partly in RAM and partly on the disk."""
        borders = {x.plane.kept for x in uses if isinstance(x.plane, SpilledArray)}
        return [
            Chunk(slot, *ends)
            for slot, begin, end in super()._chunks(uses, size)
            for ends in itertools.pairwise(
                sorted({begin, end, *(x for x in borders if begin < x < end)})
            )
        ]


class SpilledArray(HostArray):
    """Its `pieces` hold only the first `kept` of each piece's `length` elements.

    Every element has its place in the file, so that more of them can follow later. The places of
    those that are in RAM are holes, which take no space.
    """

    def __init__(self, plane: PlaneType, kept: int, file: BlockFile, offset: int) -> None:
        partition, dtype = plane
        super().__init__(
            [private_pages(kept, dtype) for _ in partition.mesh.local_devices], partition
        )
        self.length, self.kept = math.prod(partition.piece_shape), kept
        self._file, self._offset = file, offset

    def piece(self, slot: int) -> Piece:
        spilled = self.length - self.kept
        return Piece(self.pieces[slot], spilled, self._file.descriptor, self.offset_of(slot, 0))

    def offset_of(self, slot: int, element: int) -> int:
        size = self.dtype.itemsize
        return self._offset + slot * whole_blocks(self.length * size) + element * size

    def bytes_between(self, begin: int, end: int) -> int:
        """What these elements of all the pieces take on the disk."""
        return whole_blocks((end - begin) * self.dtype.itemsize) * len(self.pieces)

    def reserve(self, begin: int, end: int) -> None:
        for slot in range(slots := len(self.pieces)):
            self._file.reserve(self.offset_of(slot, begin), self.bytes_between(begin, end) // slots)

    def spill(self, kept: int) -> None:
        """Keeps fewer elements in RAM. If it fails, they are all still there."""
        self.reserve(kept, self.kept)
        for slot, piece in enumerate(self.pieces):
            for begin in range(kept, self.kept, PART_ELEMENTS):
                chunk = Chunk(slot, begin, min(begin + PART_ELEMENTS, self.kept))
                with self._buffered(chunk, write=True) as values:
                    values[...] = piece[chunk.begin : chunk.end]
        whole, self.pieces, self.kept = self.pieces, [x[:kept] for x in self.pieces], kept
        for piece in whole:
            free_pages(piece[kept:])

    @contextlib.contextmanager
    def borrow(self, chunk: Chunk, write: bool = False) -> Iterator[np.ndarray]:
        if chunk.end <= self.kept:
            yield self.view(chunk)
            return
        head = self.view(chunk)  # Empty, unless the chunk begins in RAM.
        with self._buffered(chunk._replace(begin=chunk.begin + head.size), write) as tail:
            yield (values := np.concatenate([head, tail]) if head.size else tail)
            if write and head.size:
                head[...], tail[...] = np.split(values, [head.size])

    @contextlib.contextmanager
    def _buffered(self, chunk: Chunk, write: bool) -> Iterator[np.ndarray]:
        start, size = self.offset_of(chunk.slot, chunk.begin), chunk.size * self.dtype.itemsize
        blocks, offset = scratch_bytes((skipped := start % BLOCK) + size), start - start % BLOCK
        if not write:
            self._file.read(blocks, offset)
        yield blocks[skipped : skipped + size].view(self.dtype)
        if write:
            self._file.write_within(blocks, offset, skipped, skipped + size)


class _Extent(NamedTuple):
    blocks: np.ndarray  # In RAM.
    offset: int  # In the file.
    use: Use


def _place(planes: Planes, batch: Batch, buffer: np.ndarray) -> tuple[list[Lease], list[_Extent]]:
    """Lays a batch out in one buffer of the ring."""
    extents, end = list[_Extent](), 0

    def view(use: Use, chunk: Chunk) -> np.ndarray:
        nonlocal end
        if not (isinstance(plane := use.plane, SpilledArray) and chunk.end > plane.kept):
            return plane.view(chunk)
        blocks = buffer[end : (end := end + _buffer_bytes(plane, chunk))]
        extents.append(_Extent(blocks, plane.offset_of(chunk.slot, chunk.begin), use))
        return blocks.view(plane.dtype)[: chunk.size]

    return [Lease(i, chunk, [view(x, chunk) for x in planes[i]]) for i, chunk in batch], extents


def _buffer_bytes(plane: HostArray, chunk: Chunk) -> int:
    is_on_disk = isinstance(plane, SpilledArray) and chunk.end > plane.kept
    return whole_blocks(chunk.size * plane.dtype.itemsize) * is_on_disk
