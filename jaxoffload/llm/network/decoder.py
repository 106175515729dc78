"""One decoder for all families: scans over blocks, which are assembled from parts in Flax Linen.

It computes in the dtype of its weights.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.llm.config import Config, Layer, Stack
from jaxoffload.llm.network import attention, delta_net, rope, tiles
from jaxoffload.llm.network.norms import NORMS, normalized

Project: TypeAlias = Callable[[str, int], jax.Array]  # A linear layer's name and size.
Parts: TypeAlias = dict[str, jax.Array]
KeysAndValues: TypeAlias = tuple[jax.Array, jax.Array]

# Values come from a file or from `Model.random_params`. Flax's `init` only finds the shapes.
_unset = nn.initializers.zeros


class Linear(nn.Module):
    """A dense layer whose matrix is [outputs, inputs], as in the files, so none is transposed."""

    features: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param(tiles.MATRIX, _unset, (self.features, x.shape[-1]))
        x = x.astype(jnp.result_type(x, weight))
        y = tiles.product(x, weight.astype(x.dtype), self.get_variable("params", tiles.SUM))
        return y + self.param("bias", _unset, (self.features,)) if self.use_bias else y


def _times(x: jax.Array, factor: float | None) -> jax.Array:
    """The factor itself is not rounded to the dtype of `x`."""
    return x if factor is None else (x.astype(jnp.float32) * factor).astype(x.dtype)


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


def _fused_swiglu(project: Project, size: int) -> jax.Array:
    gate, x = jnp.split(project("mlp_in", 2 * size), 2, -1)
    return nn.silu(gate) * x


class Implementations(NamedTuple):
    """Of the parts that have several, by their names. The defaults are plain JAX."""

    attention: str = "blockwise"
    delta_net: str = "plain"
    norm: str = "plain"


class Context(NamedTuple):
    """What a layer reads besides the hidden states.

    Attributes:
        first: For each token, the index of the earliest that it sees.
        embedding: The layer's own, of each token.
        shared: An earlier layer's keys and values, if it reuses those.
    """

    first: jax.Array
    rotation: rope.Rotation | None
    embedding: jax.Array | None
    shared: KeysAndValues | None


class Block(nn.Module):
    """Holds a layer's weights, and runs a function of them: `_layer`, or a stage of it."""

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
        return lambda name, size: LINEARS[self.config.linear](size, use_bias, name=name)(x)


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


def _layer(block: Block, x: jax.Array, context: Context) -> tuple[jax.Array, KeysAndValues | None]:
    """A mixer and an MLP, each on a residual branch. Returns its keys and values too."""
    parts = block.by_token(_before_mixing, x, context.rotation)
    h, keys_and_values = MIXERS[block.layer.mixer].mix(block, parts, context)
    inputs = x, h, parts.get("gate"), context.embedding
    return block.by_token(_after_mixing, inputs, None), keys_and_values


def _before_mixing(block: Block, x: jax.Array, rotation: rope.Rotation | None) -> Parts:
    return MIXERS[block.layer.mixer].project(block, block.before("attention", x), rotation)


def _after_mixing(block: Block, inputs: PyTree, _: None) -> jax.Array:
    config, (x, h, gate, embedding) = block.config, inputs
    h = MIXERS[block.layer.mixer].output(block, h, gate)
    x += _times(block.after("attention", h), config.residual_scale)

    project = block.linear(block.before("mlp", x), config.mlp_bias)
    h = MLPS[config.mlp](project, block.layer.mlp_width)
    h = block.linear(h, config.mlp_bias)("mlp_out", config.width)
    x += _times(block.after("mlp", h), config.residual_scale)

    if embedding is not None:
        gate = nn.gelu(block.linear(x)("embedding_gate", config.layer_embedding))
        h = block.linear(gate * embedding)("embedding_out", config.width)
        x += block.after("embedding", h)
    if config.layer_scale:  # `transformers` does not train it either.
        x *= jax.lax.stop_gradient(block.param("layer_scale", _unset, (1,)))
    return x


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
    h = attention.IMPLEMENTATIONS[block.implementations.attention](
        parts["query"], key, value, context.first
    )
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
    log_rate, bias = (block.param(name, _unset, (heads,)) for name in ("decay_log", "decay_bias"))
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
    weight = block.param("convolution", _unset, (channels, 1, config.conv_width))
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


# The parts of a block, by the names that `Config` and `Layer` give them.
MIXERS = {
    "attention": Mixer(_attention_project, _attention_mix, _attention_output),
    "delta_net": Mixer(_delta_project, _delta_mix, _delta_output),
}
PROJECTIONS = {"separate": _separate, "fused": _fused, "gated": _gated}
MLPS = {
    "swiglu": lambda project, size: nn.silu(project("mlp_gate", size)) * project("mlp_in", size),
    "geglu": lambda project, size: nn.gelu(project("mlp_gate", size)) * project("mlp_in", size),
    "gelu": lambda project, size: nn.gelu(project("mlp_in", size)),
    "fused_swiglu": _fused_swiglu,
}
LINEARS: dict[str, Callable[..., nn.Module]] = {
    "transposed": Linear,
    "dense": functools.partial(nn.Dense, kernel_init=_unset),
}


