"""Where planes of state lie."""

import abc
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxoffload.state.host_array import HostArray
from jaxoffload.state.layout import Layout
from jaxoffload.state.tensor import Chunk, Tensor

PlaneType = tuple[Layout, np.dtype]
Batch = Sequence[tuple[Tensor, Chunk]]


class StoreBytes(NamedTuple):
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

    def close(self, room: int) -> None:  # noqa: B027
        """Gives back all but RAM. The first planes stay readable, as far as `room` bytes go."""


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
