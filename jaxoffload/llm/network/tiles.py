"""Runs a function over a few rows or tokens at a time, so that its temporaries stay small.

A plain scan would sum the weights' gradient in their own dtype, and in bfloat16 a sum stops growing
at 256 terms. Here it is summed in float32. On a mesh, each device loops over its own rows, and the
devices add up their sums once, after the loop.

The gradient of a matrix that goes through `product` is added to that sum by cuBLAS, with no pass of
its own. Backward puts the sum so far beside the matrix, and gets the new one as its cotangent.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, KeyPath

from jaxoffload._types import PyTree
from jaxoffload.llm.network import backward
from jaxoffload.spec.sharding import DATA_AXIS

# Of a tile's hidden states: 8,192 tokens of an 8B model, or 4,096 of a 70B one. With fewer, a GPU
# would spend much of its time on adding to the weights' gradient.
ELEMENTS = 2**25
OVERHEAD = 1 / 16  # About what that takes now, of a full tile's time.
LONG_ROW = 2  # In tiles. To cut a shorter row would save less memory than its own sums take.

MATRIX, SUM = "weight", "sum"  # Their keys in a dict of weights.

Function: TypeAlias = Callable[[PyTree, PyTree, PyTree], PyTree]
Step: TypeAlias = Callable[[PyTree, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
Pair: TypeAlias = Callable[[PyTree, PyTree], PyTree]


class Tiling(NamedTuple):
    """Each of so many devices takes `size` of its rows at a time, or of its tokens."""

    devices: int
    size: int
    by_token: bool  # The function then sees each token as a row of its own.


def most_tokens(width: int) -> int:
    """In a tile, for hidden states of this width."""
    return max(ELEMENTS // width, 1)


def of_rows(rows: int, length: int, width: int) -> Tiling | None:
    """None if each device's rows make one tile."""
    devices = _devices(rows)
    size = best_size(rows // devices, max(most_tokens(width) // length, 1))
    return Tiling(devices, size, False) if size else None


def of_tokens(rows: int, length: int, width: int) -> Tiling | None:
    """None if each device's tokens make one tile."""
    devices = _devices(rows)
    size = best_size(rows // devices * length, most_tokens(width))
    return Tiling(devices, size, True) if size else None


def of_long_rows(rows: int, length: int, width: int) -> Tiling | None:
    """Like `of_tokens`, but None unless the rows are long."""
    return of_tokens(rows, length, width) if length > LONG_ROW * most_tokens(width) else None


def data_devices() -> int:
    """Along the mesh's data axis. Within a tile, each device is on its own."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if DATA_AXIS in mesh.manual_axes else mesh.shape.get(DATA_AXIS, 1)


def _devices(rows: int) -> int:
    return 1 if rows % data_devices() else data_devices()


def best_size(total: int, most: int) -> int | None:
    """The quickest, given that the last tile takes as long as a full one. None if all fit one."""
    if total <= most:
        return None
    return min(range(most, 0, -1), key=lambda size: -(-total // size) * (size + OVERHEAD * most))


def apply(
    fn: Function, tiling: Tiling | None, weights: PyTree, inputs: PyTree, constants: PyTree
) -> PyTree:
    """`fn(weights, inputs, constants)`. Backward recomputes each tile from these arguments.

    The inputs, the constants and the results are [rows, length, ...]. Constants get no gradient.
    """
    if tiling is None:
        return fn(weights, inputs, constants)
    return _apply(fn, tiling, weights, inputs, constants)


def _tiled(
    fn: Function, tiling: Tiling, weights: PyTree, inputs: PyTree, constants: PyTree
) -> PyTree:
    def on_device(weights: PyTree, parts: PyTree) -> PyTree:
        rows, length = jax.tree.leaves(parts)[0].shape[:2]
        leading = tiling.size, 1 if tiling.by_token else length
        tile = lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[2:]), x.dtype)
        whole = lambda x: jnp.zeros((rows, length, *x.shape[2:]), x.dtype)
        once = jax.jit(fn, inline=True)  # One trace serves for the results' shapes and the loop.
        shapes = jax.eval_shape(once, weights, *jax.tree.map(tile, parts))
        step = lambda parts, *_: (once(weights, *parts), None)
        return _loop(step, tiling, parts, jax.tree.map(whole, shapes), None)[0]

    return _on_each_device(on_device, tiling.devices)(weights, (inputs, constants))


def _backward(
    fn: Function, tiling: Tiling, wanted: PyTree, saved: PyTree, d_results: PyTree
) -> PyTree:
    weights, inputs, constants = saved
    trained = functools.partial(backward.select, wanted[0])

    def step(weights: PyTree, parts: PyTree, _: PyTree, sums: PyTree) -> tuple[PyTree, PyTree]:
        inputs, constants, d_results = parts
        run = lambda own, x: fn(backward.overlay(weights, own), x, constants)
        _, pullback = jax.vjp(run, _with_sums(trained(weights), sums), inputs)
        d_weights, d_inputs = pullback(d_results)
        return d_inputs, _added(sums, d_weights)

    blank, parts = jax.tree.map(jnp.zeros_like, inputs), (inputs, constants, d_results)
    d_inputs, d_trained = sweep(step, tiling, weights, parts, blank, trained)
    # Or XLA might put off the rounding, and keep the sums beside the next layer's.
    d_trained, d_inputs = jax.lax.optimization_barrier((d_trained, d_inputs))
    return backward.cotangent(weights, d_trained), d_inputs, None


_apply = backward.define(_tiled, _backward, static=2)


def _product(x: jax.Array, matrix: jax.Array, total: jax.Array | None) -> jax.Array:
    """`x @ matrix.T`. `total` is the SUM beside the matrix, if there is one. Use each only once."""
    return jnp.einsum("...i,oi->...o", x, matrix)


def _product_backward(wanted: PyTree, saved: PyTree, d_y: jax.Array) -> PyTree:
    x, matrix, total = saved
    d_x = jnp.einsum("...o,oi->...i", d_y, matrix)
    if not wanted[1]:
        return d_x, None, None
    dtype = matrix.dtype if total is None else total.dtype
    d_matrix = jnp.einsum("...o,...i->oi", d_y, x, preferred_element_type=dtype)
    # XLA would put that off to the end of the layer, and keep the MLP's activations until then.
    if total is None:
        return *jax.lax.optimization_barrier((d_x, d_matrix)), None
    d_x, total = jax.lax.optimization_barrier((d_x, total + d_matrix))
    return d_x, None, total


product = backward.define(_product, _product_backward)


def _with_sums(weights: PyTree, sums: PyTree) -> PyTree:
    """Within a loop over tiles of another loop's tile, a SUM is among the weights already."""
    if not isinstance(weights, dict):
        return weights
    if MATRIX in weights:
        return weights | {SUM: sums.get(SUM, sums[MATRIX])}
    return {key: _with_sums(weights[key], sums[key]) for key in weights}


def _added(sums: PyTree, d_weights: PyTree) -> PyTree:
    if not isinstance(sums, dict):
        return jax.tree.map(jnp.add, sums, d_weights)
    added = {key: _added(sums[key], d_weights[key]) for key in sums}
    if MATRIX in sums:
        added[SUM if SUM in sums else MATRIX] = d_weights[SUM]
    return added


def sweep(
    step: Step,
    tiling: Tiling | None,
    weights: PyTree,
    parts: PyTree,
    state: PyTree,
    trained: Callable[[PyTree], PyTree] = lambda weights: weights,
) -> tuple[PyTree, PyTree]:
    """Loops over `state, sums = step(weights, parts, state, sums)`, for tiles of the middle two.

    Returns the whole state, and the last sums, which are like `trained(weights)`. If the size does
    not divide the rows, the last tile is filled with zeros, which must add nothing.
    """
    rounded = lambda sums: jax.tree.map(lambda x, w: x.astype(w.dtype), sums, trained(weights))

    def first_sum(path: KeyPath, x: jax.Array) -> jax.Array:
        return x if path[-1:] == (DictKey(SUM),) else jnp.zeros(x.shape, jnp.float32)

    if tiling is None:
        state, sums = step(
            weights, parts, state, jax.tree.map_with_path(first_sum, trained(weights))
        )
        return state, rounded(sums)

    def on_device(weights: PyTree, operands: PyTree) -> tuple[PyTree, PyTree]:
        parts, state = operands
        sums = jax.tree.map_with_path(first_sum, trained(weights))
        state, sums = _loop(functools.partial(step, weights), tiling, parts, state, sums)
        return state, jax.tree.map(lambda x: x[None], rounded(sums))

    state, sums = _on_each_device(on_device, tiling.devices)(weights, (parts, state))
    return state, jax.tree.map(lambda x: x.sum(0, x.dtype), sums)


def by_device(fn: Pair, weights: PyTree, parts: PyTree) -> PyTree:
    """`fn(weights, parts)`, for a function that XLA could not split. Each takes its own rows."""
    devices = _devices(len(jax.tree.leaves(parts)[0]))
    has_sums = any(path[-1] == DictKey(SUM) for path, _ in jax.tree.leaves_with_path(weights))
    if devices == 1 or has_sums:  # A sum so far must not be counted once for each device.
        return fn(weights, parts)
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (devices, *x.shape)), weights)
    own = lambda _, both: fn(jax.tree.map(lambda x: x[0], both[0]), both[1])
    return _on_each_device(own, devices)(None, (copies, parts))