class Decoder(nn.Module):
    """Maps tokens to the last hidden states, and returns those with the head that makes logits."""

    config: Config
    implementations: Implementations

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        unused: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`unused` marks the ends of rows whose results nobody reads, such as padding."""
        config = self.config
        x, head = self._embed("tokens", tokens, config.vocabulary, config.width)
        if config.embedding_scale:
            x *= config.embedding_scale
        if config.learned_positions:
            table = self.param("positions", _unset, (config.context, config.width))
            x += jnp.take(table, positions, 0)
        embeddings = self._layer_embeddings(tokens, x) if config.layer_embedding else None

        first, backward = (attention.first_visible(x) for x in (segments, segments[:, ::-1]))
        lengths = segments.shape[1] - backward[:, ::-1] - first
        if unused is not None:
            first = jnp.where(unused, attention.UNUSED, first)
        rotation = functools.cache(lambda x: x and rope.rotation(x, positions, lengths))
        shared: dict[str, KeysAndValues] = {}
        for stacks in config.scans:
            x = self._scan(stacks, x, shared, first, rotation, embeddings)

        if not config.tied:
            head = self.param("head", _unset, (config.vocabulary, config.width))
        x = NORMS[config.norm](config.norm_eps, self.implementations.norm, name="final_norm")(x)
        return _times(x, config.logit_divisor and 1 / config.logit_divisor), head

    def _embed(
        self, name: str, tokens: jax.Array, vocabulary: int, width: int
    ) -> tuple[jax.Array, jax.Array]:
        """The tokens' rows, and the table."""
        embed = nn.Embed(vocabulary, width, embedding_init=_unset, name=name)
        x = embed(tokens)
        if (padding := self.config.padding_id) is not None:
            x = jnp.where(tokens[..., None] == padding % vocabulary, jax.lax.stop_gradient(x), x)
        return x, embed.embedding

    def _layer_embeddings(self, tokens: jax.Array, x: jax.Array) -> jax.Array:
        """[layers, rows, length, features]: a table's rows, plus a projection of `x`."""
        config = self.config
        width, shape = config.layers * config.layer_embedding, (*tokens.shape, config.layers, -1)
        own, _ = self._embed("layer_tokens", tokens, config.layer_vocabulary, width)
        projected = _times(Linear(width, name="layer_projection")(x), config.width**-0.5)
        norm = NORMS["rms"](config.norm_eps, "plain", name="layer_projection_norm")
        both = norm(projected.reshape(shape)) + own.reshape(shape) * config.layer_embedding**0.5
        return jnp.moveaxis(_times(both, 0.5**0.5), 2, 0)

    def _scan(
        self,
        stacks: tuple[Stack, ...],
        x: jax.Array,
        shared: dict[str, KeysAndValues],
        first: jax.Array,
        rotation: Callable[[rope.Rope | None], rope.Rotation | None],
        embeddings: jax.Array | None,
    ) -> jax.Array:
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
            reused = shared[kind.shares] if kind.shares and kind.reuses else None
            own = slice(numbers.start, numbers.stop, numbers.step)
            embedded = None if embeddings is None else embeddings[own]

            if self.is_initializing():
                context = Context(*views[0], None if embedded is None else embedded[0], reused)
                one = block.init(self.make_rng("params"), _layer, x, context)["params"]
                self.put_variable("params", name, jax.lax.map(lambda _, one=one: one, picks))
            inputs.append((self.get_variable("params", name), picks, embedded))
            # Only a loop keeps layers apart. Without one between them, XLA would keep forward's
            # results, or recompute a whole period at once.
            needs_barrier = len(stacks) > 1 or len(numbers) == 1
            run = functools.partial(_run, block, views, reused)
            runs.append((kind, jax.checkpoint(run, prevent_cse=needs_barrier)))
            if kind.shares and not kind.reuses:
                blank = jnp.zeros((*x.shape[:2], kind.kv_heads, kind.head_dim), x.dtype)
                made[kind.shares] = blank, blank

        def period(carry: PyTree, inputs: PyTree) -> tuple[PyTree, None]:
            x, made = carry
            for (kind, run), operands in zip(runs, inputs, strict=True):
                x, keys_and_values = run(x, *operands)
                made = made | ({kind.shares: keys_and_values} if keys_and_values else {})
            return (x, made), None

        (x, made), _ = jax.lax.scan(period, (x, made), inputs)
        shared.update(made)
        return x


def _run(
    block: Block,
    views: list[tuple[jax.Array, rope.Rotation | None]],
    reused: KeysAndValues | None,
    x: jax.Array,
    weights: PyTree,
    pick: jax.Array,
    embedding: jax.Array | None,
) -> tuple[jax.Array, KeysAndValues | None]:
    """One layer. Returns its keys and values only if it shares them."""
    choose = lambda *x: x[0] if len(x) == 1 else jnp.stack(jnp.broadcast_arrays(*x))[pick]

    def run(weights: PyTree, inputs: PyTree, view: PyTree) -> PyTree:
        x, embedding, reused = inputs
        context = Context(view[0], view[1], embedding, reused)
        results: PyTree = block.apply({"params": weights}, _layer, x, context)
        return results[0], results[1] if block.layer.shares and not reused else None

    view = jax.tree.map(choose, *views)
    return tiles.apply(run, tiles.of_rows(*x.shape), weights, (x, embedding, reused), view)
