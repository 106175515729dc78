"""Which implementation runs on this GPU: the quickest of those that agree with the plain one.

What a kernel or cuDNN can do depends on the card and on versions, so each is tried on first use.
"""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.llm.config import Config
from jaxoffload.llm.kernels import flash, recurrence
from jaxoffload.llm.network import attention, delta_net

TRIAL_LENGTH = 383  # Odd, and several blocks of any implementation.
MOST_TIMED_LENGTH = 8192  # A longer row would only take more memory to tell the same.
TOLERANCE = 0.04  # Of each token's vector. Rounding to bfloat16 makes about a tenth of this.
MARGIN = 1.1  # A later candidate must be so much quicker, or noise would change the choice.
ROUNDS = 3

log = logging.getLogger("jaxoffload")


class Attention(NamedTuple):
    """The shapes of one kind of layer."""

    heads: int
    kv_heads: int
    features: int

    def operands(self, length: int, dtype: np.dtype, first: np.ndarray) -> list[np.ndarray]:
        sizes = self.heads, self.kv_heads, self.kv_heads
        return [*(_noise(i, length, n, self.features, dtype) for i, n in enumerate(sizes)), first]

    def obstacle(self, name: str, dtype: np.dtype) -> str | None:
        if name == "fused":
            return flash.obstacle(self.features, dtype)
        return None if dtype in (jnp.bfloat16, jnp.float16) else f"it does not compute in {dtype}"


class DeltaNet(NamedTuple):
    """Likewise."""

    key_heads: int
    key_features: int
    heads: int
    features: int

    def operands(self, length: int, dtype: np.dtype, first: np.ndarray) -> list[np.ndarray]:
        query, key = (_noise(i, length, *self[:2], dtype) for i in (0, 1))
        decay, strength = (
            np.abs(_noise(i, length, self.heads, 1, np.dtype("f4")))[..., 0] for i in (3, 4)
        )
        value = _noise(2, length, *self[2:], dtype)
        return [query, key, value, -decay / 32, np.tanh(strength), first]

    def obstacle(self, name: str, dtype: np.dtype) -> str | None:
        return recurrence.obstacle(self.key_features, dtype)


class Contest(NamedTuple):
    """The implementations of one mixer, from the preferred one to the plain one, and its shapes."""

    title: str
    implementations: Mapping[str, Callable[..., jax.Array]]
    shapes: list[Any]

    @classmethod
    def of_attention(cls, config: Config) -> "Contest":
        layers = (x for x in config.all_layers if x.mixer == "attention")
        shapes = {Attention(config.heads, x.kv_heads, x.head_dim) for x in layers}
        return cls("attention", attention.IMPLEMENTATIONS, sorted(shapes))

    @classmethod
    def of_delta_net(cls, config: Config) -> "Contest":
        sizes = config.delta_key_heads, config.delta_key_dim
        shape = DeltaNet(*sizes, config.delta_value_heads, config.delta_value_dim)
        is_used = any(x.mixer == "delta_net" for x in config.all_layers)
        return cls("delta_net", delta_net.IMPLEMENTATIONS, [shape] if is_used else [])

    @property
    def plain(self) -> str:
        return list(self.implementations)[-1]

    def choose(self, wanted: str | None, length: int, dtype: np.dtype) -> str:
        """`wanted`, or without one the quickest that is right."""
        if wanted and (obstacle := self.obstacle(wanted, length, dtype)):
            raise InputError(f"{self.title}={wanted!r} cannot be used: {obstacle}")
        if wanted or not self.shapes or jax.default_backend() != "gpu":
            return wanted or self.plain
        obstacles = {name: self.obstacle(name, length, dtype) for name in self.implementations}
        best, *others = (name for name, obstacle in obstacles.items() if not obstacle)
        if best == self.plain:
            reasons = "; ".join(f"{name}: {x}" for name, x in obstacles.items() if x)
            _report_once(f"{self.title} is {best}, as no other can be used ({reasons})")
        for name in others if jax.process_count() == 1 else ():  # All must run one program.
            if MARGIN * self.seconds(name, length, dtype) < self.seconds(best, length, dtype):
                best = name
        return best

    def static_obstacle(self, name: str, dtype: np.dtype) -> str | None:
        """One that holds for any card."""
        found = (shape.obstacle(name, dtype) for shape in self.shapes if name != self.plain)
        return next(filter(None, found), None)

    def obstacle(self, name: str, length: int, dtype: np.dtype) -> str | None:
        if name == self.plain:
            return None
        if obstacle := self.static_obstacle(name, dtype):
            return obstacle
        if jax.default_backend() != "gpu":
            return "JAX sees no GPU"
        pair = self.implementations[name], self.implementations[self.plain]
        # Only cuDNN may refuse a length.
        trials = (
            _apart(_flaw, *pair, x, length if name == "cudnn" else 0, dtype) for x in self.shapes
        )
        return next(filter(None, trials), None)

    def seconds(self, name: str, length: int, dtype: np.dtype) -> float:
        """Of forward and backward on two rows, once for each kind of layer."""
        mix, length = self.implementations[name], min(length, MOST_TIMED_LENGTH)
        return sum(_apart(_seconds, mix, shape, length, dtype) for shape in self.shapes)


