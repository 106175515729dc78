"""From the micro-batches of a window to the one gradient of its update."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxoffload.engine.cores import CorePool
from jaxoffload.kernel import chunks
from jaxoffload.model.leaves import Model
from jaxoffload.model.options import Options
from jaxoffload.state.host_array import HostArray, pieces_of
from jaxoffload.state.stores import PlaneType


class MicroBatch(NamedTuple):
    """The gradient of one call of `step`, where it landed."""

    grads: list[HostArray]
    weight: float
    loss_scale: float
    is_first: bool  # Of those in its window that have any weight.


class GradientSum(NamedTuple):
    """This process's share of a window's gradient, which is `leaves` times `scale`."""

    leaves: list[HostArray]
    scale: float
    squares: np.ndarray  # Each leaf's squared norm, before `scale`.


class Accumulator:
    """Owns the float32 sum. Without accumulation it has none, and a gradient is used in place."""

    @staticmethod
    def plane_types(model: Model, options: Options) -> list[PlaneType]:
        leaves = model.trained if options.accumulate > 1 else []
        return [PlaneType(leaf.layout, np.dtype(np.float32)) for leaf in leaves]

    def __init__(self, model: Model, options: Options, cores: CorePool) -> None:
        self.sums = [HostArray.zeros(*plane) for plane in self.plane_types(model, options)]
        self._length, self._cores = options.accumulate, cores
        cores.touch(self.sums)

    def add(self, batch: MicroBatch) -> np.ndarray | None:
        """Returns the sum's squared norms, if it came by them."""
        if not (self.sums and batch.weight):
            return None
        factor = batch.weight / batch.loss_scale / self._length
        return self._by_leaf(
            lambda slots: chunks.accumulate(
                pieces_of(batch.grads, slots), pieces_of(self.sums, slots), factor, batch.is_first
            )
        )

    def close(self, last: MicroBatch | None, weight: float) -> GradientSum:
        """Adds the last micro-batch, if there is one, to a window of this total weight."""
        squares = self.add(last) if last else None
        if last and not self.sums:
            leaves, scale = last.grads, 1 / last.loss_scale
        else:
            leaves, scale = self.sums, self._length / weight
        if squares is None:
            squares = self._by_leaf(lambda slots: chunks.squared_norms(pieces_of(leaves, slots)))
        return GradientSum(leaves, scale, squares)

    def _by_leaf(self, by_piece: Callable[[list[int]], list[float]]) -> np.ndarray:
        of_team = lambda slots: np.reshape(by_piece(slots), (-1, len(slots))).sum(1)
        return np.sum(self._cores.run(of_team), axis=0)
