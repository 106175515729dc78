"""Sequences packed into rows, and the rows that each update takes."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxoffload.finetune.data.dataset import Dataset

Batch: TypeAlias = dict[str, np.ndarray]  # As `llm.Model.loss` takes it.

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 200


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each sequence, by best fit from the longest down."""
    rows, count = np.empty(len(lengths), np.int64), 0
    gaps: list[int] = []  # The numbers of free positions that some row has, ascending.
    rows_with: dict[int, list[int]] = {}
    for index in np.argsort(-lengths, kind="stable"):
        length = int(lengths[index])
        if (at := bisect.bisect_left(gaps, length)) == len(gaps):
            row, gap, count = count, capacity, count + 1
        else:
            gap = gaps[at]
            row = rows_with[gap].pop()
            if not rows_with[gap]:
                del gaps[at]
        rows[index] = row
        if left := gap - length:
            if not rows_with.setdefault(left, []):
                bisect.insort(gaps, left)
            rows_with[left].append(row)
    return rows


class Rows:
    """Some of a dataset's sequences, packed, unless `rows` gives the row of each."""

    def __init__(
        self, dataset: Dataset, sequences: np.ndarray, length: int, rows: np.ndarray | None = None
    ) -> None:
        self.dataset, self.length = dataset, length
        lengths = dataset.lengths[sequences]
        rows = pack(lengths, length) if rows is None else rows
        self.sequences, self.tokens = sequences[np.argsort(rows, kind="stable")], int(lengths.sum())
        self._bounds = np.r_[0, np.cumsum(np.bincount(rows))]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def batch(self, rows: Sequence[int] | np.ndarray, size: int) -> Batch:
        """These rows, and empty ones up to `size`. Padding is segment 0, and has no weight."""
        keys, data = ("tokens", "targets", "segments", "positions"), self.dataset
        batch: Batch = {key: np.zeros((size, self.length), np.int32) for key in keys}
        batch["weights"] = np.zeros((size, self.length), np.float32)
        for at, row in enumerate(rows):
            end = 0
            sequences = self.sequences[self._bounds[row] : self._bounds[row + 1]]
            for segment, sequence in enumerate(sequences, 1):
                first, last = data.bounds[sequence], data.bounds[sequence + 1] - 1
                place = at, slice(end, end := end + last - first)
                batch["tokens"][place] = data.ids[first:last]
                batch["targets"][place] = data.ids[first + 1 : last + 1]
                batch["weights"][place] = data.taught[first + 1 : last + 1]
                batch["segments"][place] = segment
                batch["positions"][place] = np.arange(last - first)
        return batch

    def batches(self, rows: np.ndarray, size: int) -> Iterator[Batch]:
        return (self.batch(rows[first : first + size], size) for first in range(0, len(rows), size))


def hold_out(dataset: Dataset, share: float | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The sequences to train on, and the rest. The share rounds down, so some always train."""
    count = int(dataset.groups[-1]) + 1
    held = min(int(count * HELD_OUT_SHARE), MOST_HELD_OUT) if share is None else int(count * share)
    ranks = np.argsort(np.random.default_rng(seed).permutation(count))[dataset.groups]
    order, cut = np.argsort(ranks, kind="stable"), np.count_nonzero(ranks < held)
    return order[cut:], order[:cut]


def is_seen(
    evaluation: Dataset, held_out: np.ndarray, data: Dataset, trained: np.ndarray
) -> np.ndarray:
    """For each sequence that is held out, whether all of its example is trained on too."""
    alike = trained[np.isin(data.lengths[trained], evaluation.lengths[held_out])]
    known = set(map(data.fingerprint, alike))
    is_new = np.array([evaluation.fingerprint(x) not in known for x in held_out], bool)
    groups = evaluation.groups[held_out]
    return ~np.isin(groups, groups[is_new])


class Epochs:
    """Deals out all rows in each epoch, in a new order. A step's number is its place in the data.

    Attributes:
        steps: In an epoch. They share its rows evenly, so that none rests on a few left over.
        rows: The most that one step takes.
    """

    def __init__(self, count: int, rows: int, seed: int) -> None:
        self.steps = -(-count // rows)
        self.rows = -(-count // self.steps)
        shuffle = lambda epoch: np.random.default_rng([seed, epoch]).permutation(count)
        self._order = functools.lru_cache(1)(shuffle)

    def rows_of(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps)
        order = self._order(epoch)
        return order[index * len(order) // self.steps : (index + 1) * len(order) // self.steps]


class Split(NamedTuple):
    """What a run trains on, what it holds out, and how long it is."""

    training: Rows
    held_out: Rows
    epochs: Epochs
    steps: int
    seen: int = 0  # The examples that are left out of validation, since they are trained on.


def micro_batches(rows: Rows, chosen: np.ndarray, count: int, size: int) -> list[Batch]:
    """`chosen` as `count` batches of `size` rows."""
    bounds = itertools.pairwise(range(0, (count + 1) * size, size))
    return [rows.batch(chosen[start:stop], size) for start, stop in bounds]
