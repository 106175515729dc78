"""Which implementation runs on this GPU: the quickest of those that agree with the plain one.

What a kernel or cuDNN can do depends on the card and on versions, so each is tried on first use.
"""

import functools
import itertools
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
from jaxoffload.llm.network import attention, delta_net, norms, ragged
from jaxoffload.llm.network.layer import Implementations
from jaxoffload.llm.triton_kernels import flash, launching, recurrence, rms

TRIAL_LENGTH = 383  # Odd, and several blocks of any implementation.
MOST_TIMED_LENGTH = 8192  # A longer row would only take more memory to tell the same.
TOLERANCE = 0.04  # Of each token's vector. Rounding to bfloat16 makes about a tenth of this.
MARGIN = 1.1  # A later candidate must be so much quicker, or noise would change the choice.
ROUNDS = 3

log = logging.getLogger("jaxoffload")


class Case(NamedTuple):
    """The arguments of one call, in their order. The inputs that are floats get gradients."""

    inputs: Mapping[str, Any]
    constants: tuple[Any, ...] = ()

    def run(self, fn: Callable[..., jax.Array]) -> tuple[jax.Array, ...]:
        return _passes(fn, self.constants, list(self.inputs.values()))


class Attention(NamedTuple):
    """The shapes of one kind of layer, from which a trial makes its operands."""

    heads: int
    kv_heads: int
    features: int
    has_sinks: bool = False

    def cases(self, length: int, dtype: np.dtype) -> list[Case]:
        """Packed and windowed rows, and then rows of one example, for which cuDNN has no mask."""
        sizes = self.heads, self.kv_heads, self.kv_heads
        query, key, value = (
            _noise(i, length, (n, self.features), dtype) for i, n in enumerate(sizes)
        )
        packed, windowed, whole = _firsts(length)
        inputs = {"query": query, "key": key, "value": value}
        sinks = {"sinks": np.linspace(-2, 4, self.heads, dtype="f4")} if self.has_sinks else {}
        firsts = np.stack([packed, windowed]), np.stack([whole, whole])
        return [Case(inputs | {"first": first} | sinks) for first in firsts]

    def obstacle(self, name: str, dtype: np.dtype) -> str | None:
        if name == "fused":
            return flash.obstacle(self.features, dtype)
        if self.has_sinks:
            return "it has no attention sinks"
        return None if dtype in (jnp.bfloat16, jnp.float16) else f"it does not compute in {dtype}"


class DeltaNet(NamedTuple):
    """Likewise."""

    keys: tuple[int, int]  # Heads and features.
    values: tuple[int, int]

    def cases(self, length: int, dtype: np.dtype) -> list[Case]:
        rate = lambda seed: np.abs(_noise(seed, length, self.values[:1], np.dtype(np.float32)))
        inputs = {
            "query": _noise(0, length, self.keys, dtype),
            "key": _noise(1, length, self.keys, dtype),
        }
        inputs["value"] = _noise(2, length, self.values, dtype)
        inputs |= {"decay": -rate(3) / 32, "strength": np.tanh(rate(4))}
        packed, _, whole = _firsts(length)
        return [Case(inputs | {"first": np.stack([packed, whole])})]

    def obstacle(self, name: str, dtype: np.dtype) -> str | None:
        return recurrence.obstacle(self.keys[1], dtype)


class Norm(NamedTuple):
    """Likewise."""

    features: int
    epsilon: float

    def cases(self, length: int, dtype: np.dtype) -> list[Case]:
        x = _noise(0, length, (self.features,), dtype)
        return [Case({"input": x, "scale": np.float32(x[0, 0])}, constants=(self.epsilon,))]

    def obstacle(self, name: str, dtype: np.dtype) -> str | None:
        return rms.obstacle(self.features, dtype)


