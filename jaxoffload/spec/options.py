"""The Trainer's options, checked before anything is allocated."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload import _host
from jaxoffload._types import PyTree


@dataclass(frozen=True)
class Delay:
    """Runs each host update while the device computes the next gradient.

    Let w[n] be the master weights after n updates, skipped ones included. Update n, counted from 0,
    takes its gradient at

        w[n]                    while n <= warmup, and from then on at
        w[n - 1]                with lookahead=False, the rule of the ZeRO-Offload paper, or at
        w[n - 1] + forecast     by default,

    where the forecast is what update n - 1 would be if its gradient, as clipped, equalled the last
    finite one before it. It is zero until there is one. The master weights never include it.

    Args:
        warmup: How many updates the device waits for first. Early steps suffer most from a delay.
        lookahead: Whether the device's weights include the forecast.
    """

    warmup: int = 40
    lookahead: bool = True

    def __post_init__(self) -> None:
        require_count("Delay's warmup", self.warmup, least=0)
        if not isinstance(self.lookahead, bool):
            raise TypeError(f"Delay's lookahead must be True or False, not {self.lookahead!r}")


class Allowance(NamedTuple):
    """A `host_memory` that a job has been fitted to, so that its Trainer makes the same count."""

    total: int
    process_bytes: int  # What the fit took the process to hold.


@dataclass
class Options:
    """See `Trainer` for their meanings."""

    has_aux: bool = False
    compute_dtype: Any = jnp.bfloat16
    clip_norm: float | None = None
    accumulate: int = 1
    delay: Delay | None = None
    trainable: PyTree = None
    transfer: str = "pinned"
    stream_params: bool = False
    state_dtype: Any = None
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | None = None
    param_specs: PyTree = None
    state_dir: Any = None
    host_memory: Any = None
    offload_activations: bool = False
    borrow_frozen: bool = False
    process_bytes: int = 0  # From an `Allowance`.

    def __post_init__(self) -> None:
        self.compute_dtype = _dtype("compute_dtype", self.compute_dtype, "float16")
        if self.state_dtype is not None:
            self.state_dtype = _dtype("state_dtype", self.state_dtype, "int8")
        if self.state_dir is not None:
            self.state_dir = _host.local_path(self.state_dir, "state_dir")
        if isinstance(self.host_memory, Allowance):
            self.host_memory, self.process_bytes = self.host_memory
        if self.host_memory is not None:
            self.host_memory = _host.parse_bytes(self.host_memory, "host_memory")
        if self.clip_norm is not None:
            if isinstance(self.clip_norm, str | bool) or not self.clip_norm > 0:
                raise ValueError(f"clip_norm must be positive or None, not {self.clip_norm!r}")
            self.clip_norm = float(self.clip_norm)
        require_count("accumulate", self.accumulate, least=1)
        if not isinstance(self.delay, Delay | None):
            raise TypeError(f"delay must be jaxoffload.Delay(...) or None, not {self.delay!r}")
        if self.transfer not in ("pinned", "direct", "callback"):
            raise ValueError(
                f"transfer must be 'pinned', 'direct' or 'callback', not {self.transfer!r}"
            )
        if self.stream_params and self.transfer == "callback":
            raise ValueError("stream_params=True needs transfer='pinned' or 'direct'")
        if self.offload_activations and self.transfer != "direct":
            raise ValueError("offload_activations=True needs transfer='direct'")
        if self.mesh is None and self.param_specs is not None:
            raise ValueError("param_specs needs a mesh")

    @property
    def scales_loss(self) -> bool:
        return self.compute_dtype == jnp.float16

    def delays(self, update: int) -> bool:
        """Whether the device goes on without waiting for this update."""
        return self.delay is not None and update >= int(self.delay.warmup)

    def forecasts(self, update: int) -> bool:
        """Whether this update also forecasts the next, which the device will not wait for."""
        return self.delay is not None and self.delay.lookahead and self.delays(update + 1)


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def require_weight(value: Any) -> float:
    """Sums of weighted gradients are kept in float32, which bounds the weights."""
    is_number = hasattr(value, "__float__") and np.ndim(value) == 0 and not isinstance(value, str)
    if not is_number:
        raise TypeError(f"weight must be a number, not {value!r}")
    if not ((weight := float(value)) == 0 or 1e-12 <= weight <= 1e12):
        raise ValueError(f"weight must be 0 or between 1e-12 and 1e12, not {weight}")
    return weight


def _dtype(name: str, value: Any, *also: str) -> jnp.dtype:
    allowed = ("float32", "bfloat16", *also)
    try:
        if (dtype := jnp.dtype(value)).name in allowed:
            return dtype
    except TypeError:
        pass
    raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
