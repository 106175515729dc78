"""The part of a layer that takes each token alone: an MLP, a router with its experts, or both."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxoffload._types import PyTree
from jaxoffload.llm.config import FACTORS, Config
from jaxoffload.llm.network import ragged, routing, tiles
from jaxoffload.llm.network.layer import Block, Project, times, unset
from jaxoffload.llm.network.routing import Decision, Routes

Result: TypeAlias = tuple[jax.Array, Any]  # The residual branch, and any `Decision`.


def _fused_swiglu(project: Project, size: int) -> jax.Array:
    gate, x = jnp.split(project("mlp_in", 2 * size), 2, -1)
    return nn.silu(gate) * x


def _mlp(block: Block, x: jax.Array) -> jax.Array:
    config = block.config
    h = HIDDEN[config.mlp](block.linear(x, config.mlp_bias), block.layer.mlp_width)
    return block.linear(h, config.mlp_bias)("mlp_out", config.width)


def _dense(block: Block, x: jax.Array, _: None) -> Result:
    return _mlp(block, block.before("mlp", x)), None


def _sparse(block: Block, x: jax.Array, routes: Routes) -> Result:
    x = block.before("mlp", x)
    decision, shares = _route(block, x, routes)
    return _experts(block, x, decision, shares), decision


def _with_shared_expert(block: Block, x: jax.Array, routes: Routes) -> Result:
    """Every token takes that one too, as far as a gate lets it."""
    x = block.before("mlp", x)
    decision, shares = _route(block, x, routes)
    shared = nn.sigmoid(block.linear(x)("shared_gate", 1)) * _mlp(block, x)
    return _experts(block, x, decision, shares) + shared, decision


def _beside_an_mlp(block: Block, x: jax.Array, routes: Routes) -> Result:
    """The router, the experts and the MLP each have norms of their own."""
    config = block.config
    dense = block.norm("dense_post_norm", _mlp(block, block.before("mlp", x)))
    for_router = times(block.norm("router_norm", x), config.width**-0.5)
    decision, shares = _route(block, for_router, routes)
    scales = block.param("expert_scales", unset, (config.experts,))
    shares *= routing.pick(scales.astype(jnp.float32), decision.choices)
    sparse = _experts(block, block.norm("experts_norm", x), decision, shares)
    return dense + block.norm("experts_post_norm", sparse), decision


def _route(block: Block, x: jax.Array, routes: Routes) -> tuple[Decision, jax.Array]:
    config = block.config
    logits = block.linear(x, config.mlp_bias)("router", config.experts)
    return routing.decide(logits, routes, config.experts_per_token, config.renormalizes)


class Stacked(nn.Module):
    """Holds a linear layer for each expert, and returns its weights."""

    experts: int
    inputs_first: bool = False
    use_bias: bool = False

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> PyTree:
        shape = (inputs, outputs) if self.inputs_first else (outputs, inputs)
        weights = {tiles.MATRIX: self.param(tiles.MATRIX, unset, (self.experts, *shape))}
        weights[tiles.SUM] = self.get_variable("params", tiles.SUM)
        if self.use_bias:
            weights["bias"] = self.param("bias", unset, (self.experts, outputs))
        return weights


def _stacked(block: Block, name: str, inputs: int, outputs: int) -> PyTree:
    """With the two factors of any adapter."""
    config, (first, second), rank = block.config, FACTORS, block.config.tuning.rank
    module = Stacked(config.experts, config.experts_inputs_first, config.mlp_bias, name=name)
    weights = module(inputs, outputs)
    if block.adapts(name):
        weights[first] = Stacked(config.experts, name=name + first)(inputs, rank)
        weights[second] = Stacked(config.experts, name=name + second)(rank, outputs)
    return weights


def _experts(block: Block, x: jax.Array, decision: Decision, shares: jax.Array) -> jax.Array:
    config = block.config
    into = _stacked(block, "experts_in", config.width, 2 * config.expert_width)
    out = _stacked(block, "experts_out", config.expert_width, config.width)
    run = functools.partial(_run_experts, config, block.implementations.experts)
    return tiles.by_device(run, {"in": into, "out": out}, (x, decision.choices, shares))


def _run_experts(config: Config, implementation: str, weights: PyTree, parts: PyTree) -> jax.Array:
    """Sorts a copy of each token for each of its experts, so that each takes a run of rows."""
    x, choices, shares = (part.reshape(-1, part.shape[-1]) for part in parts)
    sorting, bounds = routing.sort(choices, config.experts)

    def product(rows: jax.Array, own: PyTree, inputs_first: bool = False) -> jax.Array:
        operands = rows, own[tiles.MATRIX].astype(rows.dtype), bounds, own[tiles.SUM]
        return ragged.IMPLEMENTATIONS[implementation](*operands, inputs_first)

    def multiply(rows: jax.Array, own: PyTree) -> jax.Array:
        y, (first, second) = product(rows, own, config.experts_inputs_first), FACTORS
        if first not in own:
            return y
        return y + product(times(product(rows, own[first]), config.tuning.scale), own[second])

    h = multiply(routing.spread(x, sorting), weights["in"])
    if config.mlp_bias:  # As products, since a lookup's gradient would need atomic additions.
        h += ragged.membership(bounds, len(h)).astype(h.dtype) @ weights["in"]["bias"]
    h = GATES[config.mlp](config, h.astype(jnp.float32))
    # With the shares applied before the last product, backward has no need to repeat that.
    h *= routing.spread(shares.reshape(-1, 1), sorting.one_by_one())
    y = routing.collect(multiply(h.astype(x.dtype), weights["out"]), sorting)
    if config.mlp_bias:
        by_expert = routing.place(shares, choices, config.experts)
        y += by_expert.astype(y.dtype) @ weights["out"]["bias"]
    return y.reshape(parts[0].shape)


def _halves(activation: Callable[[jax.Array], jax.Array], _: Config, h: jax.Array) -> jax.Array:
    gate, x = jnp.split(h, 2, -1)
    return activation(gate) * x


def _clamped(config: Config, h: jax.Array) -> jax.Array:
    """Gates and values alternate."""
    pairs, limit = h.reshape(len(h), -1, 2), config.gate_limit
    gate, x = jnp.minimum(pairs[..., 0], limit), jnp.clip(pairs[..., 1], -limit, limit)
    return gate * nn.sigmoid(config.gate_slope * gate) * (x + 1)


# By `Config.mlp`: the hidden features of an MLP, and an expert's from its first product.
HIDDEN = {
    "swiglu": lambda project, size: nn.silu(project("mlp_gate", size)) * project("mlp_in", size),
    "geglu": lambda project, size: nn.gelu(project("mlp_gate", size)) * project("mlp_in", size),
    "gelu": lambda project, size: nn.gelu(project("mlp_in", size)),
    "fused_swiglu": _fused_swiglu,
}
GATES: dict[str, Callable[[Config, jax.Array], jax.Array]] = {
    "swiglu": functools.partial(_halves, nn.silu),
    "geglu": functools.partial(_halves, nn.gelu),
    "clamped": _clamped,
}
# By `Layer.mlp`.
MLPS: dict[str, Callable[..., Result]] = {
    "dense": _dense,
    "sparse": _sparse,
    "with_shared_expert": _with_shared_expert,
    "beside_an_mlp": _beside_an_mlp,
}