class Experts(NamedTuple):
    """Likewise, for one of their two matrices. A kernel is the same for any number of them."""

    inputs: int
    outputs: int
    inputs_first: bool

    def cases(self, length: int, dtype: np.dtype) -> list[Case]:
        """One group is empty and some rows are in none. The second case adds to a sum."""
        rows = _noise(0, length, (self.inputs,), dtype).reshape(-1, self.inputs)
        shape = (self.inputs, self.outputs) if self.inputs_first else (self.outputs, self.inputs)
        matrices = (_noise(1, 2, shape, np.dtype("f4")) * self.inputs**-0.5).reshape(-1, *shape)
        bounds = (len(rows) * np.array([0, 0.6, 0.6, 0.65, 0.9])).astype(np.int32)
        inputs = {"rows": rows, "matrices": matrices.astype(dtype), "bounds": bounds}
        return [Case(inputs | {"sum": x}, (self.inputs_first,)) for x in (None, 64 * matrices)]

    def obstacle(self, name: str, dtype: np.dtype) -> str | None:
        return launching.obstacle(dtype)


def has_gpu() -> bool:
    """Whether new arrays go to one."""
    chosen = jax.config.values["jax_default_device"]
    return jax.default_backend() == "gpu" and getattr(chosen, "platform", chosen) != "cpu"


def choose(
    config: Config, length: int, dtype: np.dtype, wanted: Mapping[str, str | None]
) -> Implementations:
    """For each part, the one that is `wanted` or else the quickest. Raises `InputError`."""
    return Implementations(
        *(x.choose(wanted.get(x.title), length, dtype) for x in contests(config))
    )


def assume(config: Config, dtype: np.dtype, attention: str | None) -> Implementations:
    """For a GPU that is absent: our kernels wherever they apply, unless `attention` is another."""
    first, *others = contests(config)
    return Implementations(first.assume(attention, dtype), *(x.assume(None, dtype) for x in others))


def contests(config: Config) -> list["Contest"]:
    """One for each field of `Implementations`."""
    layers = [x for x in config.all_layers if x.mixer == "attention"]
    attentions = {Attention(config.heads, x.kv_heads, x.head_dim, config.sinks) for x in layers}
    widths, nets = {config.width}, []
    if config.qk_norm == "head":
        widths |= {x.features for x in attentions}
    elif config.qk_norm:
        widths |= {count * x.features for x in attentions for count in (x.heads, x.kv_heads)}
    if len(layers) < config.layers:
        keys = config.delta_key_heads, config.delta_key_dim
        nets.append(DeltaNet(keys, (config.delta_value_heads, config.delta_value_dim)))
        widths.add(config.delta_value_dim)
    sizes = [] if config.norm == "layer" else [Norm(x, config.norm_eps) for x in sorted(widths)]
    matrices = (config.width, 2 * config.expert_width), (config.expert_width, config.width)
    experts = [Experts(*x, config.experts_inputs_first) for x in matrices if config.experts]
    return [
        Contest("attention", attention.IMPLEMENTATIONS, sorted(attentions)),
        Contest("delta_net", delta_net.IMPLEMENTATIONS, nets),
        Contest("norm", norms.IMPLEMENTATIONS, sizes),
        Contest("experts", ragged.IMPLEMENTATIONS, experts),
    ]


class Contest(NamedTuple):
    """The implementations of one part, from the preferred one to the plain one, and its shapes."""

    title: str
    implementations: Mapping[str, Callable[..., jax.Array]]
    shapes: list[Any]

    @property
    def plain(self) -> str:
        return list(self.implementations)[-1]

    def choose(self, wanted: str | None, length: int, dtype: np.dtype) -> str:
        """`wanted`, or without one the quickest that is right."""
        if wanted and (obstacle := self.obstacle(wanted, length, dtype)):
            raise InputError(f"{self.title}={wanted!r} cannot be used: {obstacle}")
        if wanted or not self.shapes or not has_gpu():
            return wanted or self.plain
        obstacles = {name: self.obstacle(name, length, dtype) for name in self.implementations}
        best, *others = (name for name, obstacle in obstacles.items() if not obstacle)
        if best == self.plain and dtype != np.float32:
            reasons = "; ".join(f"{name}: {x}" for name, x in obstacles.items() if x)
            _report_once(f"{self.title} is {best}, as no other can be used ({reasons})")
        for name in others if jax.process_count() == 1 else ():  # All must run one program.
            if MARGIN * self.seconds(name, length, dtype) < self.seconds(best, length, dtype):
                best = name
        return best

    def assume(self, wanted: str | None, dtype: np.dtype) -> str:
        obstacle = self.static_obstacle("fused", dtype)
        if obstacle and wanted == "fused":
            raise InputError(f"{self.title}={wanted!r} cannot be used: {obstacle}")
        return wanted or (self.plain if obstacle or not self.shapes else "fused")

    def static_obstacle(self, name: str, dtype: np.dtype) -> str | None:
        """One that holds for any card."""
        found = (shape.obstacle(name, dtype) for shape in self.shapes if name != self.plain)
        return next(filter(None, found), None)

    def obstacle(self, name: str, length: int, dtype: np.dtype) -> str | None:
        if name == self.plain:
            return None
        if obstacle := self.static_obstacle(name, dtype):
            return obstacle
        if not has_gpu():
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


