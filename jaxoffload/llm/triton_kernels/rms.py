"""The RMS norm, as one kernel for forward and one for backward."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload.llm.triton_kernels import launching
from jaxoffload.llm.triton_kernels.launching import Variant

MOST_FEATURES = 16384  # A block holds a whole vector in its registers.
ELEMENTS = 4096  # That a block takes in a step, if the vectors are shorter.
THREAD_ELEMENTS = 16
STEPS = 16  # Of a block. It reads the scale once, and leaves one part of the scale's gradient.


def obstacle(features: int, dtype: np.dtype) -> str | None:
    """Why it cannot be used, on any card."""
    if features > MOST_FEATURES:
        return f"it takes up to {MOST_FEATURES} features, not {features}"
    return launching.obstacle(dtype)


def normalize(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    """Along the last axis of [rows, length, ...], in float32."""
    by_head = x.reshape(*x.shape[:2], -1, x.shape[-1])
    whole = lambda x, scale: _normalize(epsilon, x, scale)
    split = launching.on_each_device(whole, len(x), by_head.shape[2])
    return split(by_head, scale.astype(jnp.float32)).reshape(x.shape)


def _variant(function: str, epsilon: float, x: jax.Array) -> tuple[Variant, int, jax.Array]:
    """With its blocks, and the count of vectors as an operand."""
    count, features = math.prod(x.shape[:-1]), x.shape[-1]
    padded = launching.block_for(features)
    rows = max(ELEMENTS // padded, 1)
    constants = {"EPSILON": epsilon, "FEATURES": features, "PADDED": padded}
    constants |= {"ROWS": rows, "STEPS": STEPS}
    warps = min(rows * padded // (32 * THREAD_ELEMENTS), 16)
    kernel = Variant("rms_source", function, warps, 1, tuple(constants.items()))
    return kernel, -(-count // (rows * STEPS)), jnp.array([count], jnp.int32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(epsilon: float, x: jax.Array, scale: jax.Array) -> jax.Array:
    kernel, blocks, count = _variant("norm_forward", epsilon, x)
    return launching.call(kernel, [blocks], [x, scale, count], [x])[0]


def _backward(
    epsilon: float, saved: tuple[jax.Array, ...], d_y: jax.Array
) -> tuple[jax.Array, ...]:
    x, scale = saved
    kernel, blocks, count = _variant("norm_backward", epsilon, x)
    parts = jax.ShapeDtypeStruct((blocks, len(scale)), jnp.float32)
    d_x, d_scales = launching.call(kernel, [blocks], [x, scale, count, d_y], [x, parts])
    return d_x, d_scales.sum(0)


_normalize.defvjp(lambda epsilon, *operands: (_normalize(epsilon, *operands), operands), _backward)
