"""From the micro-batches of a window to the one gradient of its update: sum, norm and clip."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxoffload._cluster import Cluster
from jaxoffload.device.route import GradientBuffer, Gradients, Route, Staged
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.engine.progress import Norms, Progress
from jaxoffload.kernel import chunks
from jaxoffload.kernel.link import Addition
from jaxoffload.state.arrays import HostArray, pieces_of
from jaxoffload.state.stores import Lease, PlaneType, Store, Tier, Use


class MicroBatch(NamedTuple):
    """One call of `step`."""

    weight: float
    loss_scale: float
    is_first: bool  # Of those in its window that have any weight.
    gradients: Gradients = Gradients([])


class WindowGradient(NamedTuple):
    """This process's share of a window's gradient, which is `leaves` times `scale`."""

    leaves: list[HostArray]
    scale: float  # Undoes loss scaling, averages and clips.
    norms: Norms  # Over all processes, with `scale`.
    loss: float

    def clipped(self, *limits: float | None) -> Self:
        total, by_leaf = self.norms
        limit = min((x for x in limits if x is not None), default=math.inf)
        shrink = limit / total if total > limit else 1.0
        norms = Norms(shrink * total, [shrink * x for x in by_leaf])
        return self._replace(scale=self.scale * shrink, norms=norms)


class Accumulator:
    """Owns the sums: none, one, or two that take turns.

    A route may add a gradient during backward. Otherwise `add` does so afterwards.
    """

    def __init__(
        self, blueprint: Blueprint, route: Route, cluster: Cluster, cores: CoreTeams
    ) -> None:
        self._cluster, self._cores = cluster, cores
        self._length, self._route_adds = blueprint.options.accumulate, route.sums_gradients
        self._disk = blueprint.store if blueprint.spills_staged else None

        def allocate(types: Sequence[PlaneType]) -> list[Staged]:
            if blueprint.stages_sums:
                return blueprint.stage(route, types, Tier.GRADIENTS)
            return list(map(Staged, (self._disk or Store()).allocate(types, Tier.GRADIENTS)))

        self._sums = list(map(allocate, blueprint.sum_types))
        cores.touch(staged.host for own in self._sums for staged in own)
        self._row_starts: list[list[np.ndarray]] = []  # For a sum that is rounded at random.
        if self._length > 1 and self.sums(0)[0].dtype == jnp.bfloat16:
            by_leaf = (leaf.row_starts for leaf in blueprint.model.trained)
            self._row_starts = list(map(list, zip(*by_leaf, strict=True)))

    def sums(self, window: int) -> list[HostArray]:
        return [staged.host for staged in self._sums[window % len(self._sums)]]

    def buffer_for(self, batch: MicroBatch, progress: Progress) -> GradientBuffer | None:
        """Where the step that is about to run puts its gradient. None leaves it to the route."""
        if not (self._route_adds and batch.weight):
            return None
        addition = Addition(self._factor(batch), batch.is_first, key=progress.steps)
        return GradientBuffer(
            self.sums(progress.windows),
            addition if self._length > 1 else None,
            self._row_starts,
            measures=progress.window.micro_batches + 1 == self._length,
        )

    def add(self, batch: MicroBatch) -> np.ndarray | None:
        """Adds what the route has not. Returns the sum's squared norms, if it came by them."""
        if self._route_adds or self._length == 1 or not batch.weight:
            return batch.gradients.squares
        grads, sums, factor = batch.gradients.grads, self.sums(0), self._factor(batch)
        return self._by_leaf(
            lambda slots: chunks.accumulate(
                pieces_of(grads, slots), pieces_of(sums, slots), factor, batch.is_first
            )
        )

    def close(self, progress: Progress, last: MicroBatch | None) -> WindowGradient | None:
        """Adds the last micro-batch, if any, and takes the norm. None if nothing has any weight."""
        if not (window := progress.window).weight:
            return None
        if last and self._length == 1:
            leaves, scale = last.gradients.grads, 1 / last.loss_scale
        else:
            leaves, scale = self.sums(progress.windows), self._length / window.weight

        def measure() -> list[float]:
            squares = self.add(last) if last else None
            if squares is None:
                squares = self._squared_norms(leaves)
            return (squares + 0 * scale).tolist()  # The others must hear of a spoiled sum.

        whole = np.sum(self._cluster.together(measure), axis=0)
        norms = Norms(math.sqrt(whole.cumsum()[-1]) * scale, (np.sqrt(whole) * scale).tolist())
        return WindowGradient(leaves, scale, norms, window.loss)

    def release(self) -> None:
        self._sums = []

    def _factor(self, batch: MicroBatch) -> float:
        return batch.weight / batch.loss_scale / self._length

    def _squared_norms(self, leaves: list[HostArray]) -> np.ndarray:
        if self._disk is None:
            return self._by_leaf(lambda slots: chunks.squared_norms(pieces_of(leaves, slots)))
        squares = np.zeros((len(leaves), len(leaves[0].pieces)))

        def add(leases: list[Lease]) -> None:
            """By the kernel's own chunks, so that the bits are those of a sum in RAM."""
            for leaf, chunk, (values,) in leases:
                parts = np.split(values, range(0, chunk.size, chunks.CHUNK_ELEMENTS)[1:])
                for square in chunks.squared_norms(parts):
                    squares[leaf, chunk.slot] += square

        self._disk.sweep({i: [Use(x, writes=False)] for i, x in enumerate(leaves)}, add)
        return self._by_leaf(lambda slots: squares[:, slots].ravel().tolist())

    def _by_leaf(self, by_piece: Callable[[list[int]], list[float]]) -> np.ndarray:
        of_team = lambda slots: np.reshape(by_piece(slots), (-1, len(slots))).sum(1)
        return np.sum(self._cores.run(of_team), axis=0)
