"""How much host memory a Trainer takes, worked out before any is taken."""

import math
from typing import Any, NamedTuple

import jax

from jaxoffload import _machine, _trees
from jaxoffload._machine import format_bytes
from jaxoffload.model.leaves import Model
from jaxoffload.model.options import Options


class Footprint(NamedTuple):
    """Bytes over all processes."""

    host: int
    pinned: int  # Part of `host`.
    weights: int  # In the compute dtype; also the size of one gradient.


def nbytes(tree: Any) -> int:
    types = map(_trees.stored_type, jax.tree.leaves(tree))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in types)


def measure(model: Model, options: Options, state_types: Any, is_fused: bool) -> Footprint:
    count = sum(leaf.layout.size for leaf in model.trained)
    weights = count * options.compute_dtype.itemsize
    moving = 2 * weights * (2 if options.delay else 1)  # Gradients down and weights up.
    state = 4 * count + nbytes(state_types)
    if not is_fused:  # Its results stand beside the old state until all are computed.
        state = 2 * state + 4 * count * bool(options.delay)
    accumulated = 4 * count * (options.accumulate > 1)
    host = state + accumulated + moving + nbytes([leaf.type for leaf in model.frozen])
    pinned = moving + nbytes([leaf.type for leaf in model.frozen if leaf.is_streamed])
    return Footprint(host, pinned * (options.transfer == "pinned"), weights)


def require_room(footprint: Footprint, model: Model, options: Options, share: float) -> None:
    """Raises unless this host has room for its `share` of the footprint."""
    needed = footprint.host
    if model.platform == "cpu" and not options.stream_params:
        needed += footprint.weights  # The device's copy is in the same memory.
    needed = math.ceil(needed * share)
    available, limit = _machine.memory_limit()
    if needed > available:
        raise MemoryError(
            f"this model needs {needed} bytes ({format_bytes(needed)}) of host memory, but "
            f"{limit} leaves {format_bytes(available)}. state_dtype=jnp.bfloat16, delay=None and "
            "accumulate=1 each save up to 4 bytes a parameter, and frozen leaves take no state."
        )
