"""What a route between the device and the host must offer, and what JAX's two have in common."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from numpy.typing import DTypeLike

from jaxoffload._compat import xla_gpu
from jaxoffload._types import Device, PyTree
from jaxoffload.device.launch import Executables, Launch
from jaxoffload.device.transport import Arrays, Loop, Streamed, Term, Transport
from jaxoffload.kernel.link import Addition
from jaxoffload.spec.leaves import ModelTree
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.partition import Partition
from jaxoffload.state.stores import Lease, Order

ByTeam: TypeAlias = Callable[[Callable[[list[int]], None]], object]  # As `CoreTeams.run`.


@dataclass(eq=False)
class Staged:
    """A leaf in the route's memory. Write it only while nothing is uploading or streaming it."""

    host: HostArray
    handle: Any = None  # The same memory as `Route.prepare` takes it, on a route that can stream.


class Rings(NamedTuple):
    """What a route takes on each device, outside JAX's pool. `down` has a pinned twin."""

    up: int = 0
    down: int = 0


class GradientBuffer(NamedTuple):
    """Where a route that writes sums is to put a step's gradients."""

    sums: list[HostArray]
    addition: Addition | None  # Without one they are stored as they are, in staged memory.
    row_starts: list[list[np.ndarray]]  # By slot and leaf, for sums that are rounded at random.
    measures: bool  # Whether the sums' norms are wanted.


class Gradients(NamedTuple):
    """The gradients of a finished step, or the sums that they went into."""

    grads: list[HostArray]
    squares: np.ndarray | None = None  # This process's share of their squared norms, if measured.


class Fence(abc.ABC):
    """Lets the next step start while an update is still writing its weights. It starts open."""

    @abc.abstractmethod
    def close(self) -> Order:
        """From now on a transfer waits for its elements. Returns the order in which they go."""

    @abc.abstractmethod
    def release(self, batch: list[Lease]) -> None:
        """From any thread, like `open`. A lease has the new weights if they have gone to a disk."""

    @abc.abstractmethod
    def open(self, failure: str | None = None) -> None:
        """With a `failure`, transfers fail until it is opened again."""


class Route(abc.ABC):
    """Leaves are numbered as in `model.arrays`. One thread at a time calls these methods.

    A route can trace a program at once, but must be connected before it runs one.

    Attributes:
        sums_gradients: Whether backward adds to the caller's sums. Else it returns new arrays.
        adopts_memory: Whether it can copy through planes of the caller's, even on a disk.
        uses_pool: Whether it stages in XLA's pinned pool.
        if_pinning_fails: What to tell a user whose step XLA cannot pin enough memory for.
        fence: None if it cannot run beside an update.
    """

    name: ClassVar[str]
    sums_gradients: ClassVar[bool] = False
    adopts_memory: ClassVar[bool] = False
    uses_pool: ClassVar[bool] = False
    if_pinning_fails: ClassVar[str] = "transfer='direct' trains within a limit on pinned memory."
    fence: Fence | None = None

    @classmethod
    @abc.abstractmethod
    def of(cls, model: ModelTree, dtype: DTypeLike) -> Self:
        """For weights in this compute dtype."""

    @staticmethod
    def rings(trained: int, streamed: int, most: int | None) -> Rings:
        """For so many bytes of weights on each device's behalf. Neither is to exceed `most`."""
        return Rings()

    def connect(self, rings: Rings, disk_buffer_bytes: int, by_team: ByTeam) -> None:  # noqa: B027
        """Takes what it copies through."""

    @abc.abstractmethod
    def stage(self, partition: Partition, dtype: DTypeLike) -> Staged:
        """Zeroed memory to upload from."""

    def adopt(self, host: HostArray) -> Staged:
        """Stages an array whose pieces share no page with another."""
        raise NotImplementedError(f"transfer={self.name!r} stages only in its own memory")

    def unpinned(self, plane: HostArray) -> contextlib.AbstractContextManager[None]:
        """Around a change of which of a plane's memory is in use."""
        return contextlib.nullcontext()

    def notice(self) -> str | None:
        """Says why its copies will be slow, if they will."""
        return None

    @abc.abstractmethod
    def upload(self, buffers: Sequence[Staged]) -> list[jax.Array]:
        """The trained leaves as the devices compute with them. The copies may be under way."""

    @abc.abstractmethod
    def streamed_type(self, partition: Partition, dtype: DTypeLike) -> Any:
        """What a program is traced with in place of a streamed leaf."""

    @abc.abstractmethod
    def transport(self) -> Transport:
        """Traced: the transport for one program."""

    def result_sharding(self, leaf: int) -> jax.NamedSharding | None:
        """The sharding with which the step returns what the transport made of a gradient."""
        return None

    def prepare(self, jitted: Wrapped, *operands: PyTree) -> Launch:
        """A call of a program that takes the weights first."""
        return Launch(jitted, operands)

    def run(self, launch: Launch) -> PyTree:
        """The results of a program that sends no gradient."""
        return launch()

    def run_step(self, launch: Launch, buffer: GradientBuffer | None) -> PyTree:
        """The results of a step. A route that sums gradients drops them without a `buffer`."""
        return launch()

    @abc.abstractmethod
    def receive(self, results: Sequence[jax.Array]) -> Gradients:
        """The gradients of a finished step. They stay valid for as long as they are referred to."""

    def close(self) -> None:  # noqa: B027
        """Gives back what it holds. Staged memory stays readable."""


