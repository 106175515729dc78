"""The default route: JAX copies to and from pinned memory, and the kernel works right there."""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxoffload._compat.xla_gpu import jit_for
from jaxoffload._types import Device
from jaxoffload.device.route import Gradients, JaxRoute, Staged, by_device
from jaxoffload.kernel.pages import private_zeros
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.partition import Partition


class PinnedRoute(JaxRoute):
    """Its memory comes from XLA's pinned pool, and each step's gradients are new arrays there."""

    name: ClassVar[str] = "pinned"
    uses_pool: ClassVar[bool] = True

    def to_host(self, leaf: int, pieces: jax.Array, layer: jax.Array | None) -> jax.Array:
        return jax.device_put(pieces, jax.memory.Space.Host)

    def result_sharding(self, leaf: int) -> jax.NamedSharding:
        return self.partitions[leaf].host_sharding("pinned_host")

    def receive(self, results: Sequence[jax.Array]) -> Gradients:
        return Gradients(list(map(_view, results, self.partitions)))

    def stage(self, partition: Partition, dtype: DTypeLike) -> Staged:
        pinned = jax.make_array_from_callback(
            partition.host_shape,
            partition.host_sharding("pinned_host"),
            lambda _: private_zeros(partition.piece_shape, dtype),
        )
        return Staged(_view(pinned, partition), pinned)

    def upload_leaf(self, staged: Staged, partition: Partition) -> jax.Array:
        return jax.device_put(staged.handle, partition.host_sharding("device"), may_alias=False)


def self_test(device: Device) -> None:
    """Raises unless the route works. JAX does not promise that pinned arrays can be written."""
    partition = Partition((3, 256), jax.sharding.Mesh(np.array([device]), ("data",)), jax.P())
    route = PinnedRoute([partition], np.float32)
    staged = route.stage(partition, np.float32)
    written = np.arange(partition.size, dtype=np.float32).reshape(partition.shape)
    staged.host.assign(written)
    uploaded = route.upload_leaf(staged, partition).block_until_ready()
    staged.host.assign(-written)  # Must not reach what was uploaded.

    (received,) = route.receive([_send_double(partition, device.platform)(uploaded)]).grads
    if not np.array_equal(received.pieces[0], 2 * written):
        raise RuntimeError("values written to pinned memory did not come back from the device")


@functools.cache
def _send_double(partition: Partition, platform: str) -> Callable[[jax.Array], jax.Array]:
    """Sends the last layer first, as a backward pass does."""
    route, numbers = PinnedRoute([partition], np.float32), np.arange(partition.shape[0])
    send = lambda _, layer: (None, route.to_host(0, 2 * layer[1], layer[0]))
    backward = lambda layers: jax.lax.scan(send, None, (numbers, layers), reverse=True)[1]
    return jit_for(platform)(backward, out_shardings=route.result_sharding(0))


class _Memory:
    """Lends a pinned buffer to NumPy, and keeps it alive for as long as any view is."""

    def __init__(self, shard: jax.Array) -> None:
        self.shard = shard
        self.__array_interface__ = {
            "version": 3,
            "shape": (shard.nbytes,),
            "typestr": "|u1",
            "data": (shard.unsafe_buffer_pointer(), False),
        }


def _view(array: jax.Array, partition: Partition) -> HostArray:
    if array.sharding.memory_kind != "pinned_host":
        raise RuntimeError(f"asked for pinned memory, but got {array.sharding.memory_kind} memory")
    array.block_until_ready()  # The pointer does not wait for the data.
    shards = by_device(array)

    def piece(shard: jax.Array) -> np.ndarray:
        if shard.size == 0:
            return np.zeros(shard.shape, shard.dtype)
        return np.asarray(_Memory(shard)).view(shard.dtype).reshape(shard.shape)

    return HostArray([piece(shards[device]) for device in partition.mesh.local_devices], partition)
