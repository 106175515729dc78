"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) on packed rows, in chunks.

Each head remembers a matrix S from keys to values. A token with the decay a and the strength b does

    u = b (v - a k S),    S = a S + k' u,    output = q S.

Within a chunk, each u depends on the earlier ones through a triangular system. That, and all else
but the state's way from chunk to chunk, is done for a whole span of chunks at once. A long row goes
span by span. An example's first token has a decay of zero, which starts the state afresh.

Products take the dtype of the values, and sum in float32. In the einsums, b is the row, h the head,
n the chunk, i and j the positions within it, and k and v the features of keys and values.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload.llm.triton_kernels import launching, recurrence

CHUNK = 64  # A power of two.
SPAN_TOKENS = 8192  # Of all rows together. The temporaries of a span grow with it.

Arrays: TypeAlias = tuple[jax.Array, ...]


class Parts(NamedTuple):
    """What has a kernel of its own."""

    inverse: Callable[[jax.Array], jax.Array]
    recur: Callable[..., Arrays]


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
    return jax.nn.silu(_gradient_stored_in(x.dtype, total)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gradient_stored_in(dtype: np.dtype, x: jax.Array) -> jax.Array:
    """The identity. Every lag reads its gradient, for which XLA would store `x` in float32."""
    return x


_gradient_stored_in.defvjp(
    lambda dtype, x: (x, None),
    lambda dtype, _, d_x: (jax.lax.optimization_barrier(d_x.astype(dtype)).astype(d_x.dtype),),
)


def mix(
    parts: Parts,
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
    (rows, length, heads, _), features = value.shape, key.shape[-1]
    spans = -(-length // max(SPAN_TOKENS // rows, CHUNK))
    chunks = -(-length // (spans * CHUNK))

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, spans * chunks * CHUNK - length), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(rows, spans, chunks, CHUNK, *x.shape[2:]), 1, 0)

    starts = first - jnp.arange(length) // CHUNK * CHUNK
    inputs = tuple(map(cut, (query, key, value, log_decay, strength, starts)))
    state = jnp.zeros((rows, heads, features, value.shape[-1]), jnp.float32)
    span = functools.partial(_span, parts)
    if spans == 1:
        out = span(state, tuple(x[0] for x in inputs))[1][None]
    else:
        _, out = jax.lax.scan(jax.checkpoint(span, prevent_cse=False), state, inputs)
    return jnp.moveaxis(out, 0, 1).reshape(rows, -1, *value.shape[2:])[:, :length]


def _span(parts: Parts, state: jax.Array, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    *by_token, start = inputs
    query, key, value, log_decay, strength = (jnp.moveaxis(x, 3, 1) for x in by_token)
    dtype, group = value.dtype, value.shape[1] // key.shape[1]
    each = lambda x: jnp.repeat(x, group, 1)  # A key head serves a group of value heads.
    query, key = (_unit(query) * key.shape[-1] ** -0.5).astype(dtype), _unit(key).astype(dtype)
    kept, carried = _decays(log_decay, start[:, None, :, :, None])
    overlap = lambda x: kept * each(jnp.einsum("bhnik,bhnjk->bhnij", x, key))

    lower = jnp.where(np.tri(CHUNK, k=-1, dtype=bool), strength[..., None] * overlap(key), 0)
    solver = (_inverted(parts.inverse, lower) * strength[..., None, :]).astype(dtype)
    given = solver @ value
    reader = solver @ (-carried[..., None] * each(key)).astype(dtype)
    writer = (kept[..., -1, :, None] * each(key)).astype(dtype)
    state, states, written = parts.recur(state, given, reader, writer, carried[..., -1])

    recalled = (carried[..., None] * each(query)).astype(dtype) @ states
    out = recalled + overlap(query).astype(dtype) @ written
    return state, jnp.moveaxis(out, 1, 3)


def _decays(log_decay: jax.Array, start: jax.Array) -> Arrays:
    """What is left at i of token j, and of the state before the chunk."""
    # A difference of two running sums would lose a slow decay's digits to a fast one before it. So
    # each is split in two: its multiples of 2^-8 add up exactly, and the rest are all small.
    coarse = jax.lax.stop_gradient(jnp.round(jnp.maximum(log_decay, -128) * 256) / 256)
    fine = jnp.maximum(log_decay, -128) - coarse
    coarse, fine = (jnp.cumsum(x, -1) for x in (coarse, fine))
    between = sum(x[..., :, None] - x[..., None, :] for x in (coarse, fine))
    is_seen = np.tri(CHUNK, dtype=bool) & (np.arange(CHUNK) >= start)
    kept = jnp.exp(jnp.where(is_seen, between, -jnp.inf))
    return kept, jnp.where(start[..., 0] < 0, jnp.exp(coarse + fine), 0)


def _unit(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverted(invert: Callable[[jax.Array], jax.Array], lower: jax.Array) -> jax.Array:
    return invert(lower)


@_inverted.defjvp
def _inverted_jvp(
    invert: Callable[[jax.Array], jax.Array], lower: Arrays, change: Arrays
) -> tuple[jax.Array, jax.Array]:
    result = _inverted(invert, *lower)
    return result, -result @ change[0] @ result


def inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle, by doubling the blocks on the diagonal.

    That takes only matrix products and, unlike a power series, has no large terms that cancel.
    """
    index, sizes = np.arange(CHUNK), 2 ** np.arange(CHUNK.bit_length() - 1)
    joins = (index[:, None] ^ index) // sizes[:, None, None] == 1  # What links two such blocks.
    double = lambda x, join: (x - x @ jnp.where(join, lower, 0) @ x, None)
    pairs = jnp.eye(CHUNK, dtype=jnp.float32) - jnp.where(joins[0], lower, 0)
    return jax.lax.scan(double, pairs, joins[1:])[0]


def recur(
    state: jax.Array, given: jax.Array, reader: jax.Array, writer: jax.Array, fade: jax.Array
) -> Arrays:
    """For each chunk in turn: `written = given + reader S`, and `S = fade S + writer' written`.

    Returns the last state, the one before each chunk, and what each has written. The chunks lie
    along the third axis. The running state stays in float32.
    """
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def chunk(state: jax.Array, inputs: Arrays) -> tuple[jax.Array, Arrays]:
        given, reader, writer, fade = inputs
        before = state.astype(given.dtype)
        written = (given + product("bhik,bhkv->bhiv", reader, before)).astype(given.dtype)
        state = fade[..., None, None] * state + product("bhik,bhiv->bhkv", writer, written)
        return state, (before, written)

    inputs = tuple(jnp.moveaxis(x, 2, 0) for x in (given, reader, writer, fade))
    state, results = jax.lax.scan(chunk, state, inputs)
    return state, *(jnp.moveaxis(x, 0, 2) for x in results)


def _fused(query: jax.Array, key: jax.Array, *others: jax.Array) -> jax.Array:
    whole = functools.partial(mix, Parts(recurrence.inverse, recurrence.recur))
    return launching.on_each_device(whole, len(key), key.shape[2])(query, key, *others)


IMPLEMENTATIONS: dict[str, Callable[..., jax.Array]] = {
    "fused": _fused,
    "plain": functools.partial(mix, Parts(inverse, recur)),
}
