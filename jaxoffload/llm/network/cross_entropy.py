"""Cross-entropy from the last hidden states, without ever holding all the logits.

The chunks run over the vocabulary, not over the tokens. Each chunk of the head then gets its whole
gradient from one product that is summed in float32. So no float32 copy of the head is carried
through the loop, and with the batch split over devices each chunk is reduced only once.
Within a chunk, a large batch goes a tile of tokens at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxoffload._types import PyTree
from jaxoffload.llm.network import backward, tiles

CHUNK = 2048  # With fewer words, adding to the hidden states' gradient would outlast its product.

Arrays: TypeAlias = tuple[jax.Array, ...]
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def logits(hidden: jax.Array, head: jax.Array, cap: float | None) -> jax.Array:
    """`hidden @ head.T` in float32, squeezed smoothly to within `cap` if there is one."""
    products = _product("btw,vw->btv", hidden, head)
    return cap * jnp.tanh(products / cap) if cap else products


def mean(losses: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted mean of `per_token`'s results, or 0 if no weight is positive."""
    weights = weights.astype(jnp.float32)
    losses = jnp.where(weights > 0, losses * weights, 0)
    total = weights.sum()
    return losses.sum() / jnp.where(total > 0, total, 1)


def per_token(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, cap: float | None = None
) -> jax.Array:
    """In float32. NaN for a target outside the vocabulary."""
    return _per_token(cap, hidden, head, targets)


def tiling_for(rows: int, length: int, width: int) -> tiles.Tiling | None:
    """Larger tiles than a wide layer's, since backward cuts each out anew for every chunk."""
    return tiles.of_tokens(rows, length, max(width // 4, min(width, CHUNK // 2)))


def _over_chunks(
    step: Callable[[PyTree, jax.Array, jax.Array], tuple[PyTree, jax.Array | None]],
    carry: PyTree,
    head: jax.Array,
) -> tuple[PyTree, jax.Array | None]:
    """Scans `step(carry, chunk, token_ids)` over the head, and joins the rows that it returns."""
    start = (len(head) - 1) // CHUNK * CHUNK  # Of the last chunk, which may be shorter.
    carry, last = step(carry, head[start:], jnp.arange(start, len(head)))
    if start == 0:
        return carry, last

    def body(carry: PyTree, offset: jax.Array) -> tuple[PyTree, jax.Array | None]:
        chunk = jax.lax.dynamic_slice_in_dim(head, offset, CHUNK)
        return step(carry, chunk, offset + jnp.arange(CHUNK))

    carry, rows = jax.lax.scan(body, carry, jnp.arange(0, start, CHUNK))
    if rows is None or last is None:
        return carry, None
    return carry, jnp.concatenate([rows.reshape(start, -1), last])


def _forward(
    cap: float | None, hidden: jax.Array, head: jax.Array, targets: jax.Array
) -> tuple[jax.Array, Arrays]:
    def tile(head: jax.Array, hidden: jax.Array, targets: jax.Array) -> Arrays:
        def step(running: Arrays, chunk: jax.Array, ids: jax.Array) -> tuple[Arrays, None]:
            log_total, picked = running
            scores = logits(hidden, chunk, cap)
            picked += jnp.where(ids == targets[..., None], scores, 0).sum(-1)
            return (jnp.logaddexp(log_total, jax.nn.logsumexp(scores, -1)), picked), None

        zeros = jnp.zeros_like(targets, jnp.float32)
        return _over_chunks(step, (zeros - jnp.inf, zeros), head)[0]

    log_total, picked = tiles.apply(tile, tiling_for(*hidden.shape), head, hidden, targets)
    losses = jnp.where((targets >= 0) & (targets < len(head)), log_total - picked, jnp.nan)
    return losses, (hidden, head, targets, log_total)


def _backward(
    cap: float | None, wanted: PyTree, saved: Arrays, d_losses: jax.Array
) -> tuple[jax.Array | None, ...]:
    hidden, head, targets, log_total = saved
    tiling, is_trained = tiling_for(*hidden.shape), wanted[1]

    def tile(chunk: jax.Array, parts: Arrays, d_hidden: jax.Array, d_chunk: jax.Array) -> Any:
        hidden, places, log_total, d_losses = parts
        scores = logits(hidden, chunk, cap)
        is_target = jnp.arange(len(chunk)) == places[..., None]
        errors = jnp.exp(scores - log_total[..., None]) - is_target
        if cap:
            errors *= 1 - (scores / cap) ** 2
        d_logits = (errors * d_losses[..., None]).astype(hidden.dtype)
        if is_trained:
            d_chunk += _product("btv,btw->vw", d_logits, hidden)
        return d_hidden + _product("btv,vw->btw", d_logits, chunk), d_chunk

    def step(d_hidden: jax.Array, chunk: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        parts = hidden, targets - ids[0], log_total, d_losses
        return tiles.sweep(
            tile, tiling, chunk, parts, d_hidden, lambda x: x if is_trained else None
        )

    d_hidden, d_head = _over_chunks(step, jnp.zeros_like(hidden, jnp.float32), head)
    # Or XLA would finish the head's gradient after the layers', and keep `hidden` until then.
    return *jax.lax.optimization_barrier((d_hidden.astype(hidden.dtype), d_head)), None


_per_token = backward.define(lambda *x: _forward(*x)[0], _backward, static=1, forward=_forward)
