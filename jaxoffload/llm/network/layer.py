"""What the parts of a layer are written with: its weights, its norms and its products."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxoffload._types import PyTree
from jaxoffload.llm.config import FACTORS, Config, Layer
from jaxoffload.llm.network import rope, routing, tiles
from jaxoffload.llm.network.norms import NORMS

Project: TypeAlias = Callable[[str, int], jax.Array]  # A linear layer's name and size.
KeysAndValues: TypeAlias = tuple[jax.Array, jax.Array]

# Values come from a file or from `Model.random_params`. Flax's `init` only finds the shapes.
unset = nn.initializers.zeros


class Linear(nn.Module):
    """A dense layer whose matrix is [outputs, inputs], as in the files, so none is transposed."""

    features: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param(tiles.MATRIX, unset, (self.features, x.shape[-1]))
        x = x.astype(jnp.result_type(x, weight))
        y = tiles.product(x, weight.astype(x.dtype), self.get_variable("params", tiles.SUM))
        return y + self.param("bias", unset, (self.features,)) if self.use_bias else y


def times(x: jax.Array, factor: float | None) -> jax.Array:
    """The factor itself is not rounded to the dtype of `x`."""
    return x if factor is None else (x.astype(jnp.float32) * factor).astype(x.dtype)


LINEARS: dict[str, Callable[..., nn.Module]] = {
    "transposed": Linear,
    "dense": functools.partial(nn.Dense, kernel_init=unset),
}


class Implementations(NamedTuple):
    """Of the parts that have several, by their names. The defaults are plain JAX."""

    attention: str = "blockwise"
    delta_net: str = "plain"
    norm: str = "plain"
    experts: str = "plain"


class Context(NamedTuple):
    """What a layer reads besides the hidden states.

    Attributes:
        first: For each token, the index of the earliest that it sees.
        routes: For its experts, if it has any.
        embedding: The layer's own, of each token.
        shared: An earlier layer's keys and values, if it reuses those.
    """

    first: jax.Array
    rotation: rope.Rotation | None
    routes: routing.Routes | None
    embedding: jax.Array | None
    shared: KeysAndValues | None


class Block(nn.Module):
    """Holds a layer's weights, and runs a function of them: the whole layer, or a stage."""

    config: Config
    layer: Layer
    implementations: Implementations

    @nn.compact
    def __call__(self, fn: Callable[..., PyTree], *operands: PyTree) -> PyTree:
        return fn(self, *operands)

    @nn.nowrap
    def by_token(self, stage: Callable[..., PyTree], inputs: PyTree, constants: PyTree) -> PyTree:
        """Runs a stage in which tokens do not meet. In a long row, it takes a few at a time."""
        rows, length, *_ = jax.tree.leaves(inputs)[0].shape
        tiling = tiles.of_long_rows(rows, length, self.config.width)
        if tiling is None or self.is_initializing():
            return stage(self, inputs, constants)
        block = Block(self.config, self.layer, self.implementations, parent=None)
        # Only the weights that it reads get a sum.
        init = lambda *operands: block.init(jax.random.key(0), stage, *operands)["params"]
        names = jax.eval_shape(init, inputs, constants)
        own: PyTree = {name: self.get_variable("params", name) for name in names}
        run = lambda weights, *operands: block.apply({"params": weights}, stage, *operands)
        return tiles.apply(run, tiling, own, inputs, constants)

    @nn.nowrap
    def norm(self, name: str, x: jax.Array, kind: str | None = None) -> jax.Array:
        module = NORMS[kind or self.config.norm]
        return module(self.config.norm_eps, self.implementations.norm, name=name)(x)

    @nn.nowrap
    def before(self, branch: str, x: jax.Array) -> jax.Array:
        return self.norm(f"{branch}_norm", x) if self.config.pre_norms else x

    @nn.nowrap
    def after(self, branch: str, x: jax.Array) -> jax.Array:
        return self.norm(f"{branch}_post_norm", x) if self.config.post_norms else x

    @nn.nowrap
    def linear(self, x: jax.Array, use_bias: bool = False) -> Project:
        def project(name: str, size: int) -> jax.Array:
            y = LINEARS[self.config.linear](size, use_bias, name=name)(x)
            if not self.adapts(name):
                return y
            (first, second), tuning = FACTORS, self.config.tuning
            low = times(Linear(tuning.rank, name=name + first)(x), tuning.scale)
            return y + Linear(size, name=name + second)(low)

        return project

    @nn.nowrap
    def adapts(self, name: str) -> bool:
        return bool(self.config.tuning.rank) and name in self.layer.adapted
