"""The part of a layer in which tokens meet: attention, or a gated delta net."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.llm.network import attention, delta_net, rope
from jaxoffload.llm.network.layer import Block, Context, KeysAndValues, Project, unset
from jaxoffload.llm.network.norms import normalized

Parts: TypeAlias = dict[str, jax.Array]


class Mixer(NamedTuple):
    """Three stages. Tokens meet only in the second, so that the others can be tiled.

    Attributes:
        project: From the hidden states and the rotation to named parts.
        mix: From those and the context to its result, and any keys and values.
        output: From that result and any part named "gate" to the residual branch.
    """

    project: Callable[[Block, jax.Array, rope.Rotation | None], Parts]
    mix: Callable[[Block, Parts, Context], tuple[jax.Array, KeysAndValues | None]]
    output: Callable[[Block, jax.Array, PyTree], jax.Array]


def _separate(project: Project, sizes: dict[str, int], head_dim: int) -> Parts:
    return {name: project(name, size) for name, size in sizes.items()}


def _fused(project: Project, sizes: dict[str, int], head_dim: int) -> Parts:
    *bounds, total = np.cumsum([*sizes.values()]).tolist()
    return dict(zip(sizes, jnp.split(project("qkv", total), bounds, -1), strict=True))


def _gated(project: Project, sizes: dict[str, int], head_dim: int) -> Parts:
    """Each head's query is followed by a gate for its output."""
    parts = _separate(project, sizes | {"query": 2 * sizes["query"]}, head_dim)
    both = parts["query"].reshape(*parts["query"].shape[:2], -1, 2, head_dim)
    query, gate = (both[..., i, :].reshape(*both.shape[:2], -1) for i in range(2))
    return parts | {"query": query, "gate": gate}


def _attention_project(block: Block, x: jax.Array, rotation: rope.Rotation | None) -> Parts:
    config, layer = block.config, block.layer
    counts = {"query": config.heads}
    if not layer.reuses:
        counts |= dict.fromkeys(["key", *["value"] * (not layer.keys_are_values)], layer.kv_heads)
    sizes = {name: count * layer.head_dim for name, count in counts.items()}
    parts = PROJECTIONS[config.projection](block.linear(x, config.qkv_bias), sizes, layer.head_dim)
    heads = lambda h: h.reshape(*x.shape[:2], -1, layer.head_dim)

    def prepared(name: str, scale: jax.Array | float | None = None) -> jax.Array:
        h = heads(parts[name]) if config.qk_norm == "head" else parts[name]
        h = heads(block.norm(f"{name}_norm", h) if config.qk_norm else h)
        return rope.rotate(h, rotation, scale) if rotation else h

    # The implementations scale by head_dim ** -0.5, so the query takes any other factor.
    scale: jax.Array | float | None = rotation.query_scale if rotation else None
    if config.score_scale:
        scale = config.score_scale * layer.head_dim**0.5 * (1 if scale is None else scale)
    parts["query"] = prepared("query", scale)
    if layer.reuses:
        return parts
    key, value = prepared("key"), heads(parts.get("value", parts["key"]))
    if config.value_norm:
        value = normalized(value, config.norm_eps).astype(value.dtype)
    return parts | {"key": key, "value": value}


def _attention_mix(block: Block, parts: Parts, context: Context) -> tuple[jax.Array, KeysAndValues]:
    key, value = context.shared or (parts["key"], parts["value"])
    attend = attention.IMPLEMENTATIONS[block.implementations.attention]
    sinks = [block.param("sinks", unset, (block.config.heads,))] if block.config.sinks else []
    h = attend(parts["query"], key, value, context.first, *sinks)
    return h, (key, value)


def _attention_output(block: Block, h: jax.Array, gate: jax.Array | None) -> jax.Array:
    h = h.reshape(*h.shape[:2], -1)
    if gate is not None:
        h *= nn.sigmoid(gate)
    return block.linear(h, block.config.attention_out_bias)("attention_out", block.config.width)


def _delta_project(block: Block, x: jax.Array, _: rope.Rotation | None) -> Parts:
    config, project = block.config, block.linear(x)
    heads = config.delta_value_heads
    keys, values = config.delta_key_heads * config.delta_key_dim, heads * config.delta_value_dim
    qkv = project("delta_qkv", 2 * keys + values)
    log_rate, bias = (block.param(name, unset, (heads,)) for name in ("decay_log", "decay_bias"))
    time = nn.softplus(project("delta_decay", heads).astype(jnp.float32) + bias)
    return {
        "qkv": qkv,
        "log_decay": -jnp.exp(log_rate.astype(jnp.float32)) * time,
        "strength": nn.sigmoid(project("delta_strength", heads).astype(jnp.float32)),
        "gate": project("delta_gate", values),
    }


def _delta_mix(block: Block, parts: Parts, context: Context) -> tuple[jax.Array, None]:
    config, (*shape, channels) = block.config, parts["qkv"].shape
    keys = config.delta_key_heads * config.delta_key_dim
    weight = block.param("convolution", unset, (channels, 1, config.conv_width))
    h = delta_net.convolve(parts["qkv"], weight, context.first)
    query, key, value = jnp.split(h, [keys, 2 * keys], -1)
    query, key = (h.reshape(*shape, -1, config.delta_key_dim) for h in (query, key))
    value = value.reshape(*shape, config.delta_value_heads, -1)
    mix = delta_net.IMPLEMENTATIONS[block.implementations.delta_net]
    h = mix(query, key, value, parts["log_decay"], parts["strength"], context.first)
    return h, None


def _delta_output(block: Block, h: jax.Array, gate: jax.Array) -> jax.Array:
    h = block.norm("delta_norm", h, "rms").reshape(gate.shape)
    return block.linear(h * nn.silu(gate))("delta_out", block.config.width)


# By the names that `Config` and `Layer` give them.
MIXERS = {
    "attention": Mixer(_attention_project, _attention_mix, _attention_output),
    "delta_net": Mixer(_delta_project, _delta_mix, _delta_output),
}
PROJECTIONS = {"separate": _separate, "fused": _fused, "gated": _gated}
