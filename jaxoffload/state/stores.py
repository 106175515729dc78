"""Where planes of state lie."""

import abc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxoffload.state.host_array import HostArray
from jaxoffload.state.layout import Layout
from jaxoffload.state.tensor import Chunk, Tensor

Batch = Sequence[tuple[Tensor, Chunk]]


class PlaneType(NamedTuple):
    """A plane that has not been allocated."""

    layout: Layout
    dtype: np.dtype


def total_bytes(types: Iterable[PlaneType]) -> int:
    """Over all processes."""
    return sum(layout.size * dtype.itemsize for layout, dtype in types)


class Loan(NamedTuple):
    """One chunk of each of a leaf's planes, for the length of a visit."""

    leaf: int
    chunk: Chunk
    arrays: list[np.ndarray]


class StoreBytes(NamedTuple):
    """What a store takes."""

    ram: int
    disk: int


class Store(abc.ABC):
    """Makes planes, and brings them past the kernel. Nothing is taken before `allocate`."""

    batch_elements: int  # Of the model, that a batch may cover. Chunks begin at multiples of it.

    @abc.abstractmethod
    def size(self, plane_bytes: int) -> StoreBytes:
        """What it takes to hold planes of so many bytes."""

    @abc.abstractmethod
    def allocate(self, types: Sequence[PlaneType]) -> list[Tensor]:
        """All the planes, zeroed."""

    @abc.abstractmethod
    def sweep(
        self, batches: Sequence[Batch], visit: Callable[[int, list[np.ndarray]], None], write: bool
    ) -> None:
        """Calls `visit` with each batch's number and values, in order, and keeps what it writes.

        A batch may include `HostArray`s from elsewhere.
        """

    def visit_all(
        self,
        leaves: Mapping[int, Sequence[Tensor]],
        visit: Callable[[list[Loan]], None],
        write: bool,
    ) -> None:
        """Sweeps all of each leaf's planes, a batch of chunks at a time."""
        groups = list(self._group_chunks({leaf: planes[0] for leaf, planes in leaves.items()}))

        def lend(number: int, arrays: list[np.ndarray]) -> None:
            rest = iter(arrays)
            visit([Loan(i, chunk, [next(rest) for _ in leaves[i]]) for i, chunk in groups[number]])

        batches = [
            [(plane, chunk) for i, chunk in group for plane in leaves[i]] for group in groups
        ]
        self.sweep(batches, lend, write)

    def _group_chunks(self, leaves: Mapping[int, Tensor]) -> Iterator[list[tuple[int, Chunk]]]:
        group: list[tuple[int, Chunk]] = []
        room = self.batch_elements
        for leaf, tensor in leaves.items():
            for chunk in tensor.chunks(self.batch_elements):
                if chunk.size > room:
                    yield group
                    group, room = [], self.batch_elements
                group.append((leaf, chunk))
                room -= chunk.size
        if group:
            yield group

    def close(self, wanted: Sequence[Tensor]) -> None:  # noqa: B027
        """Gives back all but RAM. The `wanted` planes stay readable if the host has the room."""


class RamStore(Store):
    """Lends its own memory, so that one batch covers the whole model."""

    batch_elements = sys.maxsize

    def size(self, plane_bytes: int) -> StoreBytes:
        return StoreBytes(ram=plane_bytes, disk=0)

    def allocate(self, types: Sequence[PlaneType]) -> list[Tensor]:
        return [HostArray.zeros(layout, dtype) for layout, dtype in types]

    def sweep(
        self, batches: Sequence[Batch], visit: Callable[[int, list[np.ndarray]], None], write: bool
    ) -> None:
        for number, batch in enumerate(batches):
            visit(number, [cast(HostArray, plane).view(chunk) for plane, chunk in batch])
