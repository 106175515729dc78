"""Multiplies each group of rows by a matrix of its own. The groups' sizes are data.

Group g has the rows `bounds[g]` to `bounds[g + 1]`. Rows past the last group give zeros.
`jax.lax.ragged_dot` would multiply every row by every matrix, on a GPU and on the CPU.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoffload._types import PyTree
from jaxoffload.llm.network import backward
from jaxoffload.llm.triton_kernels import grouped

BLOCK_ROWS = (8, 512)  # The bounds of the plain form's block. Within them, half an average group.


class Form(NamedTuple):
    """See the functions of these names in `triton_kernels.grouped`."""

    product: Callable[[jax.Array, jax.Array, jax.Array, bool], jax.Array]
    outer: Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]


def membership(bounds: jax.Array, rows: int) -> jax.Array:
    """[rows, groups]: whether the row is in the group."""
    index = jnp.arange(rows)[:, None]
    return (bounds[:-1] <= index) & (index < bounds[1:])


def multiply(
    form: Form,
    x: jax.Array,
    matrices: jax.Array,
    bounds: jax.Array,
    total: jax.Array | None = None,
    inputs_first: bool = False,
) -> jax.Array:
    """The matrices are [groups, outputs, inputs], or the other way round with `inputs_first`.

    `total` is as for `tiles.product`.
    """
    return _multiply(form, inputs_first, x, matrices, bounds, total)


def _forward(form: Form, inputs_first: bool, *operands: jax.Array) -> jax.Array:
    x, matrices, bounds, _ = operands
    return form.product(x, matrices, bounds, inputs_first)


def _backward(
    form: Form, inputs_first: bool, wanted: PyTree, saved: PyTree, d_y: jax.Array
) -> PyTree:
    x, matrices, bounds, total = saved
    d_x = form.product(d_y, matrices, bounds, not inputs_first)
    if not wanted[1]:
        return d_x, None, None, None
    left, right = (x, d_y) if inputs_first else (d_y, x)
    d_x, d_matrices = jax.lax.optimization_barrier((d_x, form.outer(left, right, bounds, total)))
    return (d_x, d_matrices, None, None) if total is None else (d_x, None, None, d_matrices)


_multiply = backward.define(_forward, _backward, static=2)


class _Block(NamedTuple):
    """Some rows of one group, within a slice of a fixed size."""

    group: jax.Array
    start: jax.Array
    is_own: jax.Array

    def cut(self, x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, self.start, len(self.is_own))


def _over_blocks(
    step: Callable[[jax.Array, _Block], jax.Array], result: jax.Array, bounds: jax.Array, rows: int
) -> jax.Array:
    """As many steps whatever the groups' sizes, so that a GPU's host need not wait for those."""
    least, most = BLOCK_ROWS
    size = min(max(rows // (2 * len(bounds)), least), most, rows)

    def body(result: jax.Array, entry: jax.Array) -> tuple[jax.Array, None]:
        group, begin, end = entry
        start = jnp.minimum(begin, rows - size)
        index = start + jnp.arange(size)[:, None]
        is_own = (group >= 0) & (begin <= index) & (index < end)
        return step(result, _Block(jnp.maximum(group, 0), start, is_own)), None

    return jax.lax.scan(body, result, grouped.blocks(bounds, rows, size))[0]


def _product(x: jax.Array, matrices: jax.Array, bounds: jax.Array, inputs_first: bool) -> jax.Array:
    def step(y: jax.Array, block: _Block) -> jax.Array:
        matrix = matrices[block.group]
        rows = block.cut(x) @ (matrix if inputs_first else matrix.T)
        rows = jnp.where(block.is_own, rows, block.cut(y))
        return jax.lax.dynamic_update_slice_in_dim(y, rows, block.start, 0)

    outputs = matrices.shape[2 if inputs_first else 1]
    return _over_blocks(step, jnp.zeros((len(x), outputs), x.dtype), bounds, len(x))


def _outer(
    left: jax.Array, right: jax.Array, bounds: jax.Array, total: jax.Array | None
) -> jax.Array:
    def step(sums: jax.Array, block: _Block) -> jax.Array:
        own = (jnp.where(block.is_own, block.cut(x), 0) for x in (left, right))
        added = jnp.einsum("ra,rb->ab", *own, preferred_element_type=sums.dtype)
        return jax.lax.dynamic_update_index_in_dim(sums, sums[block.group] + added, block.group, 0)

    if total is not None:
        return _over_blocks(step, total, bounds, len(left))
    zeros = jnp.zeros((len(bounds) - 1, left.shape[1], right.shape[1]), jnp.float32)
    return _over_blocks(step, zeros, bounds, len(left)).astype(left.dtype)


IMPLEMENTATIONS = {
    "fused": functools.partial(multiply, Form(grouped.product, grouped.outer)),
    "plain": functools.partial(multiply, Form(_product, _outer)),
}
