"""Rotary position embeddings: their frequencies for each `rope_type`, and the rotation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.llm.guards import require_positive

ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """Feature i of a head is paired with feature i + len(frequencies). Any beyond those stay.

    Attributes:
        gain: Multiplies the cosines and sines.
        original_context: What the model was first trained on.
        long_frequencies: For an example that is longer than that, if it has others.
        query_growth: A query grows by this times the log of how many such contexts precede it.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    original_context: float = math.inf
    long_frequencies: tuple[float, ...] | None = None
    query_growth: float = 0.0


class Rotation(NamedTuple):
    """For each token, in float32: [rows, length, 1, frequencies], and 1 in place of those."""

    cos: jax.Array
    sin: jax.Array
    query_scale: jax.Array | None


def rotation(rope: Rope, positions: jax.Array, lengths: jax.Array) -> Rotation:
    """`lengths` has, for each token, the length of its example."""
    times, frequencies = positions[..., None, None].astype(jnp.float32), _array(rope.frequencies)
    if rope.long_frequencies:
        is_long = lengths[..., None, None] > rope.original_context
        frequencies = jnp.where(is_long, _array(rope.long_frequencies), frequencies)
    angles, growth = times * frequencies, None
    if rope.query_growth:
        growth = 1 + rope.query_growth * jnp.log1p(times // rope.original_context)
    return Rotation(rope.gain * jnp.cos(angles), rope.gain * jnp.sin(angles), growth)


def rotate(x: jax.Array, by: Rotation, scale: jax.Array | float | None = None) -> jax.Array:
    """Rotates and scales [rows, length, heads, features], and rounds once."""
    half = by.cos.shape[-1]
    a, b, rest = jnp.split(x, [half, 2 * half], -1)
    parts = [a * by.cos - b * by.sin, b * by.cos + a * by.sin, rest.astype(jnp.float32)]
    parts = [y if scale is None else y * scale for y in parts if y.size]
    return jnp.concatenate([y.astype(x.dtype) for y in parts], -1)


def _array(values: tuple[float, ...]) -> jax.Array:
    return jnp.asarray(np.array(values, np.float32))


class _Parameters:
    """A config's `rope_parameters`. Each is taken once, so that those left over can be refused."""

    def __init__(self, values: dict[str, Any], name: str, head_dim: int, context: int) -> None:
        self.left = {key: value for key, value in values.items() if value is not None}
        self.name, self.head_dim, self.context = name, head_dim, context
        self.theta, self.features = self.take("rope_theta"), head_dim

    def take(self, key: str, default: float | None = None) -> float:
        require_positive(self.name, key, value := self.left.pop(key, default))
        return float(value)

    def frequencies(self) -> np.ndarray:
        return self.theta ** -(np.arange(0, self.features, 2) / self.features)


def _llama3(p: _Parameters) -> Rope:
    """Slows the rotations whose wavelength is long beside the original context."""
    bounds = [p.take("low_freq_factor"), p.take("high_freq_factor")]
    if bounds[1] <= bounds[0]:
        raise InputError(f"{p.name} has a high_freq_factor that does not exceed its low one")
    kept = np.interp(p.frequencies() * p.take(ORIGINAL) / (2 * np.pi), bounds, [0, 1])
    return Rope(tuple(p.frequencies() * (kept + (1 - kept) / p.take("factor"))))


def _yarn(p: _Parameters) -> Rope:
    """Likewise, with a ramp over the features' numbers, and sharper scores (Peng et al., 2023)."""
    original = p.take(ORIGINAL)
    factor = p.take("factor", p.context / original)
    turns = np.array([p.take("beta_fast", 32), p.take("beta_slow", 1)])
    low, high = p.features / 2 * np.log(original / (2 * np.pi * turns)) / np.log(p.theta)
    if p.left.pop("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, p.features - 1)
    slowed = np.clip((np.arange(p.features // 2) - low) / (high - low or 0.001), 0, 1)

    weights = [p.take(key) for key in ("mscale", "mscale_all_dim") if p.left.get(key)]
    above, below = weights if len(weights) == 2 else (1, 0)
    sharpening = 0.1 * math.log(max(factor, 1))
    gain = p.take("attention_factor", (1 + above * sharpening) / (1 + below * sharpening))
    return Rope(tuple(p.frequencies() * (1 - slowed + slowed / factor)), gain, original)


def _longrope(p: _Parameters) -> Rope:
    """One factor for each frequency, from one list for short examples and another for long ones."""

    def slowed(key: str) -> tuple[float, ...]:
        factors, count = p.left.pop(key, None), p.features // 2
        if not isinstance(factors, list) or len(factors) != count:
            raise InputError(f"{p.name} needs a {key} of {count} numbers for its RoPE")
        for factor in factors:
            require_positive(p.name, key, factor)
        return tuple(p.frequencies() / factors)

    original = p.take(ORIGINAL)
    stretch = math.log(max(p.take("factor", p.context / original), 1), max(original, 2))
    gain = p.take("attention_factor", math.sqrt(1 + stretch))
    return Rope(slowed("short_factor"), gain, original, slowed("long_factor"))


def _proportional(p: _Parameters) -> Rope:
    """The whole head's frequencies, of which all but the fastest are zero."""
    index = np.arange(0, p.head_dim, 2)
    frequencies = p.theta ** -(index / p.head_dim) / p.take("factor", 1)
    return Rope(tuple(np.where(index + 1 < p.features, frequencies, 0)))


TYPES: dict[str, Callable[[_Parameters], Rope]] = {
    "default": lambda p: Rope(tuple(p.frequencies())),
    "linear": lambda p: Rope(tuple(p.frequencies() / p.take("factor"))),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def read(
    values: dict[str, Any], name: str, head_dim: int, context: int, extra_keys: tuple[str, ...]
) -> Rope:
    """From `rope_parameters`, which may have the `extra_keys` that the model's family reads."""
    p = _Parameters(values, name, head_dim, context)
    kind = p.left.pop("rope_type", p.left.pop("type", None))
    if not isinstance(kind, str) or kind not in TYPES:
        raise InputError(f"{name} has rope_type={kind!r}; supported are {', '.join(TYPES)}")
    if kind == "proportional" or "partial_rotary_factor" in extra_keys:
        p.features = int(head_dim * p.take("partial_rotary_factor", 1))
    if (
        head_dim % 2
        or (kind != "proportional" and p.features % 2)
        or not 0 < p.features <= head_dim
    ):
        raise InputError(f"{name} has head_dim={head_dim}, but RoPE needs an even part of it")

    original = p.left.get(ORIGINAL)
    rope = TYPES[kind](p)
    if "llama_4_scaling_beta" in extra_keys and p.left.get("llama_4_scaling_beta"):
        growth = p.take("llama_4_scaling_beta")
        rope = Rope(rope.frequencies, rope.gain, p.take(ORIGINAL, original), None, growth)
    for key, value in p.left.items():
        if key not in extra_keys and (key, value) != ("partial_rotary_factor", 1):
            raise InputError(f"{name} has {key}={value!r} for its RoPE, which is not supported")
    return rope
