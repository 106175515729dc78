"""A language model as pure functions of its weights."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.llm import lazy
from jaxoffload.llm.config import FACTORS, OUTSIDE, Config, Tuning
from jaxoffload.llm.families import FAMILIES
from jaxoffload.llm.hub.source import Document
from jaxoffload.llm.hub.storage import Storage
from jaxoffload.llm.network import attention, cross_entropy, trials
from jaxoffload.llm.network.decoder import Decoded, Decoder
from jaxoffload.llm.network.layer import Implementations
from jaxoffload.llm.network.routing import Routing
from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box

BATCH_KEYS = ("tokens", "targets", "weights", "segments", "positions")
MATRICES = ("weight", "kernel", "embedding", "head", "positions", "convolution")
ONES = ("scale", "layer_scale", "expert_scales")


class Part(NamedTuple):
    """A tensor in a model's files, and the box of a leaf that it fills."""

    name: str
    shape: tuple[int, ...]
    box: Box


@dataclass(frozen=True)
class Model:
    """What `load` and `describe` return. It holds no weights, and never changes.

    The weights are a tree of dicts. Those under "blocks" have the layers on their first axis. If
    the layers are of several kinds, there is a "blocks_N" for each of `config.stacks`.

    Attributes:
        config: The architecture.
        document: The config.json that it was read from, which an export passes on.
        stored_dtype: That of the weights in the model's files, and by default of an export.
        storage: What else an export must know of those files.
        attention: "fused", "cudnn", "blockwise", or None for the quickest that is right.
        implementations: Of all the parts that have several, once they are settled.
    """

    config: Config
    document: Document = field(compare=False, repr=False)
    stored_dtype: np.dtype = field(compare=False)
    storage: Storage = field(compare=False, repr=False)
    attention: str | None = None
    implementations: Implementations | None = None

    def __post_init__(self) -> None:
        if self.attention not in (None, *attention.IMPLEMENTATIONS):
            names = "'fused', 'cudnn' or 'blockwise'"
            raise InputError(f"attention must be {names}, not {self.attention!r}")

    def with_attention(self, attention: str | None) -> Self:
        """The same model with another `attention`. `jaxoffload.plan` cannot compile "cudnn"."""
        return dataclasses.replace(self, attention=attention, implementations=None)

    def attention_for(self, length: int, dtype: DTypeLike = jnp.bfloat16) -> str:
        """Which implementation runs here, on rows of this length with such weights.

        Raises:
            InputError: With the reason, if one was asked for and cannot be used.
        """
        if self.implementations:
            return self.implementations.attention
        return trials.contests(self.config)[0].choose(self.attention, length, np.dtype(dtype))

    def with_implementations(self, implementations: Implementations) -> Self:
        """The same model, which takes these with no further trial."""
        return dataclasses.replace(self, implementations=implementations)

    def with_tuning(self, tuning: Tuning) -> Self:
        """Its tree of weights has the adapters too, and may be stacked otherwise."""
        return dataclasses.replace(self, config=self.config.with_tuning(tuning))

    @property
    def base(self) -> Self:
        """Without adapters."""
        return self.with_tuning(self.config.tuning._replace(rank=0))

    def trains(self, params: PyTree) -> PyTree:
        """True for the leaves that its tuning trains: `Trainer(..., trainable=model.trains)`."""
        tuning, stacks = self.config.tuning, self.config.stacks

        def trains(path: KeyPath, _: object) -> bool:
            keys = [entry.key for entry in path]
            number, keys = (stacks[keys[0]][0], keys[1:]) if keys[0] in stacks else (OUTSIDE, keys)
            if tuning.rank:
                return keys[0].endswith(FACTORS) or keys[0] in tuning.whole
            return (number, ".".join(keys)) not in tuning.frozen

        return jax.tree.map_with_path(trains, params)

    def next_tokens(self, params: PyTree, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        """The likeliest one after the first `lengths` tokens of each row."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        unused = positions >= lengths[:, None]
        hidden, head, _ = _decode(self, params, tokens, positions, unused.astype(jnp.int32), unused)
        last = jnp.take_along_axis(hidden, lengths[:, None, None] - 1, 1)
        return cross_entropy.logits(last, head, None)[:, 0].argmax(-1)

    def logits(self, params: PyTree, tokens: ArrayLike) -> jax.Array:
        """Next-token logits of shape [rows, length, vocabulary], in the dtype of the weights.

        Each row of `tokens` is one example. Lazy weights are read whole, on every call.
        """
        return _logits(self, jax.tree.map(_as_array, params), _require_rows(jnp.asarray(tokens)))

    def loss(self, params: PyTree, batch: Mapping[str, ArrayLike]) -> jax.Array:
        """The mean cross-entropy in float32 over the positions that count, or 0 if none does.

        Args:
            batch: Arrays of shape [rows, length]:
                "tokens": The input.
                "targets": The token that should follow each. Any value where the weight is 0.
                "weights": 1 where the position counts, else 0.
                "segments": A run of equal values is one example, and attends only to itself.
                    Padding is a run like any other.
                "positions": Each token's index within its example.
        """
        return _loss(self, jax.tree.map(_as_array, params), _checked(batch, BATCH_KEYS))

    def log_probs(self, params: PyTree, batch: Mapping[str, ArrayLike]) -> jax.Array:
        """The log-probability of each target, as float32 [rows, length], in as little memory.

        The batch is that of `loss`, whose "weights" are not read. A target outside the vocabulary
        gives NaN.
        """
        keys = tuple(key for key in BATCH_KEYS if key != "weights")
        return _log_probs(self, jax.tree.map(_as_array, params), _checked(batch, keys))

    def log_probs_and_routing(
        self, params: PyTree, batch: Mapping[str, ArrayLike]
    ) -> tuple[jax.Array, Routing | None]:
        """`log_probs` where the weights are positive, and how the batch has used any experts.

        What follows a row's last such position is padding, and goes to no expert.
        """
        return _routed(self, jax.tree.map(_as_array, params), _checked(batch, BATCH_KEYS))

    def shapes(self, dtype: DTypeLike = jnp.float32) -> PyTree:
        """The weights as `jax.ShapeDtypeStruct`s, for `jaxoffload.plan` and `read_params`."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), _shapes(self.config))

    def random_params(self, seed: int = 0, dtype: DTypeLike = jnp.float32) -> PyTree:
        """Lazy weights: uniform with a deviation of 0.02, but norms scale by 1 and biases are 0."""
        leaves, tree = jax.tree.flatten_with_path(self.shapes())
        return tree.unflatten(
            lazy.uniform(leaf.shape, dtype, [seed, index])
            if _is_matrix(path)
            else lazy.constant(leaf.shape, dtype, path[-1].key in ONES)
            for index, (path, leaf) in enumerate(leaves)
        )

    def decays(self, params: PyTree) -> PyTree:
        """True for the matrices alone: `cpu_adamw(..., mask=model.decays)`."""
        return jax.tree.map_with_path(lambda path, _: _is_matrix(path), params)

    def parts(self) -> Iterator[tuple[jax.ShapeDtypeStruct, list[Part]]]:
        """Each leaf with its tensors in the files. They are of one size, and follow each other."""
        names = functools.partial(FAMILIES[self.config.family].tensor_names, self.storage.naming)
        for path, leaf in jax.tree.leaves_with_path(self.shapes()):
            keys = [entry.key for entry in path]
            if not (numbers := self.config.stacks.get(keys[0])):
                yield leaf, _parts(names(keys), leaf.shape, ())
                continue
            layers = (
                _parts(names(keys[1:], number), leaf.shape[1:], ((i, i + 1),))
                for i, number in enumerate(numbers)
            )
            yield leaf, list(itertools.chain(*layers))


def _parts(names: list[str], shape: tuple[int, ...], layer: Box) -> list[Part]:
    if "{}" not in names[0]:
        return [Part(names[0], shape, (*layer, *boxes.whole(shape)))]
    experts, rows, columns = shape[0], shape[1] // len(names), shape[2]
    parts = []
    for expert, (i, name) in itertools.product(range(experts), enumerate(names)):
        box = *layer, (expert, expert + 1), (i * rows, (i + 1) * rows), (0, columns)
        parts.append(Part(name.format(expert), (rows, columns), box))
    return parts


def _is_matrix(path: KeyPath) -> bool:
    return path[-1].key in MATRICES


def _checked(batch: Mapping[str, ArrayLike], keys: tuple[str, ...]) -> dict[str, jax.Array]:
    if missing := [key for key in keys if key not in batch]:
        raise InputError(f"the batch lacks {', '.join(missing)}")
    arrays = {key: jnp.asarray(batch[key]) for key in keys}
    for key, array in arrays.items():
        if array.shape != (shape := arrays["tokens"].shape):
            raise InputError(f"the batch's {key} have shape {array.shape}, its tokens {shape}")
    _require_rows(arrays["tokens"])
    return arrays


def _require_rows(tokens: jax.Array) -> jax.Array:
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(f"tokens must be integers of shape [rows, length], not {tokens.aval}")
    return tokens


def _as_array(leaf: ArrayLike) -> jax.Array | np.ndarray:
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)


