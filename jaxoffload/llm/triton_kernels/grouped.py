"""The experts' products: one kernel for forward and the rows' gradient, one for the matrices'.

Group g has the rows `bounds[g]` to `bounds[g + 1]`. The grids do not depend on those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoffload.llm.triton_kernels import launching
from jaxoffload.llm.triton_kernels.launching import Variant


class Tile(NamedTuple):
    """Of a result, with how much of the summed axis a step takes."""

    height: int
    width: int
    depth: int


# CUTLASS's usual tile for 16 bits, with the stages that 99 KiB of shared memory leave two blocks.
TILE, WARPS, STAGES = Tile(128, 128, 32), 8, 3


def blocks(bounds: jax.Array, rows: int, size: int) -> jax.Array:
    """Cuts each group into blocks of up to `size` rows: [blocks, (group, begin, end)].

    The rows past the last group follow as group -1. Empty blocks fill the table.
    """
    groups = len(bounds) - 1
    stops = jnp.append(bounds[1:], rows)
    counts = -((bounds - stops) // size)
    ends = jnp.cumsum(counts)
    index = jnp.arange(rows // size + groups + 1)
    group = (index[:, None] >= ends[:-1]).sum(1)
    begin = bounds[group] + (index - (ends - counts)[group]) * size
    end = jnp.minimum(begin + size, stops[group])
    return jnp.stack([jnp.where(group < groups, group, -1), begin, end], 1).astype(jnp.int32)


def product(x: jax.Array, matrices: jax.Array, bounds: jax.Array, inputs_first: bool) -> jax.Array:
    """`rows @ matrix.T` for each group, or with `inputs_first` `rows @ matrix`."""
    (rows, inputs), outputs = x.shape, matrices.shape[2 if inputs_first else 1]
    tile = _fitted(rows, outputs, inputs)
    constants = {"INPUTS": inputs, "OUTPUTS": outputs, "INPUTS_FIRST": inputs_first}
    kernel = _variant("grouped_product", tile, constants)
    table = blocks(bounds, rows, tile.height)
    grid = len(table) * -(-outputs // tile.width)
    result = jax.ShapeDtypeStruct((rows, outputs), x.dtype)
    call = lambda *operands: launching.call(kernel, [grid], operands, [result])[0]
    return launching.on_every_device(call)(x, matrices, table)


def outer(
    left: jax.Array, right: jax.Array, bounds: jax.Array, total: jax.Array | None
) -> jax.Array:
    """`left.T @ right` for each group. With a float32 `total`, it is added to that, in place."""
    shape = len(bounds) - 1, left.shape[1], right.shape[1]
    tile = _fitted(*shape[1:], len(left))
    constants = {"LEFTS": shape[1], "RIGHTS": shape[2], "ADDS": total is not None}
    kernel = _variant("grouped_outer", tile, constants)
    grid = -(-shape[2] // tile.width), -(-shape[1] // tile.height), shape[0]
    result = jax.ShapeDtypeStruct(shape, left.dtype) if total is None else total
    aliases = {} if total is None else {3: 0}
    call = lambda *operands: launching.call(kernel, grid, operands, [result], aliases)[0]
    return launching.on_every_device(call)(left, right, bounds, bounds if total is None else total)


def _fitted(*sizes: int) -> Tile:
    return Tile(*map(min, TILE, map(launching.block_for, sizes)))


def _variant(function: str, tile: Tile, constants: dict[str, int]) -> Variant:
    constants |= {"HEIGHT": tile.height, "WIDTH": tile.width, "DEPTH": tile.depth}
    warps = WARPS if tile[:2] == TILE[:2] else WARPS // 2
    return Variant("grouped_source", function, warps, STAGES, tuple(constants.items()))