def _on_each_device(fn: Pair, devices: int) -> Pair:
    """Each gets all of the first argument, and its own rows of the second and of the results."""
    if devices == 1:
        return fn
    rows = jax.P(DATA_AXIS)
    return jax.shard_map(
        fn, in_specs=(jax.P(), rows), out_specs=rows, axis_names={DATA_AXIS}, check_vma=False
    )


def _loop(
    step: Function, tiling: Tiling, parts: PyTree, state: PyTree, sums: PyTree
) -> tuple[PyTree, PyTree]:
    before = state
    if tiling.by_token:
        parts, state = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), (parts, state))
    total, size = len(jax.tree.leaves(state)[0]), tiling.size

    def body(carry: PyTree, first: jax.Array) -> tuple[PyTree, None]:
        # The last tile reaches back into the one before it, since padding would copy the batch.
        (state, sums), start = carry, jnp.minimum(first, total - size)
        is_new = start + jnp.arange(size) >= first
        cut = lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

        def new_or(old: jax.Array | int, x: jax.Array) -> jax.Array:
            return jnp.where(is_new.reshape(-1, *[1] * (x.ndim - 1)), x, old) if total % size else x

        def paste(x: jax.Array, tile: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(
                x, new_or(cut(x), tile), start, 0, allow_negative_indices=False
            )

        own_parts, own_state = jax.tree.map(lambda x: new_or(0, cut(x)), (parts, state))
        tile, sums = step(own_parts, own_state, sums)
        return (jax.tree.map(paste, state, tile), sums), None

    (state, sums), _ = jax.lax.scan(body, (state, sums), jnp.arange(0, total, size))
    return jax.tree.map(lambda x, like: x.reshape(like.shape), state, before), sums
