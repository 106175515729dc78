"""A start for the tokens that a model has never been trained on."""

import dataclasses

import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.llm import lazy

BLANK = 1e-6  # Base models leave their template's tokens at zero, or within 1e-20 of it.


def fill_blank_rows(params: PyTree, tokens: np.ndarray) -> tuple[PyTree, list[int]]:
    """Gives those of `tokens` whose embedding is blank the mean of the others, and lists them.

    From a blank row, each norm in turn multiplies the gradient until it is no longer finite. The
    weights are lazy, as `load` returns them, and stay so.
    """
    table: lazy.LazyWeight = params["tokens"]["embedding"]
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

    def read(begin: int, end: int) -> np.ndarray:
        first, last = begin // width, -(-end // width)
        rows = table[first:last]
        rows[blank[(first <= blank) & (blank < last)] - first] = total / known
        return rows.reshape(-1)[begin - first * width : end - first * width]

    filled = params["tokens"] | {"embedding": dataclasses.replace(table, read=read, extents=None)}
    return params | {"tokens": filled}, blank.tolist()
