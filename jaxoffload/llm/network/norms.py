"""The norms of a block. Those by the root mean square have a kernel of their own."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxoffload.llm.triton_kernels import rms


def normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """In float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def plain(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return (normalized(x, epsilon) * scale).astype(x.dtype)


IMPLEMENTATIONS: dict[str, Callable[..., jax.Array]] = {"fused": rms.normalize, "plain": plain}


class RmsNorm(nn.Module):
    """It scales by a weight or, with `is_offset`, by one plus that weight."""

    epsilon: float
    implementation: str
    is_offset: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param(
            "offset" if self.is_offset else "scale", nn.initializers.zeros, x.shape[-1:]
        )
        scale = weight.astype(jnp.float32)
        if self.is_offset:
            scale += 1
        return IMPLEMENTATIONS[self.implementation](x, scale, self.epsilon)


# By the name that `Config` gives them. Each takes epsilon, an implementation and its own name.
NORMS: dict[str, Callable[..., nn.Module]] = {
    "rms": RmsNorm,
    "offset": functools.partial(RmsNorm, is_offset=True),
    "layer": lambda epsilon, _, name: nn.LayerNorm(epsilon, use_fast_variance=False, name=name),
}
