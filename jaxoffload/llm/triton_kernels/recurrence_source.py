"""The two parts of the delta net that are no plain products, in Triton."""

import triton
import triton.language as tl


@triton.jit
def _block(array, index, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Some elements of one of an array's matrices, and whether each exists."""
    places = array + index.to(tl.int64) * (ROWS * COLUMNS) + rows[:, None] * COLUMNS + columns[None]
    return places, (rows < ROWS)[:, None] & (columns < COLUMNS)[None]


@triton.jit
def _load(array, index, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    places, exists = _block(array, index, rows, columns, ROWS, COLUMNS)
    return tl.load(places, exists, 0.0)


@triton.jit
def _store(array, index, rows, columns, values, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    places, exists = _block(array, index, rows, columns, ROWS, COLUMNS)
    tl.store(places, values.to(array.dtype.element_ty), exists)


@triton.jit
def delta_inverse(lowers, inverses, CHUNK: tl.constexpr, LEVELS: tl.constexpr):
    """As `delta_net.inverse`, for one matrix, which never leaves the block."""
    i = tl.arange(0, CHUNK)
    lower = _load(lowers, tl.program_id(0), i, i, CHUNK, CHUNK)
    apart = i[:, None] ^ i[None]
    inverse = tl.where(apart == 0, 1.0, 0.0) - tl.where(apart == 1, lower, 0.0)
    for level in range(1, LEVELS):
        links = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, links), inverse)
    _store(inverses, tl.program_id(0), i, i, inverse, CHUNK, CHUNK)


@triton.jit
def delta_recurrence(
    firsts, givens, readers, writers, fades, gains, sizes, lasts, states, results,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, IS_BACKWARD: tl.constexpr,
):  # fmt: skip
    """As `delta_net.recur`, for one head of one row, and a block of its values' features.

    Backward is the same from the last chunk to the first, where `gains` add to the state.
    """
    head, chunks = tl.program_id(0), tl.load(sizes)
    i, k, v = (
        tl.arange(0, CHUNK),
        tl.arange(0, PADDED),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
    )
    state = _load(firsts, head, k, v, KEYS, VALUES)
    for step in range(chunks):
        chunk = head * chunks + (chunks - 1 - step if IS_BACKWARD else step)
        reader = _load(readers, chunk, i, k, CHUNK, KEYS)
        writer = _load(writers, chunk, i, k, CHUNK, KEYS)
        given = _load(givens, chunk, i, v, CHUNK, VALUES)
        _store(states, chunk, k, v, state, KEYS, VALUES)
        result = tl.dot(reader, state.to(reader.dtype), given.to(tl.float32)).to(reader.dtype)
        _store(results, chunk, i, v, result, CHUNK, VALUES)
        state *= tl.load(fades + chunk)
        if IS_BACKWARD:
            state += _load(gains, chunk, k, v, KEYS, VALUES)
        state = tl.dot(tl.trans(writer), result, state)
    _store(lasts, head, k, v, state, KEYS, VALUES)