@functools.lru_cache(maxsize=16)
def _shapes(config: Config) -> PyTree:
    init = lambda x: Decoder(config, Implementations()).init(jax.random.key(0), x, x, x)["params"]
    return jax.eval_shape(init, jax.ShapeDtypeStruct((1, 1), jnp.int32))


def _decode(model: Model, params: PyTree, tokens: jax.Array, *places: jax.Array) -> Decoded:
    """The decoder's results. `places` are its other arguments, if rows are packed."""
    config, length = model.config, tokens.shape[1]
    if config.learned_positions and length > config.context:
        raise InputError(f"this model takes rows of at most {config.context} tokens, not {length}")
    places = places or (jnp.broadcast_to(jnp.arange(length), tokens.shape), jnp.zeros_like(tokens))
    dtype = jnp.result_type(*jax.tree.leaves(params))
    params = jax.tree.map(lambda x: x.astype(dtype), params)
    if model.implementations:
        implementations = model.implementations
    elif model.attention == "fused" and not trials.has_gpu():  # As for `plan`.
        implementations = trials.assume(config, dtype, model.attention)
    else:
        implementations = trials.choose(config, length, dtype, {"attention": model.attention})
    decoder = Decoder(config, implementations)
    decoded: Any = decoder.apply({"params": params}, tokens, *places)
    return decoded._replace(head=jnp.asarray(decoded.head))


