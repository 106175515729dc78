"""Backward rules of our own, which know what is frozen and compute no gradient for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxoffload._types import PyTree


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    tree: Any
    flags: tuple[bool, ...]


def define(
    fn: Callable[..., PyTree],
    backward: Callable[..., PyTree],
    static: int = 0,
    forward: Callable[..., PyTree] | None = None,
) -> Callable[..., PyTree]:
    """Like `jax.custom_vjp`, with `backward(*statics, wanted, saved, d_result)`.

    Args:
        backward: `wanted` is like the operands, with whether each needs a gradient.
        static: How many arguments come before the operands.
        forward: Returns the result and what is saved. By default that is the operands.
    """
    defined = jax.custom_vjp(fn, nondiff_argnums=tuple(range(static)))

    def run_forward(*arguments: Any) -> PyTree:
        statics, marked = arguments[:static], arguments[static:]
        flags, tree = jax.tree.flatten(jax.tree.map(lambda x: x.perturbed, marked))
        operands = custom_vjp_primal_tree_values(marked)
        wanted = _Wanted(tree, tuple(flags))
        if forward:
            result, saved = forward(*statics, *operands)
            return result, (wanted, saved)
        return fn(*statics, *operands), (wanted, operands)

    def run_backward(*arguments: Any) -> PyTree:
        *statics, (wanted, saved), d_result = arguments
        flags = wanted.tree.unflatten(wanted.flags)
        return backward(*statics, flags, saved, jax.tree.map(_filled, d_result))

    defined.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return defined


def _filled(x: Any) -> Any:
    if not isinstance(x, SymbolicZero):
        return x
    return (np.zeros if x.dtype == jax.dtypes.float0 else jnp.zeros)(x.shape, x.dtype)


def select(wanted: PyTree, weights: PyTree) -> PyTree:
    """Nested dicts, without the entries of which nothing is wanted."""
    if not isinstance(weights, dict):
        return weights
    keys = (key for key in weights if any(jax.tree.leaves(wanted[key])))
    return {key: select(wanted[key], weights[key]) for key in keys}


def overlay(weights: PyTree, part: PyTree) -> PyTree:
    """Nested dicts, with all the entries of `part`."""
    if not (isinstance(weights, dict) and isinstance(part, dict)):
        return part
    return weights | {key: overlay(weights.get(key), value) for key, value in part.items()}


def cotangent(weights: PyTree, d_selected: PyTree) -> PyTree:
    """With None for what `select` has left out."""
    return overlay(jax.tree.map(lambda _: None, weights), d_selected)
