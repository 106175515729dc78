"""A step, in order: weights up, gradients down, the gate, the update.

The pipeline owns every buffer. Who may touch them depends on the worker alone:

    the worker is      the state and the sum    the visible weights    the other weights
    idle               the main thread          the main thread        the main thread
    on a job           the worker               the worker             the worker
    on a delayed job   the worker               the device reads them  the worker
    on a hidden job    the worker; each chunk of the sum and of the weights that it has released
                       is the device's

A step changes nothing until its one `commit`, so an interrupt before that loses only device time.
The direct route is the exception: backward writes the open window's sum, which with a delay is not
the one that the worker reads. So there, signals wait from the launch until the commit, and a step
that fails after it has added to a sum drops that window.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jaxoffload._cluster import Cluster
from jaxoffload._signals import signals_deferred
from jaxoffload.device.direct import DirectRoute
from jaxoffload.device.program import Program
from jaxoffload.device.route import Staged
from jaxoffload.engine.accumulator import Accumulator, MicroBatch
from jaxoffload.engine.gate import Gate
from jaxoffload.engine.host_state import HostState
from jaxoffload.engine.jitted import JittedOptimizer
from jaxoffload.engine.loss_scale import LossScale
from jaxoffload.engine.optimizer import Pace, Update
from jaxoffload.engine.progress import Norms, Progress, Window
from jaxoffload.engine.results import Phase, StepResult, timed
from jaxoffload.engine.weights import DeviceWeights, Snapshot
from jaxoffload.engine.worker import Worker
from jaxoffload.kernel.link import FETCH
from jaxoffload.state.stores import Stretch

log = logging.getLogger("jaxoffload")

Write: TypeAlias = Callable[[Pace | None], None]  # Carries out an update that has passed the gate.
Judge: TypeAlias = Callable[[Progress], tuple[Progress, Write | None]]


class Pipeline:
    """Its methods are for the main thread, but for the jobs that it gives the worker."""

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
        is_fused = not isinstance(state.optimizer, JittedOptimizer)
        inline = not is_fused and cluster.size > 1
        self._direct = program.route if isinstance(program.route, DirectRoute) else None
        # The device may wait for a hidden update, so that must not need JAX as an unfused one does.
        can_hide = is_fused and self.options.stream_params and self.options.delay is None
        self._hides = can_hide and self._direct is not None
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
            launch = program.prepare(program.step, weights, np.float32(scale), args=args)
        del weights

        with self._writing_the_sum():
            batch = MicroBatch(weight, scale, is_first=not self.progress.window.weight)
            with timed("device", phases):
                route.expect(self.accumulator.landing(batch, self.progress))
                sent, loss, aux = launch()
            with timed("transfer", phases):
                batch = batch._replace(arrival=route.receive(sent))
            with timed("wait", phases):
                self._worker.wait()
            phases += self._worker.take_phases()
            del launch, sent  # The job alone is to keep the gradients alive.
            norms, waits = self._commit(batch, float(loss))
            del batch

        if waits:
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
        return self.program.prepare(self.program.evaluator(fn), weights, args=args)()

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
        if self._direct:
            self._direct.open_gate()  # A hidden update may have failed.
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
        self.buffers, self._evaluated = [], None
        self.accumulator.release()
        self._device.forget()
        self._worker.stop()
        self.program.route.close()
        self.state.close(is_whole=self._damage is None)

    def _require_whole(self) -> None:
        if self._damage:
            raise RuntimeError(f"{self._damage}; restore a checkpoint to go on")

    @contextlib.contextmanager
    def _writing_the_sum(self) -> Iterator[None]:
        """Around a step from its launch to its commit, if backward writes the sum."""
        if self._direct is None:
            yield
            return
        before = self.progress
        with signals_deferred():
            try:
                yield
            except Exception as error:
                if self._damage:
                    self._worker.wait()  # Raises what stopped the device.
                is_lost = before.window.weight and self.progress.steps == before.steps
                if is_lost and self._direct.has_written:
                    self._worker.commit(replace(self.progress, window=Window()))
                    note = (
                        "jaxoffload: this step had begun to add its gradient, so the "
                        f"{before.window.micro_batches} micro-batches accumulated before it are "
                        "dropped too. The next step starts a new window."
                    )
                    error.add_note(note)
                    log.warning(note)
                raise

    def _commit(self, batch: MicroBatch, loss: float) -> tuple[Norms | None, bool]:
        """Counts the step, and starts the host's work on it.

        Returns the norms to report so far, and whether the step is to wait for that work.
        """
        before = self.progress
        window, is_delayed = (
            before.window.adding(loss, batch.weight),
            self.options.delays(before.windows),
        )
        progress = replace(before, steps=before.steps + 1, window=window, unreported=None)
        if window.micro_batches < self.options.accumulate:
            self._worker.commit(progress, functools.partial(self._add, batch), is_delayed)
        elif self._hides:
            return self._close_window_hidden(progress, batch), False
        else:
            self._close_window(progress, batch)
        return before.unreported, not is_delayed

    def _close_window(self, progress: Progress, last: MicroBatch | None) -> None:
        closed, judge = self._closing(progress, last)
        job = functools.partial(self._update, judge)
        self._worker.commit(closed, job, self.options.delays(progress.windows))

    def _close_window_hidden(self, progress: Progress, last: MicroBatch) -> Norms | None:
        """Reaches the verdict here, and leaves the writing to go on under the next forward pass."""
        assert self._direct
        closed, judge = self._closing(progress, last)
        judged, write = judge(closed)
        shown = replace(judged, unreported=None).showing(judged.latest)
        if write is None:
            self._worker.commit(shown)
        else:
            self._direct.close_gate()
            job = functools.partial(self._write_hidden, self._direct, write)
            self._worker.commit(shown, job, delayed=True)
        return judged.unreported

    def _closing(self, progress: Progress, last: MicroBatch | None) -> tuple[Progress, Judge]:
        number = progress.windows
        update = self.state.optimizer.prepare(progress.updates, self.options.forecasts(number))
        judge = functools.partial(self._judge, update, last, progress.window, progress.window_scale)
        return replace(progress, windows=number + 1, window=Window()).showing(
            progress.latest
        ), judge

    def _add(self, batch: MicroBatch, progress: Progress) -> Progress:
        self.accumulator.add(batch)
        return progress

    def _judge(
        self,
        update: Update,
        last: MicroBatch | None,
        window: Window,
        used_scale: float,
        progress: Progress,
    ) -> tuple[Progress, Write | None]:
        """The progress that the update will make, and the update itself unless it is skipped."""
        number, shown = progress.windows - 1, progress.visible
        share = self.accumulator.close(number, last, window.weight) if window.weight else None
        norms = self._gate.measure(share) if share else None
        if not (share and norms and math.isfinite(norms.total)):
            return self._gate.after_skip(progress, norms, window, used_scale), None
        spare = [buffers for buffers in self.buffers if buffers is not shown.buffers]
        written = Snapshot((spare or self.buffers)[0], self.options.forecasts(number))
        gradient = self._gate.clip(share, norms, update.max_norm, window.loss)
        updated = replace(self._gate.after_update(progress, norms), latest=written)
        return updated, functools.partial(update.run, gradient, written.arrays)

    def _update(self, judge: Judge, progress: Progress) -> Progress:
        progress, write = judge(progress)
        try:
            if write:
                write(None)
        except OSError as error:
            self._damage = f"an update failed halfway ({error})"
            raise

        if self.options.delays(progress.windows - 1):
            return progress
        if progress.latest.looks_ahead:  # The warm-up's last: its forecast is for the window after.
            return progress.showing(self.state.publish(progress.visible.buffers))
        return progress.showing(progress.latest)

    def _write_hidden(self, route: DirectRoute, write: Write, progress: Progress) -> Progress:
        try:
            fetches = (x for x in route.itinerary.transfers if x.term == FETCH)
            write(Pace([Stretch(x.leaf, x.first, x.end) for x in fetches], route.release))
        except Exception as error:  # The update has been reported, so it cannot just be left out.
            self._damage = f"an update failed halfway ({error})"
            raise
        finally:
            route.open_gate(self._damage)
        return progress
