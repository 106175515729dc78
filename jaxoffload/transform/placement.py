"""Where the moments live."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxoffload import _host
from jaxoffload._compat import internals
from jaxoffload.ffi.spaces import Space, is_on_host, to_space

PINNED = "pinned_host"
STATES_WITH_MOMENTS = (optax.ScaleByAdamState, optax.ScaleByLionState, optax.ScaleByRssState)

_already_on_host = contextvars.ContextVar("already_on_host", default=False)


def offloads(platform: str | None = None) -> bool:
    """Whether moments belong in pinned memory on `platform`, by default that of new arrays."""
    if _already_on_host.get():
        return False
    return _host.switch("JAXOFFLOAD_PINNED") or (platform or default_device().platform) != "cpu"


@contextlib.contextmanager
def on_cpu_device() -> Iterator[None]:
    """Computes on the CPU device, where moments are ordinary arrays whatever the settings."""
    token = _already_on_host.set(True)
    try:
        with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield
    finally:
        _already_on_host.reset(token)


def default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def to_host(opt_state: Any) -> Any:
    """Returns `opt_state` with its moments in pinned host memory, and all else as it was.

    Use it after restoring a checkpoint. The tree may be anything that holds an optimizer state,
    such as a `TrainState`, and its leaves may be arrays, `jax.ShapeDtypeStruct`s or shardings.
    On the CPU backend, where all memory is the host's, nothing moves.
    """

    def move(node: Any) -> Any:
        if not _holds_moments(node):
            return node
        return jax.tree.map_with_path(
            lambda path, leaf: leaf if _key_name(path[0]) == "count" else pin(leaf), node
        )

    return jax.tree.map(move, opt_state, is_leaf=_holds_moments)


def pin(leaf: Any) -> Any:
    """One moment, or its type or sharding, moved to the host."""
    if isinstance(leaf, jax.core.Tracer):
        return to_space(leaf, Space.Host) if offloads() else leaf
    if isinstance(leaf, jax.sharding.Sharding):
        return leaf.with_memory_kind(PINNED) if offloads(_platform(leaf)) else leaf
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return leaf

    sharding = getattr(leaf, "sharding", None)
    if not offloads(_platform(sharding)):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(sharding=_named(sharding).with_memory_kind(PINNED))
    if sharding is None:
        sharding = jax.device_put(0, default_device()).sharding
    if _platform(sharding) == "cpu":
        internals.let_pinned_cpu_arrays_be_sharded()
    # Orbax restores pinned arrays that JAX types as the device's. Only a copy gets the right type.
    return jax.device_put(leaf, sharding.with_memory_kind(PINNED), may_alias=is_on_host(leaf))


def _holds_moments(node: Any) -> bool:
    """Optax's states, also as the dictionaries that NNX and checkpoint libraries make of them."""
    if isinstance(node, Mapping):
        return any(set(node) == set(state._fields) for state in STATES_WITH_MOMENTS)
    return isinstance(node, STATES_WITH_MOMENTS)


def _key_name(key: Any) -> Any:
    return getattr(key, "name", None) or getattr(key, "key", None)


def _platform(sharding: Any) -> str | None:
    if sharding is None or isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None
    return next(iter(sharding.device_set)).platform


def _named(sharding: Any) -> jax.sharding.Sharding:
    """JAX reads the memory kind of a ShapeDtypeStruct only from a NamedSharding."""
    if isinstance(sharding, jax.NamedSharding) or (sharding and sharding.num_devices > 1):
        return sharding
    devices = list(sharding.device_set) if sharding else [default_device()]
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("device",)), jax.P())
