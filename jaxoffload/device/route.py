"""What a route between the device and the host must offer, and what JAX's two have in common."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Traced, Wrapped
from numpy.typing import DTypeLike

from jaxoffload._compat import internals, xla_gpu
from jaxoffload._types import Device, PyTree
from jaxoffload.device.rewrite import Arrays, Loop, Streamed, Transport
from jaxoffload.kernel.link import Addition
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.partition import Partition

# On any thread: compiles a program if need be, runs it, waits for it, and returns its results.
Launch: TypeAlias = Callable[[], PyTree]
# Makes room on the host for a new program and so many bytes of its activations, or raises.
Admit: TypeAlias = Callable[[Compiled, int], None]


@dataclass(eq=False)
class Staged:
    """A leaf in the route's memory. Write it only while nothing is uploading or streaming it."""

    host: HostArray
    handle: Any = None  # The same memory as `Route.prepare` takes it, on a route that can stream.


@jax.tree_util.register_static
@dataclass(eq=False)
class Executables:
    """Those of one trace. As a part of its results, they are found again by JAX's own cache."""

    by_placement: dict[object, Callable[..., PyTree]] = field(default_factory=dict)
    activation_bytes: int = 0  # That wait on the host, for each device.

    def bind(
        self, traced: Traced, operands: PyTree, admit: Admit
    ) -> Callable[[], Callable[[], PyTree]]:
        """Lowers now, under this thread's settings. The result compiles, and returns the call."""
        key = tuple(getattr(x, "sharding", None) for x in jax.tree.leaves(operands))
        lowered = None if key in self.by_placement else traced.lower()

        def compiled() -> Callable[[], PyTree]:
            if lowered is not None:
                admit(program := lowered.compile(), self.activation_bytes)
                internals.accept_packed_arguments(program)
                self.by_placement[key] = program
            return functools.partial(self.by_placement[key], *operands)

        return compiled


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


class Route(abc.ABC):
    """Leaves are numbered as in `model.arrays`. One thread at a time calls these methods."""

    name: ClassVar[str]
    admit: Admit = staticmethod(lambda *_: None)

    @abc.abstractmethod
    def stage(self, partition: Partition, dtype: DTypeLike) -> Staged:
        """Zeroed memory to upload from."""

    @abc.abstractmethod
    def upload(self, buffers: Sequence[Staged]) -> list[jax.Array]:
        """The trained leaves as the devices compute with them. The copies may be under way."""

    @abc.abstractmethod
    def transport(self, is_step: bool) -> Transport:
        """Traced: the transport for one program, which is the step or an evaluator."""

    def unpinned(self, plane: HostArray) -> contextlib.AbstractContextManager[None]:
        """Around a change of which of a plane's memory is in use."""
        return contextlib.nullcontext()

    def result_sharding(self, leaf: int) -> jax.NamedSharding | None:
        """The sharding with which the step returns what the transport made of a gradient."""
        return None

    def prepare(self, jitted: Wrapped, *operands: PyTree) -> Launch:
        """A call of a program that takes the weights first, and returns results and a receipt."""
        traced = jitted.trace(*operands)
        compiled = traced.out_info[1].bind(traced, operands, self.admit)
        return lambda: jax.block_until_ready(compiled()())[0]

    def expect(self, buffer: GradientBuffer | None) -> None:  # noqa: B027
        """Called before each step is launched, with the place for its gradients."""

    @abc.abstractmethod
    def receive(self, results: Sequence[jax.Array]) -> Gradients:
        """The gradients of a finished step. They stay valid for as long as they are referred to."""

    @property
    def bytes_sent(self) -> int:
        """By each device in the step that was traced last, besides the step's results."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Gives back what it holds. Staged memory stays readable."""


class JaxRoute(Route, Transport):
    """A route on which JAX makes the copies, and each step's gradients are new arrays.

    It keeps nothing for a program, so it is its own transport.
    """

    def __init__(self, partitions: Sequence[Partition]) -> None:
        self.partitions = partitions  # Of the trained leaves.

    @abc.abstractmethod
    def to_host(self, leaf: int, pieces: jax.Array, layer: jax.Array | None) -> jax.Array:
        """Traced: sends a scattered gradient, or that layer. The step must return the result."""

    @abc.abstractmethod
    def upload_leaf(self, staged: Staged, partition: Partition) -> jax.Array:
        """Starts the copy of each device's piece."""

    def upload(self, buffers: Sequence[Staged]) -> list[jax.Array]:
        pairs = zip(buffers, self.partitions, strict=True)
        return [spread(self.upload_leaf(staged, own), own) for staged, own in pairs]

    def transport(self, is_step: bool) -> Transport:
        return self

    def moves_layers(self, partition: Partition, axis: int) -> bool:
        return axis == 0 and not partition.splits_layers

    def fetch(self, weight: Streamed) -> jax.Array:
        pieces = jax.device_put(weight.handle, jax.memory.Space.Device)
        return weight.partition.gather(pieces.astype(weight.dtype))

    def send(self, leaf: int, partition: Partition, grad: jax.Array) -> jax.Array:
        return self.to_host(leaf, partition.scatter(grad), None)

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
        return Executables()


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
    return (
        pieces if partition.mesh.size == 1 else _all_gather(partition)(pieces).block_until_ready()
    )


@functools.lru_cache(maxsize=1024)
def _all_gather(partition: Partition) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(partition.gather, out_shardings=partition.device_sharding)


def by_device(array: jax.Array) -> dict[Device, jax.Array]:
    # Not `addressable_shards`: its cache forms a cycle, which would put off freeing the array.
    shards = map(array.addressable_data, range(len(array.sharding.addressable_devices)))
    return {next(iter(shard.devices())): shard for shard in shards}
