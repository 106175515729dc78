"""One decoder for all families: scans over blocks, which are assembled from parts in Flax Linen.

It computes in the dtype of its weights.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxoffload._types import PyTree
from jaxoffload.llm.config import Config, Stack
from jaxoffload.llm.network import attention, backward, rope, routing, tiles
from jaxoffload.llm.network.layer import (
    Block,
    Context,
    Implementations,
    KeysAndValues,
    Linear,
    times,
    unset,
)
from jaxoffload.llm.network.mixers import MIXERS, Parts
from jaxoffload.llm.network.mlps import MLPS
from jaxoffload.llm.network.norms import NORMS
from jaxoffload.llm.network.routing import Routes, Routing

CHOICES = "choices"  # All that a layer keeps for backward, besides its inputs.


class Decoded(NamedTuple):
    """The last hidden states, the head that makes logits of them, and the use of any experts."""

    hidden: jax.Array
    head: jax.Array
    routing: Routing | None


class Outputs(NamedTuple):
    """Of a layer.

    Attributes:
        keys_and_values: If later layers read them.
        balance: As `routing.balance` gives it.
        choices: Of its router, unless it was told them.
    """

    x: jax.Array
    keys_and_values: KeysAndValues | None
    balance: jax.Array | None
    choices: jax.Array | None


class Decoder(nn.Module):
    """Maps tokens to the last hidden states."""

    config: Config
    implementations: Implementations

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        unused: jax.Array | None = None,
    ) -> Decoded:
        """`unused` marks the ends of rows whose results nobody reads, such as padding."""
        config = self.config
        x, head = self._embed("tokens", tokens, config.vocabulary, config.width)
        if config.embedding_scale:
            x *= config.embedding_scale
        if config.learned_positions:
            table = self.param("positions", unset, (config.context, config.width))
            x += jnp.take(table, positions, 0)
        embeddings = self._layer_embeddings(tokens, x) if config.layer_embedding else None

        first, mirrored = (attention.first_visible(x) for x in (segments, segments[:, ::-1]))
        lengths = segments.shape[1] - mirrored[:, ::-1] - first
        if unused is not None:
            first = jnp.where(unused, attention.UNUSED, first)
        rotation = functools.cache(lambda x: x and rope.rotation(x, positions, lengths))
        shared: dict[str, KeysAndValues] = {}
        routings: list[Routing] = []
        for stacks in config.scans:
            x, routed = self._scan(stacks, x, shared, first, rotation, embeddings)
            routings += routed

        if not config.tied:
            head = self.param("head", unset, (config.vocabulary, config.width))
        x = NORMS[config.norm](config.norm_eps, self.implementations.norm, name="final_norm")(x)
        x = times(x, config.logit_divisor and 1 / config.logit_divisor)
        use = jax.tree.map(lambda *parts: jnp.concatenate(parts), *routings) if routings else None
        return Decoded(x, head, use)

    def _embed(
        self, name: str, tokens: jax.Array, vocabulary: int, width: int
    ) -> tuple[jax.Array, jax.Array]:
        """The tokens' rows, and the table."""
        embed = nn.Embed(vocabulary, width, embedding_init=unset, name=name)
        x = embed(tokens)
        if (padding := self.config.padding_id) is not None:
            x = jnp.where(tokens[..., None] == padding % vocabulary, jax.lax.stop_gradient(x), x)
        return x, embed.embedding

    def _layer_embeddings(self, tokens: jax.Array, x: jax.Array) -> jax.Array:
        """[layers, rows, length, features]: a table's rows, plus a projection of `x`."""
        config = self.config
        width, shape = config.layers * config.layer_embedding, (*tokens.shape, config.layers, -1)
        own, _ = self._embed("layer_tokens", tokens, config.layer_vocabulary, width)
        projected = times(Linear(width, name="layer_projection")(x), config.width**-0.5)
        norm = NORMS["rms"](config.norm_eps, "plain", name="layer_projection_norm")
        both = norm(projected.reshape(shape)) + own.reshape(shape) * config.layer_embedding**0.5
        return jnp.moveaxis(times(both, 0.5**0.5), 2, 0)

    def _scan(
        self,
        stacks: tuple[Stack, ...],
        x: jax.Array,
        shared: dict[str, KeysAndValues],
        first: jax.Array,
        rotation: Callable[[rope.Rope | None], rope.Rotation | None],
        embeddings: jax.Array | None,
    ) -> tuple[jax.Array, list[Routing]]:
        """Runs a period of layers again and again, and adds to `shared` what its last one made.

        Stacked weights that go straight into a scan are what the Trainer streams by layer.
        """
        config, runs, inputs, made = self.config, [], list[PyTree](), {}
        for name, numbers in stacks:
            layers = [config.all_layers[number] for number in numbers]
            block = Block(config, kind := layers[0].kind, self.implementations, parent=None)
            # Layers of one kind differ in what they see, so each picks one of these views.
            distinct = list(dict.fromkeys((layer.window, layer.rope) for layer in layers))
            picks = np.array([distinct.index((layer.window, layer.rope)) for layer in layers], "i4")
            views = [(attention.within(first, window), rotation(own)) for window, own in distinct]
            routes = Routes(first != attention.UNUSED) if kind.has_experts else None
            reused = shared[kind.shares] if kind.shares and kind.reuses else None
            own = slice(numbers.start, numbers.stop, numbers.step)
            embedded = None if embeddings is None else embeddings[own]

            if self.is_initializing():
                context = Context(
                    *views[0], routes, None if embedded is None else embedded[0], reused
                )
                one = block.init(self.make_rng("params"), _layer, x, context)["params"]
                self.put_variable("params", name, jax.lax.map(lambda _, one=one: one, picks))
            inputs.append((self.get_variable("params", name), picks, embedded))
            # Only a loop keeps layers apart. Without one between them, XLA would keep forward's
            # results, or recompute a whole period at once.
            needs_barrier = len(stacks) > 1 or len(numbers) == 1
            run = functools.partial(_run, block, views, routes, reused)
            policy = jax.checkpoint_policies.save_only_these_names(CHOICES) if routes else None
            runs.append((kind, jax.checkpoint(run, prevent_cse=needs_barrier, policy=policy)))
            if kind.shares and not kind.reuses:
                blank = jnp.zeros((*x.shape[:2], kind.kv_heads, kind.head_dim), x.dtype)
                made[kind.shares] = blank, blank

        def period(carry: PyTree, inputs: PyTree) -> tuple[PyTree, list[Routing]]:
            (x, made), routings = carry, []
            for (kind, run), operands in zip(runs, inputs, strict=True):
                x, keys_and_values, balance, choices = run(x, *operands)
                made = made | ({kind.shares: keys_and_values} if keys_and_values else {})
                if kind.has_experts:
                    loads = routing.loads(choices, config.experts).sum(0)
                    routings.append(Routing(balance.sum(1), loads))
            return (x, made), routings

        (x, made), routings = jax.lax.scan(period, (x, made), inputs)
        shared.update(made)
        return x, routings


