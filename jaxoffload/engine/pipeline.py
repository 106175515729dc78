"""A step, in order: weights up, gradients down, the gate, the update.

The pipeline owns every buffer. Who may touch them depends on the worker alone:

    the worker is      the state and the sum    the visible weights    the other weights
    idle               the main thread          the main thread        the main thread
    on a job           the worker               the worker             the worker
    on a delayed job   the worker               the device reads them  the worker

A step changes nothing until its one `commit`, so an interrupt before that loses only device time.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxoffload._cluster import Cluster
from jaxoffload.device.program import Program
from jaxoffload.device.route import Staged
from jaxoffload.engine.accumulator import Accumulator, MicroBatch
from jaxoffload.engine.gate import Gate
from jaxoffload.engine.host_state import HostState
from jaxoffload.engine.jitted import JittedOptimizer
from jaxoffload.engine.loss_scale import LossScale
from jaxoffload.engine.optimizer import Update
from jaxoffload.engine.progress import Progress, Window
from jaxoffload.engine.results import Phase, StepResult, timed
from jaxoffload.engine.weights import DeviceWeights, Snapshot
from jaxoffload.engine.worker import Worker

log = logging.getLogger("jaxoffload")


class Pipeline:
    """Its methods are for the main thread, but for the two jobs that it gives the worker."""

    def __init__(
        self,
        program: Program,
        state: HostState,
        accumulator: Accumulator,
        buffers: list[list[Staged]],
        frozen: list[Staged],
        cluster: Cluster,
        notice: str | None,
    ) -> None:
        self._notices = [notice] if notice else []  # For the first step's log.
        self.program, self.options, self.cluster = program, program.options, cluster
        self.state, self.accumulator, self.buffers = state, accumulator, buffers
        self._gate = Gate(state.model, self.options.clip_norm, cluster)
        self._device = DeviceWeights(program, frozen)
        self._evaluated: Snapshot | None = None
        self._damage: str | None = None  # Why the state is half written, if it is.

        shown, scale = self.publish(), LossScale() if self.options.scales_loss else None
        # An unfused update gathers its leaves, and only the main thread may issue collectives.
        inline = isinstance(state.optimizer, JittedOptimizer) and cluster.size > 1
        self._worker = Worker(Progress(shown, shown, loss_scale=scale).showing(shown), inline)

    @property
    def progress(self) -> Progress:
        return self._worker.progress

    def step(self, args: Sequence[Any], weight: float) -> StepResult:
        program, route = self.program, self.program.route
        phases: list[Phase] = []
        self._worker.catch_up()
        self._require_whole()
        self._evaluated = None
        if self._notices:
            log.info("jaxoffload: %s", self._notices.pop())
        with timed("transfer", phases):
            weights, scale = self._device.of(self.progress.visible), self.progress.window_scale
        with timed("device", phases):
            route.expect()
            sent, loss, aux = program.run(program.step, weights, np.float32(scale), args=args)
        with timed("transfer", phases):
            grads = route.receive(sent)
        with timed("wait", phases):
            self._worker.wait()

        before = self.progress
        batch = MicroBatch(grads, weight, scale, is_first=not before.window.weight)
        del weights, sent, grads  # The job alone is to keep the gradients alive.
        window = before.window.adding(float(loss), weight)
        phases += self._worker.take_phases()
        progress = replace(before, steps=before.steps + 1, window=window, unreported=None)
        is_delayed = self.options.delays(before.windows)
        if window.micro_batches == self.options.accumulate:
            self._close_window(progress, batch)
        else:
            self._worker.commit(progress, functools.partial(self._add, batch), is_delayed)
        del batch

        norms = before.unreported
        if not is_delayed:
            with timed("wait", phases):
                self._worker.wait()
            norms = self.progress.unreported or norms
            self._worker.commit(replace(self.progress, unreported=None))
            phases += self._worker.take_phases()
        if norms is None:
            return StepResult(loss, aux, None, False, scale, tuple(phases))
        skipped = not math.isfinite(norms.total)
        by_leaf = self.state.model.trained_tree(norms.leaves)
        return StepResult(loss, aux, norms.total, skipped, scale, tuple(phases), by_leaf)

    def flush(self) -> None:
        self.settle()
        if self.progress.window.micro_batches:
            self._evaluated = None
            self._close_window(self.progress, None)
            self._worker.catch_up()

    def evaluate(self, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.settle()
        latest = self.progress.latest
        if latest.looks_ahead and self._evaluated is None:
            stage, dtype = self.program.route.stage, self.options.compute_dtype
            buffers = [stage(leaf.layout, dtype) for leaf in self.state.model.trained]
            self._evaluated = self.state.publish(buffers)
        weights = self._device.of(self._evaluated or latest)
        return self.program.run(self.program.evaluator(fn), weights, args=args)

    def settle(self, may_be_damaged: bool = False) -> HostState:
        """Waits for the worker. Until the next step or flush, the state is the caller's."""
        self._worker.wait()
        if not may_be_damaged:
            self._require_whole()
        return self.state

    def set_params(self, values: Sequence[Any]) -> None:
        with self.overwriting():
            self.state.set_params(values)
            shown = self.publish()
            self.resume(replace(self.progress, visible=shown, latest=shown, window=Window()))

    @contextlib.contextmanager
    def overwriting(self) -> Iterator[None]:
        """Around a change of the settled state that could be cut short."""
        self._damage, self._evaluated = "restore or set_params was cut short", None
        self._device.forget()
        yield
        self._damage = None

    def resume(self, progress: Progress) -> None:
        self._worker.commit(progress)

    def publish(self) -> Snapshot:
        """Writes all the buffers, since no update does that for a leaf that never moves."""
        return [self.state.publish(buffers) for buffers in self.buffers][0]  # noqa: RUF015

    def close(self) -> None:
        """Frees all but the master weights and the optimizer's state."""
        try:
            self._worker.wait()
        except Exception:  # The job has ended, which an interrupt would not show.
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        nothing = Snapshot([])
        self.resume(replace(self.progress, visible=nothing, latest=nothing))
        self.buffers, self.accumulator.sums, self._evaluated = [], [], None
        self._device.forget()
        self._worker.stop()
        self.state.close(is_whole=self._damage is None)

    def _require_whole(self) -> None:
        if self._damage:
            raise RuntimeError(f"{self._damage}; restore a checkpoint to go on")

    def _close_window(self, progress: Progress, last: MicroBatch | None) -> None:
        number = progress.windows
        update = self.state.optimizer.prepare(progress.updates, self.options.forecasts(number))
        job = functools.partial(self._update, update, last, progress.window, progress.window_scale)
        closed = replace(progress, windows=number + 1, window=Window()).showing(progress.latest)
        self._worker.commit(closed, job, self.options.delays(number))

    def _add(self, batch: MicroBatch, progress: Progress) -> Progress:
        self.accumulator.add(batch)
        return progress

    def _update(
        self,
        update: Update,
        last: MicroBatch | None,
        window: Window,
        used_scale: float,
        progress: Progress,
    ) -> Progress:
        number, shown = progress.windows - 1, progress.visible
        share = self.accumulator.close(last, window.weight) if window.weight else None
        norms = self._gate.measure(share) if share else None
        if share and norms and math.isfinite(norms.total):
            spare = [buffers for buffers in self.buffers if buffers is not shown.buffers]
            written = Snapshot((spare or self.buffers)[0], self.options.forecasts(number))
            gradient = self._gate.clip(share, norms, update.max_norm, window.loss)
            try:
                update.run(gradient, written.arrays)
            except OSError as error:
                self._damage = f"an update failed halfway ({error})"
                raise
            progress = replace(self._gate.after_update(progress, norms), latest=written)
        else:
            progress = self._gate.after_skip(progress, norms, window, used_scale)

        if self.options.delays(number):
            return progress
        if progress.latest.looks_ahead:  # The warm-up's last: its forecast is for the window after.
            return progress.showing(self.state.publish(shown.buffers))
        return progress.showing(progress.latest)
