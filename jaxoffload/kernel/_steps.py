"""The kernel's entry points. Each takes one array or a list of them, and releases the GIL."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxoffload import _native
from jaxoffload.kernel.chunks import Positions, Scalars, Task
from jaxoffload.kernel.rules import Adam

Arrays = np.ndarray | Sequence[np.ndarray]


def adam_step(
    params: Arrays,
    grads: Arrays,
    mu: Arrays,
    nu: Arrays,
    *,
    step: int,
    learning_rate: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    grad_scale: float = 1.0,
    out: Arrays | None = None,
    offset: int = 0,
) -> None:
    """Takes one AdamW step in place, in a single pass over memory.

        g = grad_scale * grads
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        direction = (mu / (1 - b1**step)) / (sqrt(nu / (1 - b2**step)) + eps)
        params -= learning_rate * (direction + weight_decay * params)

    Args:
        params: float32 weights.
        grads: float32, bfloat16 or float16. Only read.
        mu, nu: The moments. If `nu` is bfloat16, bfloat16 moments are rounded stochastically.
        step: The number of this update, counted from 1.
        out: Receives the new weights in its own dtype, rounded to nearest even.
        offset: The position in the whole model of the first element; a list's arrays follow one
            another. Stochastic rounding depends on `step` and the positions alone.

    Raises:
        TypeError, ValueError: An argument is unfit. Nothing has been written.
    """
    step, offset = _whole("step", step, least=1), _whole("offset", offset, least=0)
    rule = Adam(_real("b1", b1, 0, 1), _real("b2", b2, 0, 1), _real("eps", eps, 0))
    rate, decay = _real("learning_rate", learning_rate), _real("weight_decay", weight_decay)
    scalars = Scalars(rule.coefficients(step), rate, decay)
    leaves = _as_list(params)
    absent = [None] * len(leaves)
    others = {"grads": grads, "mu": mu, "nu": nu, "out": absent if out is None else out}
    columns = [_as_many(name, arrays, len(leaves)) for name, arrays in others.items()]
    positions = _positions(leaves, offset) if _is_compact(_as_list(nu)) else absent
    tasks = [
        Task(grad, [leaf], [first, second], target, scalars, None, step, where)
        for leaf, grad, first, second, target, where in zip(
            leaves, *columns, positions, strict=True
        )
    ]
    scale = _real("grad_scale", grad_scale)
    _native.update(rule.name, tasks, scale, rule.moments, indexed=_is_list(params))


def squared_norm(grads: Arrays) -> float:
    """The sum of squares, in the range of a double: not finite exactly when some element is not."""
    return _native.squared_norm(_as_list(grads), indexed=_is_list(grads))[0]


def _is_list(arrays: Arrays) -> bool:
    return isinstance(arrays, list | tuple)


def _as_list(arrays: Any) -> list[np.ndarray]:
    return list(arrays) if _is_list(arrays) else [arrays]


def _as_many(name: str, arrays: Any, count: int) -> list[np.ndarray]:
    if len(leaves := _as_list(arrays)) != count:
        raise ValueError(f"{name} has {len(leaves)} arrays, but params has {count}")
    return leaves


def _is_compact(nu: list[np.ndarray]) -> bool:
    dtypes = [getattr(leaf, "dtype", None) for leaf in nu]
    if any(dtype == np.float16 for dtype in dtypes):
        raise TypeError("nu has dtype float16, too narrow for squares; use float32 or bfloat16")
    return any(dtype == ml_dtypes.bfloat16 for dtype in dtypes)


def _positions(leaves: list[np.ndarray], offset: int) -> list[Positions]:
    sizes = list(map(np.size, leaves))
    row = np.array([offset], np.uint64)  # The leaves follow one another in a single row.
    firsts = list(itertools.accumulate(sizes, initial=0))
    return [Positions(row, firsts[-1], first) for first in firsts[:-1]]


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(np.asarray(value)[()], numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, not {value}")
    return int(value)


def _real(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or np.ndim(value):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (abs(number := float(value)) <= float(np.finfo(np.float32).max)):
        raise ValueError(f"{name} must be finite in float32, not {value}")
    if not least <= number < below:
        raise ValueError(f"{name} must lie in [{least}, {below}), not {value}")
    return number
