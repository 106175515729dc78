"""One decoder for all families, in Flax Linen. It computes in the dtype of its weights."""

from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxoffload.llm import attention, rope
from jaxoffload.llm.config import Config

Rotation: TypeAlias = tuple[jax.Array, jax.Array] | None  # Cosines and sines.

# Values come from a file or from `Model.random_params`. Flax's `init` only finds the shapes.
_unset = nn.initializers.zeros


@jax.custom_vjp
def _gradients_together(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The identity, but backward goes on only once the weight's gradient is computed.

    XLA would put that off to the end of the layer, and keep the MLP's activations until then.
    """
    return x, weight


_gradients_together.defvjp(
    lambda x, weight: ((x, weight), None),
    lambda _, gradients: jax.lax.optimization_barrier(gradients),
)


class Linear(nn.Module):
    """A dense layer whose matrix is [outputs, inputs], as in the files, so none is transposed."""

    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", _unset, (self.features, x.shape[-1]))
        y = jnp.einsum("...i,oi->...o", *_gradients_together(x, weight))
        return y + self.param("bias", _unset, (self.features,)) if self.use_bias else y


def _linear(config: Config, name: str, features: int, use_bias: bool) -> nn.Module:
    if config.family == "gpt2":  # Its files have [inputs, outputs].
        return nn.Dense(features, use_bias, kernel_init=_unset, name=name)
    return Linear(features, use_bias, name=name)


def _norm(config: Config, name: str) -> nn.Module:
    if config.family == "gpt2":
        return nn.LayerNorm(config.norm_eps, use_fast_variance=False, name=name)
    return nn.RMSNorm(config.norm_eps, name=name)


class Block(nn.Module):
    """One layer, in the form of a scan's body."""

    config: Config
    attention: str

    @nn.compact
    def __call__(
        self, x: jax.Array, rotation: Rotation, first: jax.Array
    ) -> tuple[jax.Array, None]:
        config = self.config
        query, key, value = self._project(_norm(config, "attention_norm")(x))
        if config.qk_norm:
            query, key = _norm(config, "query_norm")(query), _norm(config, "key_norm")(key)
        if rotation:
            query, key = rope.rotate(query, *rotation), rope.rotate(key, *rotation)
        h = attention.IMPLEMENTATIONS[self.attention](query, key, value, first)
        h = h.reshape(*x.shape[:2], -1)
        x += _linear(config, "attention_out", config.width, config.attention_out_bias)(h)

        h = _norm(config, "mlp_norm")(x)
        widen = lambda name: _linear(config, name, config.mlp_width, config.mlp_bias)(h)
        if config.family == "gpt2":
            wide = nn.gelu(widen("mlp_in"))
        else:
            wide = nn.silu(widen("mlp_gate")) * widen("mlp_in")
        return x + _linear(config, "mlp_out", config.width, config.mlp_bias)(wide), None

    @nn.nowrap
    def _project(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, as [rows, length, heads, features]."""
        config = self.config
        project = lambda name, n: _linear(config, name, n * config.head_dim, config.qkv_bias)(x)
        if config.family == "gpt2":
            parts = jnp.split(project("qkv", 3 * config.heads), 3, -1)
        else:
            parts = [project("query", config.heads)]
            parts += [project(name, config.kv_heads) for name in ("key", "value")]
        return [part.reshape(*x.shape[:2], -1, config.head_dim) for part in parts]


class Decoder(nn.Module):
    """Maps tokens to the last hidden states, and returns those with the head that makes logits."""

    config: Config
    attention: str

    @nn.compact
    def __call__(
        self, tokens: jax.Array, positions: jax.Array, segments: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        config = self.config
        embed = nn.Embed(config.vocabulary, config.width, embedding_init=_unset, name="tokens")
        x, rotation = embed(tokens), None
        if config.rope:
            angles = rope.angles(config.rope, config.head_dim, positions)
            rotation = jnp.cos(angles), jnp.sin(angles)
        else:
            table = self.param("positions", _unset, (config.context, config.width))
            x += jnp.take(table, positions, 0)

        # Stacked weights that go straight into a scan are what the Trainer streams layer by layer.
        stack = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": False},
            in_axes=nn.broadcast,
            length=config.layers,
            check_constancy_invariants=False,
        )
        first = attention.first_visible(segments, config.window)
        x, _ = stack(config, self.attention, name="blocks")(x, rotation, first)

        head = embed.embedding
        if not config.tied:
            head = self.param("head", _unset, (config.vocabulary, config.width))
        return _norm(config, "final_norm")(x), head
