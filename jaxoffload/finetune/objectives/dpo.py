"""Direct preference optimization (Rafailov et al., 2023), against stored log-probabilities.

A batch has the shape [rows, 2, length]. A row's chosen and rejected sequences are packed apart, but
in the same order, so the two sides of a pair have one segment number and never leave each other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.finetune import console
from jaxoffload.finetune.data.dataset import Dataset
from jaxoffload.finetune.data.packing import Batch, Rows, Split, pack
from jaxoffload.finetune.objectives import balance
from jaxoffload.finetune.objectives.contract import Objective
from jaxoffload.finetune.objectives.pairs import PairEncoder
from jaxoffload.llm.model import BATCH_KEYS, Model
from jaxoffload.llm.network.routing import Routing


@dataclass(frozen=True)
class Loss:
    """The mean over a batch's pairs of `-log(sigmoid(margin))`, and the means of their metrics.

        margin = beta * ((chosen - reference's chosen) - (rejected - reference's rejected))

    Each term is an answer's log-probability. "chosen_loss" is its cross-entropy for each token.
    """

    model: Model
    beta: float
    balance_loss: float = 0.0

    def __call__(self, params: PyTree, batch: Batch) -> tuple[jax.Array, balance.Metrics]:
        log_probs, routing = self._run(params, batch)
        tokens = _sums(batch["weights"], batch)[:, 0]
        rewards = self.beta * (log_probs - batch["reference"])
        margins, is_pair = rewards[:, 0] - rewards[:, 1], tokens > 0
        mean = lambda x: jnp.where(is_pair, x, 0).sum() / jnp.maximum(is_pair.sum(), 1)
        loss, pairs = mean(-jax.nn.log_sigmoid(margins)), is_pair.sum(1).repeat(Preference.sides)
        loss, metrics = balance.add(loss, routing, pairs, self.balance_loss)
        return loss, metrics | {
            "margin": mean(margins),
            "accuracy": mean(margins > 0),
            "chosen_loss": mean(-log_probs[:, 0] / jnp.maximum(tokens, 1)),
        }

    def log_probs(self, params: PyTree, batch: Batch) -> jax.Array:
        """Of each answer, at the index of its pair within the row."""
        return self._run(params, batch)[0]

    def _run(self, params: PyTree, batch: Batch) -> tuple[jax.Array, Routing | None]:
        shape = batch["tokens"].shape
        flat = {key: batch[key].reshape(-1, shape[-1]) for key in BATCH_KEYS}
        each, routing = self.model.log_probs_and_routing(params, flat)
        return _sums(jnp.where(batch["weights"] > 0, each.reshape(shape), 0), batch), routing


def _sums(values: jax.Array | np.ndarray, batch: Batch) -> jax.Array:
    """Over each segment. Padding gets the index -1, which is dropped."""
    in_row = lambda x, segments: jax.ops.segment_sum(x, segments - 1, len(x))
    return jax.vmap(jax.vmap(in_row))(values, batch["segments"])


class PairRows(Rows):
    """Some of a dataset's pairs, packed. `sequences` are the chosen sides.

    Attributes:
        reference: The log-probabilities of each pair's two answers under the model as it came.
    """

    def __init__(self, dataset: Dataset, sequences: np.ndarray, length: int) -> None:
        pairs = sequences.reshape(-1, 2)
        rows = pack(dataset.lengths[pairs].max(axis=1), length)
        super().__init__(dataset, pairs[:, 0], length, rows)
        self._rejected = Rows(dataset, pairs[:, 1], length, rows)
        self.tokens = (self.tokens + self._rejected.tokens) // 2
        self.reference = np.zeros(pairs.shape, np.float32)

    def batch(self, rows: Sequence[int] | np.ndarray, size: int) -> Batch:
        sides = super().batch(rows, size), self._rejected.batch(rows, size)
        batch = {key: np.stack([side[key] for side in sides], axis=1) for key in sides[0]}
        batch["reference"] = np.zeros_like(batch["weights"])
        for at, known in enumerate(map(self._reference_of, rows)):
            batch["reference"][at, :, : len(known)] = known.T
        return batch

    def measure(self, rows: np.ndarray, size: int, log_probs: Callable[[Batch], jax.Array]) -> None:
        """Fills in the reference of these rows, which make one batch of at most `size`."""
        found = np.asarray(log_probs(self.batch(rows, size)))
        for at, known in enumerate(map(self._reference_of, rows)):
            known[:] = found[at, :, : len(known)].T

    def is_measured(self, row: int) -> bool:
        """Two different answers cannot both be certain."""
        return bool(self._reference_of(row).any())

    def _reference_of(self, row: int) -> np.ndarray:
        return self.reference[self._bounds[row] : self._bounds[row + 1]]


@dataclass(frozen=True)
class Preference(Objective):
    """DPO, on pairs of a chosen and a rejected answer."""

    encoder = PairEncoder
    rows = PairRows
    sides = 2
    unit = "pair"
    watched = ("loss", "chosen_loss")

    beta: float

    @property
    def loss(self) -> Loss:
        return Loss(self.model, self.beta, self.balance_loss)

    def weight(self, batch: Batch) -> int:
        return int(batch["segments"][:, 0].max(axis=1).sum())

    def is_harmed(self, before: float, now: float) -> bool:
        """A sound run raises the chosen answers' cross-entropy too, but not half way to guessing's.

        DPO's own loss cannot tell: it may be zero for a model that has lost its language, and far
        above its first ln 2 for a few mislabelled pairs.
        """
        half_way = (math.log(self.model.config.vocabulary) - before) / 2
        return not now - before <= max(half_way, 1)

    def batch_types(self, rows: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        types = super().batch_types(rows, length)
        types["reference"] = types["weights"]
        return {key: x.update(shape=(rows, self.sides, length)) for key, x in types.items()}

    def prepare(
        self, split: Split, size: int, evaluate: Callable[..., Any], stored: dict[str, Any]
    ) -> dict[str, Any]:
        """The reference: one pass of the model as it came, over the rows that the run will see."""
        training, held_out = split.training, split.held_out
        assert isinstance(training, PairRows) and isinstance(held_out, PairRows)
        if "reference" in stored:
            training.reference, held_out.reference = stored["reference"]
        steps = range(min(split.steps, split.epochs.steps))
        parts = [(training, split.epochs.rows_of(step)) for step in steps]
        parts.append((held_out, np.arange(len(held_out))))
        batches = [(rows, x[i : i + size]) for rows, x in parts for i in range(0, len(x), size)]
        # A run that has been made longer sees more rows.
        if batches := [(rows, x) for rows, x in batches if not all(map(rows.is_measured, x))]:
            log_probs = functools.partial(evaluate, self.loss.log_probs)
            for rows, chosen in console.bar(batches, desc="Reference", unit="batch"):
                rows.measure(chosen, size, log_probs)
        return {"reference": [training.reference, held_out.reference]}