def _flaw(fn: Callable, plain: Callable, shape: Any, length: int, dtype: np.dtype) -> str | None:
    try:
        if length:  # A row of that length must compile.
            inputs, constants = shape.cases(1, dtype)[0]
            row = lambda x: jax.ShapeDtypeStruct((1, length, *x.shape[2:]), x.dtype)
            _passes.lower(fn, constants, list(map(row, inputs.values()))).compile()
        return _apart(_disagreement, fn, plain, shape, dtype)
    except Exception as error:  # A missing library, JAX's checks and XLA each raise another kind.
        return f"{type(error).__name__}: {error}".splitlines()[0]


def _disagreement(fn: Callable, plain: Callable, shape: Any, dtype: np.dtype) -> str | None:
    """With the plain form in float32."""

    def by_token(x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(x.reshape(*x.shape[:2], -1) if x.ndim > 1 else x, axis=-1)

    for case in shape.cases(TRIAL_LENGTH, dtype):
        floats = {name: np.float32(x) for name, x in case.inputs.items() if _is_float(x)}
        exact = case._replace(inputs={**case.inputs, **floats})
        names = ["output", *(f"{name} gradient" for name in floats)]
        results = jax.device_get((case.run(fn), exact.run(plain)))
        for name, got, want in zip(names, *results, strict=True):
            errors, sizes = by_token(np.float32(got) - want), by_token(want)
            # Some tokens' gradients are zero, but for rounding.
            if not (error := (errors / np.maximum(sizes, sizes.mean() or 1)).max()) <= TOLERANCE:
                return f"in a trial, its {name} was {error:.0%} off that of the plain form"
    return None


def _seconds(fn: Callable, shape: Any, length: int, dtype: np.dtype) -> float:
    """Infinite if it fails at this size, as for lack of memory."""
    case, times = shape.cases(length, dtype)[0], []
    try:
        case = case._replace(inputs={name: jax.device_put(x) for name, x in case.inputs.items()})
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            jax.block_until_ready(case.run(fn))
            times.append(time.perf_counter() - began)
    except (jax.errors.JaxRuntimeError, ValueError):
        return np.inf
    return min(times)


def _firsts(length: int) -> tuple[np.ndarray, ...]:
    """Of a row that is packed, one with a window, and one with a single example."""
    index, span = np.arange(length, dtype=np.int32), max(length // 3, 1)
    return index - index % span, np.maximum(index - span, 0), 0 * index


def _noise(seed: int, length: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return (
        np.random.default_rng(seed).standard_normal((2, length, *shape), np.float32).astype(dtype)
    )


def _is_float(x: Any) -> bool:
    return x is not None and jnp.issubdtype(x.dtype, jnp.floating)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _passes(
    fn: Callable[..., jax.Array], constants: tuple[Any, ...], inputs: list[Any]
) -> tuple[jax.Array, ...]:
    """The output, and the inputs' gradients for a cotangent that is the same in any dtype."""
    out, backward = jax.vjp(lambda *x: fn(*x, *constants), *inputs)
    scattered = jax.lax.iota(jnp.uint32, out.size) * np.uint32(0x9E3779B1)
    gradients = backward(((scattered >> 24) / 128 - 1).reshape(out.shape).astype(out.dtype))
    return out, *itertools.compress(gradients, map(_is_float, inputs))
