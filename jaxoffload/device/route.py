"""What a way between the device and the host must offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
from numpy.typing import DTypeLike

from jaxoffload._types import Device
from jaxoffload.state.host_array import HostArray
from jaxoffload.state.layout import Layout


@dataclass(eq=False)
class Staged:
    """A leaf of weights on its way up. Write it only while nothing is uploading or streaming it."""

    host: HostArray
    handle: Any = None  # The same memory as a compiled step takes it, on a route that can stream.


class Route(Protocol):
    """Leaves are numbered as in the layouts that the route was made with."""

    name: ClassVar[str]

    def send(self, leaf: int, grad: jax.Array, layer: jax.Array | None) -> jax.Array:
        """Traced: sends a gradient, or one layer of it. The step must return the result."""

    def result_sharding(self, leaf: int) -> jax.NamedSharding | None:
        """The sharding with which the step returns it."""

    def expect(self) -> None:
        """Called before each step is dispatched."""

    def receive(self, results: Sequence[jax.Array]) -> list[HostArray]:
        """The gradients of a finished step. They stay valid for as long as they are referred to."""

    def stage(self, layout: Layout, dtype: DTypeLike) -> Staged:
        """Zeroed memory to upload from."""

    def upload(self, staged: Staged, layout: Layout) -> jax.Array:
        """Starts a copy to the device, in the host's layout."""


def by_device(array: jax.Array) -> dict[Device, jax.Array]:
    # Not `addressable_shards`: its cache forms a cycle, which would put off freeing the array.
    shards = map(array.addressable_data, range(len(array.sharding.addressable_devices)))
    return {next(iter(shard.devices())): shard for shard in shards}
