"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) on packed rows, a chunk at a time.

Each head remembers a matrix S from keys to values. A token with the decay a and the strength b does

    u = b (v - a k S),    S = a S + k' u,    output = q S.

Within a chunk, each u depends on the earlier ones through a triangular system, and all else is
matrix products. Only the state between chunks is kept for backward, so memory is linear in the
row's length. An example's first token has a decay of zero, which starts the state afresh.

In the einsums, b is the row, h the key head, g a value head of its group, i and j the positions
within a chunk, and k and v the features of keys and values.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 64  # A power of two.

Arrays: TypeAlias = tuple[jax.Array, ...]


@jax.checkpoint
def convolve(x: jax.Array, weight: jax.Array, first: jax.Array) -> jax.Array:
    """SiLU of a causal convolution of each channel, which reaches back to `first` at most.

    Takes [rows, length, channels], [channels, 1, width] and [rows, length].
    """
    length, total = x.shape[1], jnp.zeros_like(x, jnp.float32)
    for lag in range(weight.shape[-1]):
        earlier = jnp.pad(x, [(0, 0), (lag, 0), (0, 0)])[:, :length]
        is_visible = (jnp.arange(length) - lag >= first)[..., None]
        total += jnp.where(is_visible, earlier, 0) * weight[:, 0, -1 - lag].astype(jnp.float32)
    return jax.nn.silu(total).astype(x.dtype)


def mix(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    strength: jax.Array,
    first: jax.Array,
) -> jax.Array:
    """The outputs, in the shape and dtype of `value`.

    Args:
        query, key: [rows, length, key heads, features]. They are normalized here.
        value: [rows, length, value heads, features].
        log_decay, strength: [rows, length, value heads], in float32.
        first: [rows, length]. Where each token's example starts.
    """
    rows, length, heads, features = key.shape
    count = -(-length // CHUNK)

    def chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, count * CHUNK - length), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(rows, count, CHUNK, *x.shape[2:]), 1, 0)

    grouped = [
        x.reshape(rows, length, heads, -1, *x.shape[3:]) for x in (value, log_decay, strength)
    ]
    starts = chunks(first) - CHUNK * jnp.arange(count)[:, None, None]
    state = jnp.zeros((rows, heads, grouped[0].shape[3], features, value.shape[-1]), jnp.float32)
    step = jax.checkpoint(_chunk, prevent_cse=False)
    _, out = jax.lax.scan(step, state, (*map(chunks, (query, key, *grouped)), starts))
    return jnp.moveaxis(out, 0, 1).reshape(rows, -1, *value.shape[2:])[:, :length]


def _chunk(state: jax.Array, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    query, key, value, log_decay, strength, start = inputs
    query, key = _unit(query) * key.shape[-1] ** -0.5, _unit(key)
    log_decay, strength = (jnp.einsum("bihg->bhgi", x) for x in (log_decay, strength))
    start, below = start[:, None, None, :, None], np.tri(CHUNK, k=-1, dtype=bool)

    # What is left at i of token j, and of the state before the chunk. A difference of two running
    # sums would lose a slow decay's digits to a fast one before it.
    terms, upto = jnp.where(below, log_decay[..., None], 0), np.tri(CHUNK, dtype=np.float32)
    between = jnp.matmul(upto, terms, precision="highest")
    kept = jnp.where((upto > 0) & (np.arange(CHUNK) >= start), jnp.exp(between), 0)
    carried = jnp.where(start < 0, jnp.exp(between[..., :1] + log_decay[..., :1, None]), 0)

    recall = lambda x: carried * jnp.einsum("bihk,bhgkv->bhgiv", x, state)
    overlap = lambda x: kept * jnp.einsum("bihk,bjhk->bhij", x, key)[:, :, None]
    wanted = strength[..., None] * (jnp.einsum("bihgv->bhgiv", value) - recall(key))
    written = _inverse(jnp.where(below, strength[..., None] * overlap(key), 0)) @ wanted
    out = recall(query) + overlap(query) @ written
    added = jnp.einsum("bjhk,bhgjv->bhgkv", key, kept[..., -1, :, None] * written)
    return carried[..., -1:, :] * state + added, jnp.einsum("bhgiv->bihgv", out).astype(value.dtype)


def _unit(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle, by doubling the blocks on the diagonal.

    That takes only matrix products and, unlike a power series, has no large terms that cancel.
    """
    index, sizes = np.arange(CHUNK), 2 ** np.arange(CHUNK.bit_length() - 1)
    joins = (index[:, None] ^ index) // sizes[:, None, None] == 1  # What links two such blocks.
    double = lambda x, join: (x - x @ jnp.where(join, lower, 0) @ x, None)
    pairs = jnp.eye(CHUNK, dtype=jnp.float32) - jnp.where(joins[0], lower, 0)
    return jax.lax.scan(double, pairs, joins[1:])[0]


_inverse.defjvps(lambda change, inverse, _: -inverse @ change @ inverse)