class JaxRoute(Route, Transport):
    """A route on which JAX makes the copies, and each step's gradients are new arrays.

    It keeps nothing for a program, so it is its own transport.
    """

    def __init__(self, partitions: Sequence[Partition], dtype: DTypeLike) -> None:
        self.partitions, self.dtype = partitions, dtype  # Of the trained leaves.

    @classmethod
    def of(cls, model: ModelTree, dtype: DTypeLike) -> Self:
        return cls([leaf.partition for leaf in model.trained], dtype)

    @abc.abstractmethod
    def to_host(self, leaf: int, pieces: jax.Array, layer: jax.Array | None) -> jax.Array:
        """Traced: sends a scattered gradient, or that layer. The step must return the result."""

    @abc.abstractmethod
    def upload_leaf(self, staged: Staged, partition: Partition) -> jax.Array:
        """Starts the copy of each device's piece."""

    def upload(self, buffers: Sequence[Staged]) -> list[jax.Array]:
        pairs = zip(buffers, self.partitions, strict=True)
        return [spread(self.upload_leaf(staged, own), own) for staged, own in pairs]

    def streamed_type(self, partition: Partition, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        pinned = partition.host_sharding("pinned_host")
        return jax.ShapeDtypeStruct(partition.host_shape, dtype, sharding=pinned)

    def transport(self) -> Transport:
        return self

    def moves_layers(self, partition: Partition, axes: Sequence[int]) -> bool:
        return list(axes) == [0] and not partition.splits_layers

    def fetch(self, weight: Streamed) -> jax.Array:
        pieces = jax.device_put(weight.handle, jax.memory.Space.Device)
        return weight.partition.gather(pieces.astype(weight.dtype))

    def send(self, term: Term, grad: jax.Array) -> jax.Array:
        return self.to_host(term.leaf, term.partition.scatter(grad), None)

    def loop(self, loop: Loop) -> tuple[Arrays, PyTree, Arrays]:
        """Each layer is fetched one iteration before it is needed."""

        def fetch(layer: jax.Array) -> Arrays:
            take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
            device = jax.memory.Space.Device
            return [jax.device_put(take(x.handle, layer), device) for x in loop.fetches]

        # The layer's number is carried, and never clipped, because XLA makes a memcpy only of a
        # slice whose address moves by a fixed stride. The last fetch asks for a layer past the
        # end. XLA clamps that address, for a memcpy as for a kernel, so it rereads the last layer.
        def body(state: PyTree, slices: PyTree) -> tuple[PyTree, PyTree]:
            layer, carry, fetched = state
            following = layer - 1 if loop.scan.reverse else layer + 1
            upcoming = fetch(following)
            layers = [
                x.partition.gather(pieces[0].astype(x.dtype), layer=True)[None]
                for x, pieces in zip(loop.fetches, fetched, strict=True)
            ]
            carry, ys, grads = loop.body(carry, slices, layers)
            results = [
                self.to_host(x.leaf, x.partition.scatter(grad[0], layer=True), layer)
                for x, grad in zip(loop.sends, grads, strict=True)
            ]
            return (following, carry, upcoming), (ys, results)

        first = loop.scan.order.start
        state = jnp.int32(first), loop.carry, _fetch_first(fetch, first) if loop.fetches else []
        (_, carry, _), (ys, results) = loop.scan.run(body, state, loop.resident)
        return carry, ys, results

    def barrier(self, values: list[Any]) -> list[Any]:
        arrays = [x.handle if isinstance(x, Streamed) else x for x in values]
        pairs = zip(values, jax.lax.optimization_barrier(arrays), strict=True)
        return [replace(x, handle=y) if isinstance(x, Streamed) else y for x, y in pairs]

    def receipt(self) -> PyTree:
        return None, Executables()


def _fetch_first(fetch: Callable[[jax.Array], Arrays], layer: int) -> Arrays:
    """In a loop of one iteration: outside a loop, XLA would read the slice with a kernel."""
    start = jnp.int32(layer)
    blank = [jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(fetch, start)]
    with xla_gpu.keeping_loops():
        return jax.lax.while_loop(
            lambda state: state[0] < layer + 1,
            lambda state: (state[0] + 1, fetch(state[0])),
            (start, blank),
        )[1]


def spread(pieces: jax.Array, partition: Partition) -> jax.Array:
    """Each device has uploaded only its own piece, and gets the rest from the others."""
    if partition.mesh.size == 1:
        return pieces
    return _all_gather(partition)(pieces).block_until_ready()


@functools.lru_cache(maxsize=1024)
def _all_gather(partition: Partition) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(partition.gather, out_shardings=partition.device_sharding)


def by_device(array: jax.Array) -> dict[Device, jax.Array]:
    # Not `addressable_shards`: its cache forms a cycle, which would put off freeing the array.
    shards = map(array.addressable_data, range(len(array.sharding.addressable_devices)))
    return {next(iter(shard.devices())): shard for shard in shards}
