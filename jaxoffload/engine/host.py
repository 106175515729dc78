"""The host's side of training: all the state, and the way from a gradient to new weights.

The device uses the `visible` snapshot. An update writes the buffers that are not visible, or the
only ones if the device waits for it, and that snapshot becomes the `latest`. Only the worker
changes any of this, except while it is idle.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxoffload import kernel
from jaxoffload._cluster import Cluster
from jaxoffload.device.route import Staged
from jaxoffload.engine.cores import Crew
from jaxoffload.engine.loss_scale import LossScale
from jaxoffload.engine.optimizers import Gradient, HostOptimizer, Update
from jaxoffload.engine.weights import Snapshot
from jaxoffload.kernel import chunks
from jaxoffload.model.leaves import Model
from jaxoffload.model.options import Options
from jaxoffload.state.host_array import HostArray, pieces_of

log = logging.getLogger("jaxoffload")


@dataclass
class Progress:
    """The numbers that a checkpoint keeps."""

    steps: int = 0
    windows: int = 0  # Of accumulation: updates, taken or skipped.
    updates: int = 0
    micro_batches: int = 0  # In the open window.
    loss_sum: float = 0.0
    window_scale: float = 1.0  # The loss scale that the device is using.
    loss_scale: LossScale | None = None
    unreported_norm: float | None = None


class Job(NamedTuple):
    run: Callable[[], None]
    release: Callable[[], None]  # Frees the gradients.
    is_delayed: bool  # Whether the device may go on meanwhile.


class Host:
    def __init__(
        self,
        model: Model,
        options: Options,
        master: list[HostArray],
        optimizer: HostOptimizer,
        buffers: list[list[Staged]],
        crew: Crew,
        cluster: Cluster,
    ) -> None:
        self.model, self.options, self.master, self.optimizer = model, options, master, optimizer
        self.buffers, self.crew, self.cluster = buffers, crew, cluster
        self.progress = Progress()
        if options.scales_loss:
            self.progress = Progress(window_scale=LossScale().value, loss_scale=LossScale())
        layouts = [leaf.layout for leaf in model.trained] if options.accumulate > 1 else []
        self.accumulated = crew.zeros(layouts, np.float32)
        self.publish_master()

    def publish_master(self) -> None:
        self.visible = self.latest = Snapshot.of(self.master, self.buffers[0])

    def accept(self, grads: list[HostArray], loss: float) -> Job:
        """Takes a micro-batch while the worker is idle. The job empties `grads` when it is done."""
        progress, options = self.progress, self.options
        scale, is_first = progress.window_scale, progress.micro_batches == 0
        is_last = progress.micro_batches + 1 == options.accumulate
        is_delayed = options.delays(progress.windows)
        update = self.optimizer.prepare(progress.updates) if is_last else None

        progress.steps += 1
        progress.micro_batches = 0 if is_last else progress.micro_batches + 1
        progress.loss_sum = loss + (0.0 if is_first else progress.loss_sum)
        if is_last:
            progress.windows += 1
            self._show_latest()

        def run() -> None:
            if self.accumulated:
                squares = self._accumulate(grads, 1 / scale / options.accumulate, is_first)
                grads.clear()
            else:
                squares = self._total(lambda s: kernel.squared_norm(pieces_of(grads, s)))
            if update:
                self._close_window(update, grads, squares, scale, is_delayed)

        return Job(run, grads.clear, is_delayed)

    def take_report(self) -> float | None:
        """The gradient norm of the last update that ended, once."""
        norm, self.progress.unreported_norm = self.progress.unreported_norm, None
        return norm

    def release(self) -> None:
        """Frees all but the master weights and the optimizer's state."""
        self.buffers, self.accumulated = [], []
        self.visible = self.latest = Snapshot([])

    def _show_latest(self) -> None:
        self.visible = self.latest
        if self.progress.loss_scale:
            self.progress.window_scale = self.progress.loss_scale.value

    def _total(self, of_slots: Callable[[list[int]], float]) -> float:
        return sum(self.crew.run(of_slots))

    def _accumulate(self, grads: list[HostArray], weight: float, is_first: bool) -> float:
        return self._total(
            lambda slots: sum(
                chunks.accumulate(
                    pieces_of(grads, slots), pieces_of(self.accumulated, slots), weight, is_first
                )
            )
        )

    def _close_window(
        self, update: Update, grads: list[HostArray], squares: float, scale: float, is_delayed: bool
    ) -> None:
        progress, options = self.progress, self.options
        leaves, factor = (self.accumulated, 1.0) if self.accumulated else (grads, 1 / scale)
        norm = math.sqrt(sum(self.cluster.share(squares))) * factor

        if math.isfinite(norm):
            if options.clip_norm is not None and norm >= options.clip_norm:
                factor *= options.clip_norm / norm
            spare = [b for b in self.buffers if b is not self.visible.buffers]
            lookahead = is_delayed and options.delay is not None and options.delay.lookahead
            written = Snapshot(spare[0] if spare else self.buffers[0], lookahead)
            gradient = Gradient(leaves, factor, progress.loss_sum / options.accumulate)
            update(gradient, written.arrays, lookahead)
            self.latest = written
            progress.updates += 1
        else:
            self._report_skip(leaves, scale)

        progress.unreported_norm = norm
        if progress.loss_scale:
            progress.loss_scale = progress.loss_scale.after(math.isfinite(norm), scale)
        if not is_delayed:
            self._show_latest()

    def _report_skip(self, grads: list[HostArray], scale: float) -> None:
        culprits = (
            f"params{leaf.name}"
            for leaf, grad in zip(self.model.trained, grads, strict=True)
            if not math.isfinite(kernel.squared_norm(grad.pieces))
        )
        log.log(
            logging.INFO if scale > 1 else logging.WARNING,  # Finding the scale takes some skips.
            "jaxoffload: update %d is skipped: the gradient of %s is not finite",
            self.progress.windows - 1,
            next(culprits, "another process's share"),
        )
