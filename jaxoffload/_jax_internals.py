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

    def cut_copyably(array: jax.Array, *indices: Any) -> list[Any]:
        shards = cut(array, *indices)
        if (array.sharding.memory_kind, array.device.platform) == ("pinned_host", "cpu"):
            return [np.array(shard) for shard in shards]
        return shards

    ArrayImpl._multi_slice = cut_copyably  # type: ignore[attr-defined]
