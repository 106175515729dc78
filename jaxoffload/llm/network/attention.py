"""Which keys each query sees, and the implementations of attention."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxoffload._compat import xla_gpu
from jaxoffload.llm.network import blockwise
from jaxoffload.llm.triton_kernels import flash

# cuDNN reads a mask of [rows, 1, length, length]. Up to here that is no larger than two of an 8B
# model's activations.
CUDNN_MAX_LENGTH = 8192
UNUSED = 2**30  # In place of a token's earliest key, if nothing depends on that token.


def first_visible(segments: jax.Array, window: int | None = None) -> jax.Array:
    """For each token, the index of the earliest that it sees. An example is a run of equal ids."""
    index = jnp.arange(segments.shape[1], dtype=jnp.int32)
    first = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, 1), index, 0), axis=1)
    return within(first, window)


def within(first: jax.Array, window: int | None) -> jax.Array:
    """Narrows `first_visible` to a window of so many tokens, the query's own included."""
    index = jnp.arange(first.shape[1], dtype=jnp.int32)
    return first if window is None else jnp.maximum(first, index - (window - 1))


def masked(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    first: jax.Array | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """Like `blockwise.attend`, through JAX's own attention, with one mask for all heads.

    Without `first`, each row is one example, and there is no mask.

    cuDNN's packed layout would need no mask, but JAX offers it only privately, only from Hopper on,
    and only for a fixed number of examples in a row.
    """
    length = query.shape[1]
    padding = (0, -length % 2)  # cuDNN takes no mask of an odd length.
    query, key, value = (jnp.pad(x, [(0, 0), padding, (0, 0), (0, 0)]) for x in (query, key, value))
    mask, index = None, jnp.arange(query.shape[1])
    if first is not None:
        mask = jnp.minimum(jnp.pad(first, [(0, 0), padding]), index)[:, None, :, None] <= index
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=True, implementation=implementation
    )[:, :length]


def cudnn(query: jax.Array, key: jax.Array, value: jax.Array, first: jax.Array) -> jax.Array:
    """Its causal form if each row holds one example. Other rows need a mask, or go blockwise."""
    # Before 0.11.2, JAX would compute the mask's gradient.
    can_mask = query.shape[1] <= CUDNN_MAX_LENGTH and xla_gpu.CUDNN_SKIPS_MASK_GRADIENT
    causal = lambda query, key, value, _: masked(query, key, value, None)
    packed = lambda *operands: (masked if can_mask else blockwise.attend)(*operands)
    is_causal = jnp.all((first == 0) | (first == UNUSED))
    attend = lambda is_causal, *operands: jax.lax.cond(is_causal, causal, packed, *operands)
    return _on_each_device(attend, key.shape[2])(is_causal, query, key, value, first)


def _on_each_device(attend: Callable[..., jax.Array], kv_heads: int) -> Callable[..., jax.Array]:
    """In a tile, the data axis is manual. JAX can then partition cuDNN's call over no other."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.manual_axes and (others := mesh.auto_axes)):
        return attend
    divides = kv_heads % math.prod(mesh.shape[axis] for axis in others) == 0
    heads = jax.P(None, None, others if divides else None)
    specs = jax.P(), heads, heads, heads, jax.P()
    return jax.shard_map(
        attend, in_specs=specs, out_specs=heads, axis_names=set(others), check_vma=False
    )


IMPLEMENTATIONS = {"fused": flash.attend, "cudnn": cudnn, "blockwise": blockwise.attend}
