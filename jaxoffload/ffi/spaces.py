"""Moving traced values between host and device memory."""

from collections.abc import Callable
from typing import Any

import jax

Space = jax.memory.Space


def is_on_host(x: Any) -> bool:
    return jax.typeof(x).memory_space == Space.Host


def to_space(x: Any, space: Any) -> jax.Array:
    source = jax.typeof(x).memory_space
    # Without `src`, JAX leaves a cotangent in the memory that the value was moved to.
    return x if source == space else jax.device_put(x, space, src=source)


def on_device(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn(x)`, computed on the device and returned to the memory that `x` is in."""
    return to_space(fn(to_space(x, Space.Device)), jax.typeof(x).memory_space)
