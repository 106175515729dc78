"""A start for the tokens that a model has never been trained on."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.llm import lazy

BLANK = 1e-6  # Base models leave their template's tokens at zero, or within 1e-20 of it.
TABLES = ("tokens", "head", "layer_tokens")  # The modules with a row for each token.
COMMON_TOKENS = 1024


def fill_blank_rows(params: PyTree, tokens: np.ndarray) -> tuple[PyTree, list[int]]:
    """Gives those of `tokens` whose embedding is blank the mean of the others, and lists them.

    From a blank row, each norm in turn multiplies the gradient until it is no longer finite. The
    weights are lazy, as `load` returns them, and stay so.
    """
    table = lazy.cast(params["tokens"]["embedding"], np.float32)
    count, width = table.shape
    is_blank, total, known = np.zeros(count, bool), np.zeros(width), 0
    for start in range(0, count, step := max(lazy.PIECE // width, 1)):
        rows = table[start : start + step]
        largest = np.abs(rows).max(axis=1)
        is_blank[start : start + step] = largest < BLANK
        is_known = np.isfinite(largest) & (largest >= BLANK)
        total += rows.sum(axis=0, dtype=np.float64, where=is_known[:, None])
        known += int(is_known.sum())
    blank = tokens[is_blank[tokens]]
    if not (blank.size and known):
        return params, []

    mean = (total / known).astype(np.float32)
    filled = with_rows(table, count, dict.fromkeys(blank.tolist(), mean))
    return params | {"tokens": {"embedding": filled}}, blank.tolist()


def start_tokens(params: PyTree, count: int, spellings: Mapping[int, Sequence[int]]) -> PyTree:
    """Gives each table at least `count` rows.

    A new token starts as the mean of the tokens that used to spell it. So it has some of their
    meaning, and its logit is never above all of theirs.
    """

    def started(table: lazy.LazyWeight) -> lazy.LazyWeight:
        table, old = lazy.cast(table, np.float32), table.shape[0]
        rows = dict.fromkeys(range(old, count), table[:COMMON_TOKENS].mean(0))
        for token, pieces in spellings.items():
            if known := [table[piece] for piece in pieces if piece < old]:
                rows[token] = np.mean(known, 0)
        return with_rows(table, max(count, old), rows)

    return params | {x: jax.tree.map(started, params[x]) for x in TABLES if x in params}


def with_rows(
    table: lazy.LazyWeight, count: int, rows: Mapping[int, np.ndarray]
) -> lazy.LazyWeight:
    """In float32, with these in the place of its own or after them."""
    table, width = lazy.cast(table, np.float32), table.shape[1]

    def read_rows(first: int, last: int) -> np.ndarray:
        values = np.pad(own := table[first:last], ((0, last - first - len(own)), (0, 0)))
        for index in rows.keys() & range(first, last):
            values[index - first] = rows[index]
        return values

    return lazy.LazyWeight((count, width), table.dtype, lazy.by_rows(width, read_rows))
