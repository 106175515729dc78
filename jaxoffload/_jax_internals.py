"""Everything that reaches past JAX's public interface."""

import functools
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


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # jax 0.10
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def coordination_client() -> Any:
    """The key-value store and barriers of `jax.distributed`."""
    from jax._src.distributed import global_state

    return global_state.client
