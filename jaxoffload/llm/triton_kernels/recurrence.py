"""The delta net's inverse and its recurrence, each as one launch for all chunks."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload.llm.triton_kernels import launching
from jaxoffload.llm.triton_kernels.launching import Variant

Arrays: TypeAlias = tuple[jax.Array, ...]

MOST_FEATURES = 128  # Of a key. A block holds so many rows of the state.
BLOCK = 32  # Of the values' features. So 2 rows of 32 heads give each of 128 processors two blocks.

_product = lambda *x: jnp.einsum(*x, preferred_element_type=jnp.float32).astype(x[1].dtype)


def obstacle(features: int, dtype: np.dtype) -> str | None:
    """Why they cannot be used, on any card."""
    if features > MOST_FEATURES:
        return f"it takes keys of up to {MOST_FEATURES} features, not {features}"
    return launching.obstacle(dtype)


def inverse(lower: jax.Array) -> jax.Array:
    """As `delta_net.inverse`."""
    size = lower.shape[-1]
    constants = ("CHUNK", size), ("LEVELS", size.bit_length() - 1)
    kernel = Variant("recurrence_source", "delta_inverse", 4, 1, constants)
    return launching.call(kernel, [math.prod(lower.shape[:-2])], [lower], [lower])[0]


@jax.custom_vjp
def recur(
    state: jax.Array, given: jax.Array, reader: jax.Array, writer: jax.Array, fade: jax.Array
) -> Arrays:
    """As `delta_net.recur`."""
    return _launch(state, given, reader, writer, fade, None)


def _launch(
    state: jax.Array,
    given: jax.Array,
    reader: jax.Array,
    writer: jax.Array,
    fade: jax.Array,
    gains: jax.Array | None,
) -> Arrays:
    (*heads, chunks, size, keys), values = reader.shape, given.shape[-1]
    constants = {"CHUNK": size, "KEYS": keys, "VALUES": values, "PADDED": launching.block_for(keys)}
    constants |= {"BLOCK": BLOCK, "IS_BACKWARD": gains is not None}
    kernel = Variant("recurrence_source", "delta_recurrence", 4, 2, tuple(constants.items()))
    count = jnp.array([chunks], jnp.int32)
    operands = state, given, reader, writer, fade, given if gains is None else gains, count
    states = jax.ShapeDtypeStruct((*heads, chunks, keys, values), given.dtype)
    grid = math.prod(heads), -(-values // BLOCK)
    return tuple(launching.call(kernel, grid, operands, [state, states, given]))


def _forward(*operands: jax.Array) -> tuple[Arrays, Arrays]:
    results = recur(*operands)
    return results, (*operands[2:], *results[1:])


def _backward(saved: Arrays, cotangents: Arrays) -> Arrays:
    reader, writer, fade, states, results = saved
    d_last, d_states, d_results = cotangents
    d_first, d_afters, d_given = _launch(d_last, d_results, writer, reader, fade, d_states)
    d_reader = _product("...iv,...kv->...ik", d_given, states)
    d_writer = _product("...iv,...kv->...ik", results, d_afters)
    d_fade = jnp.sum(states.astype(jnp.float32) * d_afters, (-2, -1))
    return d_first, d_given, d_reader, d_writer, d_fade


recur.defvjp(_forward, _backward)