def _run(
    block: Block,
    views: list[tuple[jax.Array, rope.Rotation | None]],
    routes: Routes | None,
    reused: KeysAndValues | None,
    x: jax.Array,
    weights: PyTree,
    pick: jax.Array,
    embedding: jax.Array | None,
) -> Outputs:
    """One layer of a stack."""
    choose = lambda *x: x[0] if len(x) == 1 else jnp.stack(jnp.broadcast_arrays(*x))[pick]
    view = jax.tree.map(choose, *views)
    run = _keeping_choices if routes else _in_tiles
    return run(block, weights, (x, embedding, reused), view, routes)


def _in_tiles(
    block: Block, weights: PyTree, inputs: PyTree, view: PyTree, routes: Routes | None
) -> Outputs:
    def run(weights: PyTree, inputs: PyTree, constants: PyTree) -> PyTree:
        (x, embedding, reused), ((first, rotation), routes) = inputs, constants
        context = Context(first, rotation, routes, embedding, reused)
        return block.apply({"params": weights}, _layer, x, context)

    return tiles.apply(run, tiles.of_rows(*inputs[0].shape), weights, inputs, (view, routes))


def _choose(block: Block, *operands: PyTree) -> tuple[Outputs, PyTree]:
    weights, inputs, view, routes = operands
    outputs = _in_tiles(block, *operands)
    routes = routes._replace(choices=checkpoint_name(outputs.choices, CHOICES))
    return outputs, (weights, inputs, view, routes)


def _replay(block: Block, wanted: PyTree, saved: PyTree, d_outputs: Outputs) -> PyTree:
    """Backward, which computes the layer again with the experts that forward chose."""
    weights, inputs, view, routes = saved
    run = lambda own, x: _in_tiles(block, backward.overlay(weights, own), x, view, routes)
    _, pullback = jax.vjp(run, backward.select(wanted[0], weights), inputs)
    d_trained, d_inputs = pullback(d_outputs._replace(choices=None))
    return backward.cotangent(weights, d_trained), d_inputs, None, None


_keeping_choices = backward.define(_in_tiles, _replay, static=1, forward=_choose)


def _layer(block: Block, x: jax.Array, context: Context) -> Outputs:
    """A mixer and an MLP, each on a residual branch."""
    layer, routes = block.layer, context.routes
    parts = block.by_token(_before_mixing, x, context.rotation)
    h, keys_and_values = MIXERS[layer.mixer].mix(block, parts, context)
    inputs = x, h, parts.get("gate"), context.embedding
    x, decision = block.by_token(_after_mixing, inputs, routes)
    keys_and_values = keys_and_values if layer.shares and not layer.reuses else None
    if routes is None:
        return Outputs(x, keys_and_values, None, None)
    choices = routes.choices if decision.choices is None else decision.choices
    balance = routing.balance(decision._replace(choices=choices), routes.is_used)
    return Outputs(x, keys_and_values, balance, decision.choices)


def _before_mixing(block: Block, x: jax.Array, rotation: rope.Rotation | None) -> Parts:
    return MIXERS[block.layer.mixer].project(block, block.before("attention", x), rotation)


def _after_mixing(block: Block, inputs: PyTree, routes: Routes | None) -> PyTree:
    config, (x, h, gate, embedding) = block.config, inputs
    h = MIXERS[block.layer.mixer].output(block, h, gate)
    x += times(block.after("attention", h), config.residual_scale)

    h, decision = MLPS[block.layer.mlp](block, x, routes)
    x += times(block.after("mlp", h), config.residual_scale)
    if routes and routes.choices is not None:  # Tiles take no gradient of integers.
        decision = decision._replace(choices=None)

    if embedding is not None:
        gate = nn.gelu(block.linear(x)("embedding_gate", config.layer_embedding))
        h = block.linear(gate * embedding)("embedding_out", config.width)
        x += block.after("embedding", h)
    if config.layer_scale:  # `transformers` does not train it either.
        x *= jax.lax.stop_gradient(block.param("layer_scale", unset, (1,)))
    return x, decision
