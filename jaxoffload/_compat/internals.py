"""Everything that reaches past JAX's public interface."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np


@functools.cache
def let_pinned_cpu_arrays_be_sharded() -> None:
    """Mends `device_put` from one CPU device's pinned memory to several devices.

    jax 0.12 cuts the shards with a compiled function, then refuses to copy results that were
    computed into pinned memory. Only JAXOFFLOAD_PINNED=1 puts moments there on the CPU backend.
    """
    if jax.__version_info__ < (0, 12):
        return
    from jax._src.array import ArrayImpl

    cut = ArrayImpl._multi_slice  # type: ignore[attr-defined]

    def cut_copyably(array: Any, *indices: Any) -> list[Any]:
        shards = cut(array, *indices)
        if (array.sharding.memory_kind, array.device.platform) == ("pinned_host", "cpu"):
            return [np.array(shard) for shard in shards]
        return shards

    ArrayImpl._multi_slice = cut_copyably  # type: ignore[attr-defined]


def callback_sharding(ctx: Any) -> Any:
    """The sharding that JAX gives its own callbacks when it lowers them."""
    from jax._src.callback import _callback_op_sharding

    return _callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)


def outside_any_trace() -> AbstractContextManager[None]:
    """Lets a signal handler compute, though it has interrupted the tracing of a function."""
    from jax._src.core import eval_context

    return eval_context()


def coordination_client() -> Any:
    """The key-value store and barriers of `jax.distributed`."""
    from jax._src.distributed import global_state

    return global_state.client


def lower_with_devices(primitive: Any) -> None:
    """Lets the primitive's lowering use `custom_partitioning`, which must know the devices."""
    from jax._src.dispatch import prim_requires_devices_during_lowering

    prim_requires_devices_during_lowering.add(primitive)


def compile_module(module: Any, devices: list[Any], flags: dict[str, Any]) -> Any:
    """Compiles StableHLO for devices that need not exist. Lowering for them drops memory kinds."""
    from jax._src import compiler
    from jax._src.lib import xla_client

    count = len(devices)
    options = compiler.get_compile_options(
        1, count, np.arange(count).reshape(1, count), env_options_overrides=dict(flags)
    )
    options.executable_build_options.use_spmd_partitioning = count > 1
    options.executable_build_options.use_shardy_partitioner = True
    return devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)
