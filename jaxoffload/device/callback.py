"""The portable route: host callbacks and copies to the CPU device, through pageable memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from numpy.typing import DTypeLike

from jaxoffload._compat import internals
from jaxoffload._types import PyTree
from jaxoffload.device.launch import Launch
from jaxoffload.device.route import GradientBuffer, Gradients, JaxRoute, Staged, by_device
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.partition import Partition

WHOLE_LEAF = -1


class CallbackRoute(JaxRoute):
    """Matrices leave by callback, during backward. Vectors are not worth a stop of their own."""

    name: ClassVar[str] = "callback"

    def __init__(self, partitions: Sequence[Partition], dtype: DTypeLike) -> None:
        super().__init__(partitions, dtype)
        self.arriving: list[HostArray] = []

    def to_host(self, leaf: int, pieces: jax.Array, layer: jax.Array | None) -> jax.Array:
        partition = self.partitions[leaf]
        if not _by_callback(partition):
            return pieces
        store = functools.partial(_store, self.arriving, leaf)
        which = jnp.int32(WHOLE_LEAF if layer is None else layer)
        if partition.mesh.size == 1:
            return deliver_p.bind(pieces, which, jnp.int32(0), store=store)

        axes = partition.mesh.axis_names
        spec = jax.P(*partition.host_spec[layer is not None :])

        @jax.shard_map(
            mesh=partition.mesh, in_specs=(spec, jax.P()), out_specs=jax.P(axes), check_vma=False
        )
        def deliver(piece: jax.Array, which: jax.Array) -> jax.Array:
            return deliver_p.bind(piece, which, jax.lax.axis_index(axes), store=store)

        return deliver(pieces, which)

    def result_sharding(self, leaf: int) -> jax.NamedSharding | None:
        partition = self.partitions[leaf]
        return None if _by_callback(partition) else partition.host_sharding()

    def run_step(self, launch: Launch, buffer: GradientBuffer | None) -> PyTree:
        self.arriving[:] = [HostArray.zeros(partition, self.dtype) for partition in self.partitions]
        return launch()

    def receive(self, results: Sequence[jax.Array]) -> Gradients:
        jax.block_until_ready(results)
        grads, self.arriving[:] = self.arriving[:], []
        for partition, result, grad in zip(self.partitions, results, grads, strict=True):
            if not _by_callback(partition):
                shards = by_device(result)
                for device, piece in zip(partition.mesh.local_devices, grad.pieces, strict=True):
                    piece[...] = jax.device_put(shards[device], jax.local_devices(backend="cpu")[0])
        return Gradients(grads)

    def stage(self, partition: Partition, dtype: DTypeLike) -> Staged:
        return Staged(HostArray.zeros(partition, dtype))

    def upload_leaf(self, staged: Staged, partition: Partition) -> jax.Array:
        return upload_pieces(staged.host.pieces, partition)


def upload_pieces(pieces: Sequence[np.ndarray], partition: Partition) -> jax.Array:
    shards = [
        # The CPU backend may share a NumPy buffer, even when told not to.
        jax.device_put(piece.copy() if device.platform == "cpu" else piece, device)
        for device, piece in zip(partition.mesh.local_devices, pieces, strict=True)
    ]
    return jax.make_array_from_single_device_arrays(
        partition.host_shape, partition.host_sharding(), shards
    )


def _by_callback(partition: Partition) -> bool:
    return len(partition.shape) > 1 and partition.size > 0


def _store(arriving: list[HostArray], leaf: int, grad: Any, layer: Any, position: Any) -> None:
    """Runs inside the step, where any JAX operation could deadlock."""
    target = arriving[leaf]
    assert target.partition is not None
    mesh = target.partition.mesh
    piece = target.pieces[mesh.local_devices.index(mesh.devices.flat[int(position)])]
    piece[... if layer == WHOLE_LEAF else int(layer)] = grad


def _receipt(like: Any) -> Any:
    return like.update(shape=(1,), sharding=like.sharding.update(spec=jax.P(None)))


# JAX's own callbacks pass their arguments through `device_put`, which needs a thread that the step
# itself may be holding. This one hands over plain NumPy views, and returns a receipt.
deliver_p = Primitive("jaxoffload_deliver")
deliver_p.def_abstract_eval(lambda grad, layer, position, store: _receipt(position))


def _lower_deliver(ctx: Any, *operands: Any, store: Callable) -> Any:
    def callback(*arrays: np.ndarray) -> tuple[np.ndarray]:
        store(*arrays)
        return (np.zeros(1, np.int32),)

    sharding = internals.callback_sharding(ctx)
    results, _, _ = mlir.emit_python_callback(
        ctx,
        callback,
        None,
        operands,
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=False,
        returns_token=False,
        sharding=sharding,
    )
    return results


mlir.register_lowering(deliver_p, _lower_deliver, cacheable=False)
