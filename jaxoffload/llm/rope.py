"""Rotary position embeddings, which pair feature i with feature i + head_dim / 2."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload.llm.config import Rope


def angles(rope: Rope, head_dim: int, positions: jax.Array) -> jax.Array:
    """[rows, length, 1, head_dim / 2], in float32 whatever the model computes in."""
    frequencies = rope.theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling := rope.scaling:
        turns = frequencies * scaling.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies *= kept + (1 - kept) / scaling.factor
    return positions[..., None, None].astype(jnp.float32) * frequencies.astype(np.float32)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([y.astype(x.dtype) for y in (a * cos - b * sin, b * cos + a * sin)], -1)
