"""This process's share of an array: how it is lent out, filled and put together again."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import DTypeLike

from jaxoffload import _threads, _trees
from jaxoffload.kernel.link import Piece
from jaxoffload.kernel.pages import private_zeros
from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box, Shape
from jaxoffload.state.partition import Partition

# What a copy or a conversion takes at a time: 4 MiB of float32.
PART_ELEMENTS = 1 << 20
ROUND_BYTES = 128 << 20  # What one all-gather may put on a device.
SLICED_FROM = 1 << 22  # Elements of a lazy leaf.

Reader = Callable[[Box], np.ndarray]  # Gives the values of any box of one array.


@runtime_checkable
class ReadInBoxes(Protocol):
    """A lazy leaf of ours. Several threads may read it, and less than a row at a time."""

    def read_box(self, box: Box) -> np.ndarray:
        """The box is contiguous in the leaf."""


class Chunk(NamedTuple):
    """Consecutive elements of the piece that belongs to local device number `slot`."""

    slot: int
    begin: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.begin


class LocalArray(abc.ABC):
    """A flat piece for each local device of the mesh or, with no partition, the whole array.

    A subclass says how a chunk is borrowed. Its users need not know whether the values lie in RAM,
    on a disk, or in another encoding.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, partition: Partition | None) -> None:
        self.shape, self.dtype, self.partition = shape, dtype, partition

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
        return self.partition is not None and self.partition.mesh.size > 1

    def boxes(self) -> list[Box]:
        """What this process holds."""
        return list(self._regions)

    def parts(self) -> list[Box]:
        """The same, cut small enough to copy, and in the order of the leading axis."""
        return sorted(part for box in self._regions for part in boxes.split(box, PART_ELEMENTS))

    def chunks(self, most: int) -> list[Chunk]:
        """All the pieces, padding included, cut at multiples of `most`."""
        size = math.prod(self.partition.piece_shape if self.partition else self.shape)
        slots = range(len(self.partition.mesh.local_devices) if self.partition else 1)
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

    def load(self, leaf: Any) -> None:
        """Copies this process's share out of a user's leaf, which may be lazy, on a few threads."""
        whole = boxes.whole(self.shape)
        if isinstance(leaf, ReadInBoxes):
            self._copy(whole, leaf.read_box)
        elif not _is_sliced(leaf):
            self._copy(whole, _window(_trees.to_numpy(leaf), whole))
        else:  # The user's code runs on the caller's thread.
            for rows in boxes.split(whole, max(SLICED_FROM, boxes.volume(whole[1:]))):
                if self._held_of(rows):
                    self._copy(rows, _window(np.asarray(leaf[slice(*rows[0])]), rows))

    def _copy(self, box: Box, read: Reader) -> None:
        def copy(part: Box) -> None:
            if held := self._held_of(part):
                source = read(part)
                for own in held:
                    with self.lease(own, write=True) as values:
                        np.copyto(values, source[boxes.index(own, part)], casting="unsafe")

        threads = min(_threads.THREADS, -(-boxes.volume(box) // PART_ELEMENTS))
        _threads.for_each(copy, boxes.split(box, PART_ELEMENTS), threads)

    def _held_of(self, box: Box) -> list[Box]:
        return [x for held in self._regions if (x := boxes.overlap(held, box)) is not None]

    def assemble(self) -> np.ndarray:
        """A new array of the whole shape. What other processes hold is left zero."""
        whole = np.zeros(self.shape, self.dtype)
        for part in self.parts():
            with self.lease(part) as values:
                whole[boxes.index(part)] = values
        return whole

    @functools.cached_property
    def _regions(self) -> dict[Box, Chunk]:
        if self.partition is None or not self.is_partitioned:
            return {boxes.whole(self.shape): Chunk(0, 0, math.prod(self.shape))}
        return {
            box: Chunk(slot, span.start, span.stop)
            for slot, device in enumerate(self.partition.mesh.local_devices)
            for box, span in self.partition.spans(device)
        }


class HostArray(LocalArray):
    """Lends views of its `pieces`: contiguous NumPy arrays, in ordinary or in pinned memory."""

    def __init__(self, pieces: list[np.ndarray], partition: Partition | None = None) -> None:
        super().__init__(
            partition.shape if partition else pieces[0].shape, pieces[0].dtype, partition
        )
        self.pieces = pieces

    @classmethod
    def zeros(cls, partition: Partition, dtype: DTypeLike) -> Self:
        pieces = [private_zeros(partition.piece_shape, dtype) for _ in partition.mesh.local_devices]
        return cls(pieces, partition)

    def piece(self, slot: int) -> Piece:
        """As the direct route's link takes it."""
        return Piece(self.pieces[slot])

    def view(self, chunk: Chunk) -> np.ndarray:
        return self.pieces[chunk.slot].reshape(-1)[chunk.begin : chunk.end]

    def borrow(self, chunk: Chunk, write: bool = False) -> AbstractContextManager[np.ndarray]:
        return contextlib.nullcontext(self.view(chunk))


def pieces_of(arrays: Iterable[HostArray], slots: Sequence[int] | None = None) -> list[np.ndarray]:
    """The pieces of all `arrays` in one list, for the kernel: all, or those at `slots`."""
    return [array.pieces[i] for array in arrays for i in slots or range(len(array.pieces))]


def collect(array: LocalArray) -> np.ndarray:
    """A new array of the whole leaf. With several processes, a collective: main thread only."""
    leaf, partition = array.assemble(), array.partition
    if partition is None or not partition.mesh.is_multi_process or partition.size == 0:
        return leaf

    devices = list(partition.mesh.devices.flat)
    processes = sorted({device.process_index for device in devices})
    owners = [[x for x in devices if x.process_index == process] for process in processes]
    for slot, device in enumerate(partition.mesh.local_devices):
        piece = np.zeros(math.prod(partition.piece_shape), array.dtype)
        for box, span in partition.spans(device):
            piece[span] = leaf[boxes.index(box)].ravel()
        rounds = np.array_split(piece.view(np.uint8), -(-piece.nbytes * len(owners) // ROUND_BYTES))
        pieces = np.concatenate(list(map(multihost_utils.process_allgather, rounds)), axis=1)
        for own, theirs in zip(owners, pieces.view(array.dtype), strict=True):
            for box, span in partition.spans(own[slot]):
                leaf[boxes.index(box)] = theirs[span].reshape(boxes.extent(box))
    return leaf


def reader(leaf: Any) -> Reader:
    """A large lazy leaf that can be sliced is read a few rows at a time. Any other is read once."""
    if _is_sliced(leaf):
        rows = functools.lru_cache(1)(lambda start, stop: np.asarray(leaf[start:stop]))
        return lambda box: rows(*box[0])[:, *boxes.index(box[1:])]
    whole = _trees.to_numpy(leaf)
    return lambda box: whole[boxes.index(box)]


def _is_sliced(leaf: Any) -> bool:
    is_lazy = isinstance(leaf, _trees.Lazy) and not isinstance(leaf, jax.Array | np.ndarray)
    return is_lazy and hasattr(leaf, "__getitem__") and math.prod(leaf.shape) >= SLICED_FROM


def _window(values: np.ndarray, held: Box) -> Reader:
    return lambda box: values[boxes.index(box, held)]
