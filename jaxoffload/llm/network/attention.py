"""Which keys each query sees, and which implementation of attention runs."""

import functools
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._compat import xla_gpu
from jaxoffload._errors import InputError
from jaxoffload.llm.config import Config
from jaxoffload.llm.network import blockwise

# cuDNN reads a mask of [rows, 1, length, length]. Up to here that is no larger than two of an 8B
# model's activations.
CUDNN_MAX_LENGTH = 8192
UNUSED = 2**30  # In place of a token's earliest key, if nothing depends on that token.
TRIAL_LENGTH = 1023  # Odd, and several of cuDNN's tiles.
TOLERANCE = 0.04  # Of each token's vector. Rounding to bfloat16 makes about a tenth of this.

log = logging.getLogger("jaxoffload")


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


IMPLEMENTATIONS = {"cudnn": cudnn, "blockwise": blockwise.attend}


def choose(wanted: str | None, config: Config, length: int, dtype: np.dtype) -> str:
    """`wanted`, or without one the quickest that works."""
    if wanted == "blockwise":
        return wanted
    shapes = {(x.kv_heads, x.head_dim) for x in config.all_layers if x.mixer == "attention"}
    obstacles = (_cudnn_obstacle(length, config.heads, *x, dtype) for x in sorted(shapes))
    obstacle = next(filter(None, obstacles), None)
    if obstacle and wanted:
        raise InputError(f"attention='cudnn' cannot be used: {obstacle}")
    if obstacle and jax.default_backend() == "gpu":
        _report_once(obstacle)
    return "blockwise" if obstacle else "cudnn"


@functools.cache
def _report_once(obstacle: str) -> None:
    log.warning("jaxoffload: attention is blockwise, as cuDNN's cannot be used: %s", obstacle)


@functools.cache
def _cudnn_obstacle(
    length: int, heads: int, kv_heads: int, features: int, dtype: np.dtype
) -> str | None:
    """What cuDNN supports depends on its version and on the GPU, so it is tried."""
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it does not compute in {dtype}"
    if jax.default_backend() != "gpu":
        return "JAX sees no GPU"
    query, key = (jax.ShapeDtypeStruct((1, length, n, features), dtype) for n in (heads, kv_heads))
    first = jax.ShapeDtypeStruct((1, length), jnp.int32)
    try:
        with ThreadPoolExecutor(1) as thread:  # Away from the caller's trace and mesh.
            thread.submit(
                lambda: _passes.lower(cudnn, query, key, key, first, query).compile()
            ).result()
            return thread.submit(_disagreement, heads, kv_heads, features, dtype).result()
    except Exception as error:  # A missing library, JAX's checks and XLA each raise another kind.
        return f"{type(error).__name__}: {error}".splitlines()[0]


@functools.cache
def _disagreement(heads: int, kv_heads: int, features: int, dtype: np.dtype) -> str | None:
    """With blockwise attention in float32, on packed, windowed and whole rows."""
    rng, index = np.random.default_rng(0), np.arange(TRIAL_LENGTH, dtype=np.int32)
    query, key, value, d_out = (
        rng.standard_normal((2, TRIAL_LENGTH, n, features), np.float32).astype(dtype)
        for n in (heads, kv_heads, kv_heads, heads)
    )
    span = TRIAL_LENGTH // 3
    mixed = np.stack([index - index % span, np.maximum(index - span, 0)])
    names = ("output", "query gradient", "key gradient", "value gradient")
    for first in (mixed, 0 * mixed):
        ours = _passes(cudnn, query, key, value, first, d_out)
        exact = _passes(blockwise.attend, *map(np.float32, (query, key, value)), first, d_out)
        for name, got, want in zip(names, *jax.device_get((ours, exact)), strict=True):
            errors, sizes = (np.linalg.norm(x, axis=(2, 3)) for x in (np.float32(got) - want, want))
            # Some tokens' gradients are zero, but for rounding.
            if not (error := (errors / np.maximum(sizes, sizes.mean())).max()) <= TOLERANCE:
                return f"in a trial, its {name} was {error:.0%} off that of blockwise attention"
    return None


@functools.partial(jax.jit, static_argnums=0)
def _passes(attend: Callable[..., jax.Array], *operands: jax.Array) -> tuple[jax.Array, ...]:
    """The output, and the gradients of the query, the key and the value."""
    *inputs, first, d_out = operands
    out, backward = jax.vjp(lambda *x: attend(*x, first), *inputs)
    return out, *backward(d_out.astype(out.dtype))
