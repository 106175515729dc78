"""Grouped matrix products in Triton. A block sums one tile of the result alone, with no atomics."""

import triton
import triton.language as tl


@triton.jit
def _places(matrix, rows, end, columns, COLUMNS: tl.constexpr):
    places = matrix + rows.to(tl.int64)[:, None] * COLUMNS + columns[None]
    return places, (rows < end)[:, None] & (columns < COLUMNS)[None]


@triton.jit
def _load(matrix, rows, end, columns, COLUMNS: tl.constexpr):
    places, exists = _places(matrix, rows, end, columns, COLUMNS)
    return tl.load(places, exists, 0.0)


@triton.jit
def grouped_product(
    xs, matrices, blocks, ys,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS_FIRST: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Neighbouring blocks share their rows and their matrix, which then stay in the cache."""
    across = tl.cdiv(OUTPUTS, WIDTH)
    entry = blocks + 3 * (tl.program_id(0) // across)
    group, end = tl.load(entry), tl.load(entry + 2)
    rows = tl.load(entry + 1) + tl.arange(0, HEIGHT)
    outputs = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    matrix = matrices + group.to(tl.int64) * (INPUTS * OUTPUTS)

    y = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(tl.where(group < 0, 0, tl.cdiv(INPUTS, DEPTH))):
        inputs = step * DEPTH + tl.arange(0, DEPTH)
        if INPUTS_FIRST:
            part = _load(matrix, inputs, INPUTS, outputs, OUTPUTS)
        else:
            part = tl.trans(_load(matrix, outputs, OUTPUTS, inputs, INPUTS))
        y = tl.dot(_load(xs, rows, end, inputs, INPUTS), part, y)
    places, exists = _places(ys, rows, end, outputs, OUTPUTS)
    tl.store(places, y.to(ys.dtype.element_ty), exists)


@triton.jit
def grouped_outer(
    lefts, rights, bounds, totals, sums,
    LEFTS: tl.constexpr, RIGHTS: tl.constexpr, ADDS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Only with ADDS are the `totals` read. They are the same memory as the `sums` then."""
    group = tl.program_id(2)
    begin, end = tl.load(bounds + group), tl.load(bounds + group + 1)
    down = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    across = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(begin, end, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        left = _load(lefts, rows, end, down, LEFTS)
        total = tl.dot(tl.trans(left), _load(rights, rows, end, across, RIGHTS), total)
    own = group.to(tl.int64) * (LEFTS * RIGHTS)
    if ADDS:
        total += _load(totals + own, down, LEFTS, across, RIGHTS)
    places, exists = _places(sums + own, down, LEFTS, across, RIGHTS)
    tl.store(places, total.to(sums.dtype.element_ty), exists)
