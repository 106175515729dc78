"""Causal attention, one block of scores at a time, as in FlashAttention (Dao et al., 2022).

Neither pass visits a block that no query can see: one above the diagonal, one outside the window,
or one that belongs to earlier examples. So that each row skips its own, a device's rows are joined
end to end. Several devices go in step, and skip what all of them can.

In the einsums, b is the device, h the key and value head, g a query head of its group, q and k the
positions within a block, and d the feature.
"""

import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload.llm.network import tiles

BLOCK = 512  # Large enough that a GPU spends its time on the products, not on the loops.
HIDDEN = -1e30  # Finite, so that a query that sees nothing in a block yields no NaN.

Arrays: TypeAlias = tuple[jax.Array, ...]
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    first: jax.Array,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Takes [rows, length, heads, features]. Query t of row b sees the keys `first[b, t]` to t.

    A head's sink is one more score in each of its softmaxes, which has no value.
    """
    rows, length, heads, features = query.shape
    devices = math.gcd(rows, tiles.data_devices())
    count = -(-length // BLOCK)
    size = -(-length // (8 * count)) * 8  # Tensor cores want multiples of 8.

    def blocks(x: jax.Array, mode: str = "constant") -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)], mode)
        return x.reshape(devices, -1, size, *x.shape[2:])

    grouped = query.reshape(rows, length, key.shape[2], -1, features)
    offsets = np.arange(rows, dtype=np.int32)[:, None] % (rows // devices) * count * size
    first = jnp.minimum(first, jnp.arange(length, dtype=first.dtype)) + offsets
    out = _attend(
        jnp.einsum("bnqhgd->nbhgqd", blocks(grouped)),
        jnp.einsum("bnkhd->nbhkd", blocks(key)),
        jnp.einsum("bnkhd->nbhkd", blocks(value)),
        jnp.einsum("bnq->nbq", blocks(first, "edge")),
        None if sinks is None else sinks.astype(jnp.float32).reshape(key.shape[2], -1, 1),
    )
    return jnp.einsum("nbhgqd->bnqhgd", out).reshape(rows, -1, heads, features)[:, :length]


def _scores(
    query: jax.Array, key: jax.Array, first: jax.Array, i: jax.Array, j: jax.Array
) -> jax.Array:
    """Of query block i against key block j, in float32."""
    size = key.shape[2]
    query_index, key_index = i * size + jnp.arange(size)[:, None], j * size + jnp.arange(size)
    visible = (first[..., None] <= key_index) & (key_index <= query_index)
    scores = _product("bhgqd,bhkd->bhgqk", query, key) * query.shape[-1] ** -0.5
    return jnp.where(visible[:, None, None], scores, HIDDEN)


def _key_ranges(first: jax.Array) -> Arrays:
    """For each block of queries, the first and the last block of keys that it sees."""
    count, _, size = first.shape
    return first.min((1, 2)) // size, jnp.arange(count, dtype=first.dtype)


def _zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, jnp.float32)


@jax.custom_vjp
def _attend(*operands: Any) -> jax.Array:
    return _forward(*operands)[0]


def _forward(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    firsts: jax.Array,
    sinks: jax.Array | None,
) -> tuple[jax.Array, Any]:
    def query_block(block: Arrays) -> Arrays:
        query, first, start, i = block

        def key_block(j: jax.Array, running: Arrays) -> Arrays:
            out, total, peak = running
            scores = _scores(query, keys[j], first, i, j)
            new_peak = jnp.maximum(peak, scores.max(-1))
            weights, fade = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
            added = _product("bhgqk,bhkd->bhgqd", weights.astype(values.dtype), values[j])
            return out * fade[..., None] + added, total * fade + weights.sum(-1), new_peak

        nothing = _zeros(query[..., 0])
        running = (_zeros(query), nothing, nothing + HIDDEN)
        if sinks is not None:
            running = (_zeros(query), nothing + 1, nothing + sinks)
        out, total, peak = jax.lax.fori_loop(start, i + 1, key_block, running)
        return (out / total[..., None]).astype(query.dtype), peak + jnp.log(total)

    outs, log_totals = jax.lax.map(query_block, (queries, firsts, *_key_ranges(firsts)))
    return outs, (queries, keys, values, firsts, sinks, outs, log_totals)


def _backward(saved: Any, d_outs: jax.Array) -> tuple[jax.Array | None, ...]:
    queries, keys, values, firsts, sinks, outs, log_totals = saved
    dtype = queries.dtype

    def query_block(sums: Arrays, block: Arrays) -> tuple[Arrays, Arrays]:
        query, first, out, log_total, d_out, start, i = block
        mean = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)

        def key_block(j: jax.Array, running: Arrays) -> Arrays:
            d_query, d_keys, d_values = running
            weights = jnp.exp(_scores(query, keys[j], first, i, j) - log_total[..., None])
            d_weights = _product("bhgqd,bhkd->bhgqk", d_out, values[j])
            d_scores = (weights * (d_weights - mean) * query.shape[-1] ** -0.5).astype(dtype)
            d_key = _product("bhgqk,bhgqd->bhkd", d_scores, query)
            d_value = _product("bhgqk,bhgqd->bhkd", weights.astype(dtype), d_out)
            return (
                d_query + _product("bhgqk,bhkd->bhgqd", d_scores, keys[j]),
                jax.lax.dynamic_update_index_in_dim(d_keys, d_keys[j] + d_key, j, 0),
                jax.lax.dynamic_update_index_in_dim(d_values, d_values[j] + d_value, j, 0),
            )

        d_query, *rest = jax.lax.fori_loop(start, i + 1, key_block, (_zeros(query), *sums))
        return tuple(rest), (d_query.astype(dtype), mean[..., 0])

    blocks = (queries, firsts, outs, log_totals, d_outs, *_key_ranges(firsts))
    sums: Arrays = (_zeros(keys), _zeros(values))
    (d_keys, d_values), (d_queries, means) = jax.lax.scan(query_block, sums, blocks)
    d_sinks = None
    if sinks is not None:
        d_sinks = -(jnp.exp(sinks - log_totals) * means).sum((0, 1, 4))[..., None]
    return d_queries, d_keys.astype(keys.dtype), d_values.astype(values.dtype), None, d_sinks


_attend.defvjp(_forward, _backward)