@functools.partial(jax.jit, static_argnums=0)
def _logits(model: Model, params: PyTree, tokens: jax.Array) -> jax.Array:
    hidden, head, _ = _decode(model, params, tokens)
    return cross_entropy.logits(hidden, head, model.config.logit_cap).astype(hidden.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _loss(model: Model, params: PyTree, batch: dict[str, jax.Array]) -> jax.Array:
    return cross_entropy.mean(-_routed(model, params, batch)[0], batch["weights"])


@functools.partial(jax.jit, static_argnums=0)
def _routed(
    model: Model, params: PyTree, batch: dict[str, jax.Array]
) -> tuple[jax.Array, Routing | None]:
    unused = jax.lax.cummax((batch["weights"] > 0).astype(jnp.int32), 1, reverse=True) == 0
    places = batch["positions"], batch["segments"], unused
    hidden, head, routing = _decode(model, params, batch["tokens"], *places)
    targets = batch["targets"].astype(jnp.int32)
    return -cross_entropy.per_token(hidden, head, targets, model.config.logit_cap), routing


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(model: Model, params: PyTree, batch: dict[str, jax.Array]) -> jax.Array:
    hidden, head, _ = _decode(model, params, batch["tokens"], batch["positions"], batch["segments"])
    targets = batch["targets"].astype(jnp.int32)
    return -cross_entropy.per_token(hidden, head, targets, model.config.logit_cap)
