"""Fused attention: one kernel for forward and two for backward, with no mask and no transpose."""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload.llm.triton_kernels import launching
from jaxoffload.llm.triton_kernels.launching import Variant

Arrays: TypeAlias = tuple[jax.Array, ...]

FORWARD = "attention_forward"
BACKWARD_QUERIES, BACKWARD_KEYS = "attention_backward_queries", "attention_backward_keys"


class Blocks(NamedTuple):
    """How many queries and keys meet at a time, and what a block of threads has for that."""

    queries: int
    keys: int
    warps: int
    stages: int


# By the widest head that they serve. They start from FlashAttention-2's for cards with 99 KiB of
# shared memory, and are cut down until `python -m benchmarks.registers` finds hardly a spill.
BLOCKS = {
    FORWARD: {
        64: Blocks(128, 64, 8, 3),
        128: Blocks(128, 32, 8, 3),
        256: Blocks(64, 32, 4, 2),
        512: Blocks(32, 16, 4, 2),
    },
    BACKWARD_QUERIES: {
        64: Blocks(128, 32, 8, 3),
        128: Blocks(64, 32, 4, 2),
        256: Blocks(32, 32, 4, 2),
        512: Blocks(16, 16, 4, 2),
    },
    BACKWARD_KEYS: {
        64: Blocks(32, 128, 8, 3),
        128: Blocks(64, 64, 8, 2),
        256: Blocks(32, 32, 4, 2),
        512: Blocks(16, 16, 4, 2),
    },
}
MOST_FEATURES = max(BLOCKS[FORWARD])
NO_SINK = -1e30


def obstacle(features: int, dtype: np.dtype) -> str | None:
    """Why it cannot be used, on any card."""
    if features > MOST_FEATURES:
        return f"it takes heads of up to {MOST_FEATURES} features, not {features}"
    return launching.obstacle(dtype)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    first: jax.Array,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """As `blockwise.attend`. Along a row, `first` must not fall."""
    rows, length, heads, _ = query.shape
    first = jnp.minimum(first, jnp.arange(length, dtype=first.dtype)).astype(jnp.int32)
    in_base_2 = NO_SINK if sinks is None else sinks.astype(jnp.float32) / math.log(2)
    sinks = jnp.full((rows, 1, heads), in_base_2, jnp.float32)  # So a mesh splits them like heads.
    return launching.on_each_device(_attend, rows, key.shape[2])(query, key, value, first, sinks)


def variant(function: str, heads: int, kv_heads: int, features: int) -> tuple[Variant, Blocks]:
    padded = launching.block_for(features)
    blocks = BLOCKS[function][max(padded, min(BLOCKS[function]))]
    constants = {"HEADS": heads, "KV_HEADS": kv_heads, "FEATURES": features, "PADDED": padded}
    constants |= {"QUERIES": blocks.queries, "KEYS": blocks.keys}
    return Variant("flash_source", function, *blocks[2:], tuple(constants.items())), blocks


@jax.custom_vjp
def _attend(*operands: jax.Array) -> jax.Array:
    return _forward(*operands)[0]


def _forward(
    query: jax.Array, key: jax.Array, value: jax.Array, first: jax.Array, sinks: jax.Array
) -> tuple[jax.Array, Arrays]:
    rows, length, heads, features = query.shape
    kernel, blocks = variant(FORWARD, heads, key.shape[2], features)
    operands = query, key, value, first, jnp.array([length], jnp.int32)
    kept = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    grid = -(-length // blocks.queries), heads, rows
    out, log_totals = launching.call(kernel, grid, [*operands, sinks], [query, kept])
    return out, (*operands, out, log_totals, sinks)


def _backward(saved: Arrays, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    query, key, value, first, *_, log_totals, sinks = saved
    (rows, length, heads, features), kv_heads = query.shape, key.shape[2]

    kernel, blocks = variant(BACKWARD_QUERIES, heads, kv_heads, features)
    grid = -(-length // blocks.queries), heads, rows
    d_query, means = launching.call(kernel, grid, [*saved[:-1], d_out], [query, log_totals])

    kernel, blocks = variant(BACKWARD_KEYS, heads, kv_heads, features)
    bounds = jnp.arange(0, length, blocks.keys) + blocks.keys
    search = functools.partial(jnp.searchsorted, v=bounds, method="scan_unrolled")
    ends = jax.vmap(search)(first).astype(jnp.int32)  # Of the queries that see them.
    operands = *saved[:5], ends, log_totals, means, d_out
    d_key, d_value = launching.call(kernel, (len(bounds), kv_heads, rows), operands, [key, value])
    sunk = jnp.exp2(sinks.swapaxes(1, 2) - log_totals)  # Of each query's weights.
    d_sinks = -math.log(2) * (sunk * means).sum(-1)[:, None]
    return d_query, d_key, d_value, None, d_sinks


_attend.defvjp(_forward, _backward)
