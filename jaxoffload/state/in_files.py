"""Frozen weights that stay in their owner's files, as far as RAM has no room for them."""

import contextlib
import fcntl
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxoffload import _threads
from jaxoffload.kernel.link import Piece
from jaxoffload.kernel.pages import free_pages, private_pages
from jaxoffload.state.arrays import PART_ELEMENTS, Chunk, HostArray
from jaxoffload.state.stores import PlaneType, elements_within


class Extent(NamedTuple):
    """Bytes of a file, which had this `version_of` when they were found."""

    path: Path
    version: tuple[int, ...]
    offset: int
    size: int


class InFiles(Protocol):
    """A lazy leaf whose elements are these bytes, end to end. One that is only planned has none."""

    @property
    def extents(self) -> Sequence[Extent]: ...

    def read(self, begin: int, end: int) -> np.ndarray:
        """These elements of the flattened leaf."""


def version_of(file: Path | int) -> tuple[int, ...]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns


class OpenFile:
    """It may be moved or deleted meanwhile, but not changed."""

    def __init__(self, path: Path, version: tuple[int, ...]) -> None:
        self._path, self._version = path, version
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        with contextlib.suppress(OSError):  # Then each read clears the page cache behind it.
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def require_unchanged(self) -> None:
        if version_of(self.descriptor) != self._version:
            raise OSError(f"{self._path} has changed since the model was loaded")


class FilePlanes:
    """Shares some RAM out among them, as a store does for a tier."""

    def __init__(self) -> None:
        self._room, self._planes = 0, list["FileArray"]()
        self._files = weakref.WeakValueDictionary[Path, OpenFile]()

    def allot(
        self, room: int, unpinned: Callable[[HostArray], AbstractContextManager[object]]
    ) -> None:
        self._room = room
        for plane in self._planes:
            if (kept := self._take(plane.kept, plane.dtype)) < plane.kept:
                with unpinned(plane):
                    plane.shrink(kept)

    def allocate(self, plane: PlaneType, leaf: InFiles) -> HostArray:
        files = {}
        for path, version in {extent[:2] for extent in leaf.extents}:
            files[path] = self._files[path] = self._files.get(path) or OpenFile(path, version)
        kept = self._take(math.prod(plane.partition.piece_shape), plane.dtype)
        self._planes.append(FileArray(plane, kept, leaf, files))
        return self._planes[-1]

    def _take(self, elements: int, dtype: np.dtype) -> int:
        elements = elements_within(self._room, elements, dtype)
        self._room -= elements * dtype.itemsize
        return elements


class FileArray(HostArray):
    """Its `pieces` hold only the first `kept` of each piece's elements. It is never written."""

    def __init__(
        self, plane: PlaneType, kept: int, leaf: InFiles, files: dict[Path, OpenFile]
    ) -> None:
        partition, dtype = plane
        devices = partition.mesh.local_devices
        super().__init__([private_pages(kept, dtype) for _ in devices], partition)
        self.kept, self._length = kept, math.prod(partition.piece_shape)
        self._leaf, self._files, self._size = leaf, files, partition.size
        self._row_starts = [partition.positions(device).astype(np.int64) for device in devices]
        self._extents = list(map(self._locate, self._row_starts))

    def piece(self, slot: int) -> Piece:
        for file in self._files.values() if self.kept < self._length else ():
            file.require_unchanged()
        return Piece(self.pieces[slot], self._length - self.kept, extents=self._extents[slot])

    def load(self, leaf: Any) -> None:
        def copy(chunk: Chunk) -> None:
            self.view(chunk)[:] = self._read(chunk._replace(end=min(chunk.end, self.kept)))

        _threads.for_each(copy, [x for x in self.chunks(PART_ELEMENTS) if x.begin < self.kept])

    def shrink(self, kept: int) -> None:
        whole, self.pieces, self.kept = self.pieces, [x[:kept] for x in self.pieces], kept
        for piece in whole:
            free_pages(piece[kept:])

    @contextlib.contextmanager
    def borrow(self, chunk: Chunk, write: bool = False) -> Iterator[np.ndarray]:
        assert not write
        yield self.view(chunk) if chunk.end <= self.kept else self._read(chunk)

    def _read(self, chunk: Chunk) -> np.ndarray:
        values, starts = np.zeros(chunk.size, self.dtype), self._row_starts[chunk.slot].tolist()
        width = self._length // len(starts)
        for row in range(chunk.begin // width, -(-chunk.end // width)):
            shift = starts[row] - row * width  # From the piece to the leaf.
            begin = max(chunk.begin, row * width)
            end = min(chunk.end, (row + 1) * width, self._size - shift)
            if begin < end:
                own = slice(begin - chunk.begin, end - chunk.begin)
                values[own] = self._leaf.read(begin + shift, end + shift)
        return values

    def _locate(self, row_starts: np.ndarray) -> np.ndarray:
        """The link's table: a piece's rows, cut where the leaf goes on in another place."""
        itemsize, extents = self.dtype.itemsize, self._leaf.extents
        rows, width = row_starts * itemsize, self._length // len(row_starts) * itemsize
        bounds = np.cumsum([0, *(x.size for x in extents)])
        places = np.array([(self._files[x.path].descriptor, x.offset) for x in extents])

        cuts = np.union1d(rows, bounds)
        row = np.searchsorted(rows, cuts, "right") - 1
        is_held = (row >= 0) & (cuts < rows[row] + width) & (cuts < bounds[-1])
        cuts, row = cuts[is_held], row[is_held]
        extent = np.searchsorted(bounds, cuts, "right") - 1
        sizes = np.minimum(rows[row] + width, bounds[extent + 1]) - cuts
        files, offsets = places[extent].T
        columns = row * width + cuts - rows[row], sizes, files, offsets + cuts - bounds[extent]
        return np.stack(columns, 1).astype(np.int64)