@functools.cache
def _report_once(text: str) -> None:
    log.warning("jaxoffload: %s", text)


@functools.cache
def _apart(trial: Callable[..., Any], *arguments: Any) -> Any:
    """Once, and away from the caller's trace and mesh."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial, *arguments).result()


def _flaw(mix: Callable, plain: Callable, shape: Any, length: int, dtype: np.dtype) -> str | None:
    try:
        if length:
            operands = shape.operands(1, dtype, _firsts(1, shape)[0])
            types = [jax.ShapeDtypeStruct((1, length, *x.shape[2:]), x.dtype) for x in operands]
            _passes.lower(mix, *types).compile()
        return _apart(_disagreement, mix, plain, shape, dtype)
    except Exception as error:  # A missing library, JAX's checks and XLA each raise another kind.
        return f"{type(error).__name__}: {error}".splitlines()[0]


def _disagreement(mix: Callable, plain: Callable, shape: Any, dtype: np.dtype) -> str | None:
    """With the plain form in float32."""
    names = ["output", *(f"{x} gradient" for x in ("query", "key", "value", "decay", "strength"))]
    for first in _firsts(TRIAL_LENGTH, shape):
        *inputs, _ = shape.operands(TRIAL_LENGTH, dtype, first)
        ours, exact = _passes(mix, *inputs, first), _passes(plain, *map(np.float32, inputs), first)
        for name, got, want in zip(names, *jax.device_get((ours, exact)), strict=False):
            norms = lambda x: np.linalg.norm(x.reshape(*x.shape[:2], -1), axis=2)
            errors, sizes = norms(np.float32(got) - want), norms(want)
            # Some tokens' gradients are zero, but for rounding.
            if not (error := (errors / np.maximum(sizes, sizes.mean())).max()) <= TOLERANCE:
                return f"in a trial, its {name} was {error:.0%} off that of the plain form"
    return None


def _seconds(mix: Callable, shape: Any, length: int, dtype: np.dtype) -> float:
    """Infinite if it fails at this size, as for lack of memory."""
    times = []
    try:
        operands = jax.device_put(shape.operands(length, dtype, _firsts(length, shape)[0]))
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            jax.block_until_ready(_passes(mix, *operands))
            times.append(time.perf_counter() - began)
    except (jax.errors.JaxRuntimeError, ValueError):
        return np.inf
    return min(times)


def _firsts(length: int, shape: Any) -> list[np.ndarray]:
    """Batches of two rows. Attention also gets a window, and rows of one example alone."""
    index, span = np.arange(length, dtype=np.int32), max(length // 3, 1)
    packed, whole = index - index % span, 0 * index
    if isinstance(shape, DeltaNet):
        return [np.stack([packed, whole])]
    return [np.stack([packed, np.maximum(index - span, 0)]), np.stack([whole, whole])]


def _noise(seed: int, length: int, heads: int, features: int, dtype: np.dtype) -> np.ndarray:
    shape = 2, length, heads, features
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
def _passes(mix: Callable[..., jax.Array], *operands: jax.Array) -> tuple[jax.Array, ...]:
    """The output, and the gradients of all the operands but the last."""
    *inputs, first = operands
    out, backward = jax.vjp(lambda *x: mix(*x, first), *inputs)
    d_out = jax.random.rademacher(jax.random.key(0), out.shape).astype(out.dtype)
    return out, *backward(d_out)
