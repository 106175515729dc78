"""A step, in order: weights up, gradients down, the decision to update or skip, the update.

The main thread traces, and otherwise waits. The launcher, a thread that no signal reaches, runs the
device and counts the step. The worker updates. The pipeline owns every buffer, and who may touch
them depends on the worker alone:

    the worker is      the state and the sum    the visible weights    the other weights
    idle               the caller               the caller             the caller
    on a job           the worker               the worker             the worker
    on a delayed job   the worker               the device reads them  the worker
    on a hidden job    the worker; each chunk of the sum and of the weights that it has released
                       is the device's

A step that fails before it is counted has changed nothing, unless its route sums gradients: then
backward writes the open window's sum, which with a delay is not the one that the worker reads.
"""

import contextlib
import logging
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.stages import Wrapped

from jaxoffload._cluster import Cluster
from jaxoffload._compat import xla_gpu
from jaxoffload.device.launch import Launch
from jaxoffload.device.rewrite import NOTHING_TO_OFFLOAD
from jaxoffload.device.route import Fence
from jaxoffload.engine.accumulator import Accumulator, MicroBatch
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.budget import Budget
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.engine.host_state import HostState
from jaxoffload.engine.optimizers import Update, Write
from jaxoffload.engine.progress import LossScale, Norms, Progress, Window
from jaxoffload.engine.results import Phase, StepResult, timed
from jaxoffload.engine.weights import DeviceWeights, Snapshot
from jaxoffload.engine.worker import Worker, finish
from jaxoffload.state.stores import Order

log = logging.getLogger("jaxoffload")


class Pipeline:
    """Its public methods are for the main thread."""

    def __init__(
        self,
        blueprint: Blueprint,
        weights: DeviceWeights,
        state: HostState,
        cluster: Cluster,
        cores: CoreTeams,
        budget: Budget,
    ) -> None:
        self.program, self.options, self.cluster = weights.program, blueprint.options, cluster
        self.state, self.buffers, self._weights = state, weights.buffers, weights
        route = self.program.route
        self.accumulator = Accumulator(blueprint, route, cluster, cores)
        self._expects_activations = self.options.offload_activations
        self._may_spill_weights = blueprint.spills_staged and cluster.size > 1
        self._evaluated: Snapshot | None = None
        self._damage: str | None = None  # Why the state is half written, if it is.

        shown, scale = self.publish(), LossScale() if self.options.scales_loss else None
        self.progress = Progress(shown, shown, loss_scale=scale).showing(shown)
        # An unfused update gathers its leaves, and no other collective may run beside that.
        self._gathers = not blueprint.is_fused and cluster.size > 1
        # The device may wait for a hidden update, so that must not need JAX as an unfused one does.
        can_hide = blueprint.is_fused and self.options.stream_params and not self.options.delay
        self._fence = route.fence if can_hide else None
        self._worker, self._launcher = Worker("jaxoffload-update"), Worker("jaxoffload-launch")
        self._budget = budget
        # JAX's caches keep the route, which must not keep its rings and threads for that long.
        self._close_route = weakref.finalize(self, route.close)
        self._close_route.atexit = False
        self._is_delayed = False  # Whether the device may overtake the worker's job.
        self._phases: list[Phase] = []  # Of jobs that no step has reported.

    # A step, from top to bottom.

    def step(self, args: Sequence[Any], weight: float) -> StepResult:
        program, phases = self.program, list[Phase]()
        self._catch_up()
        self._evaluated = None
        exact = program.find_exact(program.loss_fn, args)
        with self._explaining_pinning():
            with timed("transfer", phases):
                weights = self._upload(self.progress.visible, exact)
            scale = self.progress.window_scale
            with timed("device", phases):
                launch = self._prepare(program.step, weights, np.float32(scale), args=args)
            self._check_offloading(launch)
            batch = MicroBatch(weight, scale, is_first=not self.progress.window.weight)
            loss, aux, norms = self._launcher.call(lambda: self._run(launch, batch, phases))

        if not self._is_delayed:
            self._wait_for_worker(phases)
            norms = self.progress.unreported or norms
            self.progress = replace(self.progress, unreported=None)
        if norms is None:
            return StepResult(loss, aux, None, False, scale, tuple(phases))
        skipped = not math.isfinite(norms.total)
        by_leaf = self.state.model.trained_tree(norms.leaves)
        return StepResult(loss, aux, norms.total, skipped, scale, tuple(phases), by_leaf)

    def _prepare(self, jitted: Wrapped, *operands: Any, args: Sequence[Any]) -> Launch:
        launch = self.program.prepare(jitted, *operands, args=args)
        if launch.is_new:
            self._launcher.call(lambda: self._admit(launch))
        return launch

    def _admit(self, launch: Launch) -> None:
        """On the launcher: compiles a program, and makes room on the host for what it needs."""
        with self.program.scope():
            needs = launch.compile()
        self._worker.join()  # It uses the planes that may move, and talks to the other processes.
        with self.cluster.agreeing(Exception):
            self._budget.admit(needs, self.program.route)
        launch.accept()

    def _run(
        self, launch: Launch, batch: MicroBatch, phases: list[Phase]
    ) -> tuple[Any, Any, Norms | None]:
        """On the launcher: runs the device. Returns the loss, `aux` and the norms to report."""
        route, before = self.program.route, self.progress
        buffer = self.accumulator.buffer_for(batch, before)
        try:
            with self._sharing_disk_errors():
                try:
                    with timed("device", phases), self.program.scope():
                        sent, loss, aux = route.run_step(launch, buffer)
                    with timed("transfer", phases):
                        batch = batch._replace(gradients=route.receive(sent))
                finally:
                    self._wait_for_worker(phases)  # Its error may be what stopped the device.
            return loss, aux, self._count(batch, float(loss))
        except BaseException as error:
            if launch.has_written and before.window.weight:
                self._spoil_window(error)
            raise

    def _count(self, batch: MicroBatch, loss: float) -> Norms | None:
        """Counts the step, and starts the host's work on it. Returns the norms to report."""
        before = self.progress
        window = before.window.adding(loss, batch.weight)
        progress = replace(before, steps=before.steps + 1, window=window, unreported=None)
        if window.micro_batches >= self.options.accumulate:
            return self._close_window(progress, batch) or before.unreported

        def add() -> None:
            try:
                self.accumulator.add(batch)
            except BaseException as error:
                self._spoil_window(error)
                raise

        self._start(progress, add, self.options.delays(before.windows))
        return before.unreported

    def _close_window(self, progress: Progress, last: MicroBatch | None) -> Norms | None:
        """Starts the update. A hidden one is decided here and now, so its norms are returned."""
        number = progress.windows
        update = self.state.optimizer.prepare(progress.updates, self.options.forecasts(number))
        closed = replace(progress, windows=number + 1, window=Window()).showing(progress.latest)
        decide = lambda: self._decide(update, last, progress, closed)
        if not (last and (fence := self._fence)):
            self._start(closed, lambda: self._update(*decide()), self.options.delays(number))
            return None

        decided, write = decide()
        shown = replace(decided, unreported=None).showing(decided.latest)
        if write is None:
            self.progress = shown
        else:
            order = fence.close()
            self._start(shown, lambda: self._update_hidden(write, fence, order), is_delayed=True)
        return decided.unreported

    def _decide(
        self, update: Update, last: MicroBatch | None, before: Progress, closed: Progress
    ) -> tuple[Progress, Write | None]:
        """The progress that the update will make, and the update itself unless it is skipped.

        Every process decides alike, and nothing has been written yet.
        """
        gradient = self.accumulator.close(before, last)
        if gradient is None or not math.isfinite(gradient.norms.total):
            names = [leaf.name for leaf in self.state.model.trained]
            return closed.after_skip(before, gradient and gradient.norms, names), None
        spare = [buffers for buffers in self.buffers if buffers is not closed.visible.buffers]
        written = Snapshot((spare or self.buffers)[0], self.options.forecasts(before.windows))
        clipped = gradient.clipped(self.options.clip_norm, update.max_norm)
        return closed.after_update(gradient.norms, written), update.compute(clipped, written.arrays)

    def _update(self, progress: Progress, write: Write | None) -> None:
        """On the worker: writes the state and the device's next weights."""
        with self._writing():
            for _ in write(None) if write else ():
                pass
            if self.options.delays(progress.windows - 1):
                self.progress = progress
            elif progress.latest.looks_ahead:  # The warm-up's last forecasts for the window after.
                self.progress = progress.showing(self.state.publish(progress.visible.buffers))
            else:
                self.progress = progress.showing(progress.latest)

    def _update_hidden(self, write: Write, fence: Fence, order: Order) -> None:
        """The same, under the next forward pass, which fetches each chunk once it is written."""
        try:
            with self._writing():
                for batch in write(order):
                    fence.release(batch)
        finally:
            fence.open(self._damage)

    # The Trainer's other calls.

    @property
    def steps(self) -> int:
        if threading.current_thread() is threading.main_thread():  # Not in the loss's callback.
            self._launcher.join()
        return self.progress.steps

    @property
    def is_whole(self) -> bool:
        return self._damage is None

    def flush(self) -> None:
        self.settle()
        if self.progress.window.micro_batches:
            self._evaluated = None
            self._launcher.call(lambda: self._close_window(self.progress, None))
            self._catch_up()

    def evaluate(self, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.settle()
        latest = self.progress.latest
        if latest.looks_ahead and self._evaluated is None:
            with self._sharing_disk_errors():
                evaluated = self.state.publish(self._weights.spare())
            self._evaluated = evaluated
        evaluator = self.program.evaluator(fn)
        with self._explaining_pinning():
            weights = self._upload(self._evaluated or latest, self.program.find_exact(fn, args))
            launch = self._prepare(evaluator, weights, args=args)
            with self._sharing_disk_errors():
                return self._launcher.call(lambda: self._evaluate(launch))

    def _evaluate(self, launch: Launch) -> Any:
        with self.program.scope():
            return self.program.route.run(launch)

    def settle(self, may_be_damaged: bool = False) -> HostState:
        """Waits for both threads. Until the next step or flush, the state is the caller's."""
        self._launcher.join()
        self._worker.wait()
        if self._damage and not may_be_damaged:
            raise RuntimeError(f"{self._damage}; restore a checkpoint to go on")
        return self.state

    def set_params(self, values: Sequence[Any]) -> None:
        with self.overwriting():
            self.state.set_params(values)
            shown = self.publish()
            self.progress = replace(self.progress, visible=shown, latest=shown, window=Window())

    @contextlib.contextmanager
    def overwriting(self) -> Iterator[None]:
        """Around a change of the settled state that could be cut short."""
        self._damage, self._evaluated = "restore or set_params was cut short", None
        self._weights.forget()
        if self._fence:
            self._fence.open()  # A hidden update may have failed.
        with self._sharing_disk_errors():
            yield
        self._damage = None

    def publish(self) -> Snapshot:
        """Writes all the buffers, since no update does that for a leaf that never moves."""
        return [self.state.publish(buffers) for buffers in self.buffers][0]  # noqa: RUF015

    def close(self) -> None:
        """Frees all but the master weights and the optimizer's state."""
        if not finish([self._launcher, self._worker], sys.exception()):
            return  # A job still uses them.
        nothing = Snapshot([])
        self.progress = replace(self.progress, visible=nothing, latest=nothing)
        self._evaluated = None
        self.buffers.clear()
        self.accumulator.release()
        self._weights.close()
        self._launcher.stop()
        self._worker.stop()
        self._close_route()
        self.state.store.close()
        self._worker.wait()

    # Handing work to the two threads, and what becomes of its errors.

    def _check_offloading(self, launch: Launch) -> None:
        if self._expects_activations and not launch.executables.activation_bytes:
            log.warning("jaxoffload: %s", NOTHING_TO_OFFLOAD)
        self._expects_activations = False  # A later batch may well be too small to have any.

    @contextlib.contextmanager
    def _explaining_pinning(self) -> Iterator[None]:
        """XLA's own message names only its own limit."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if xla_gpu.is_out_of_pinned_memory(error):
                advice = self.program.route.if_pinning_fails
                error.add_note(f"jaxoffload: the driver may refuse to pin more memory. {advice}")
            raise

    def _sharing_disk_errors(self) -> contextlib.AbstractContextManager[None]:
        """Each process has its own disk. The other thread must be idle by the end."""
        if self.options.state_dir:
            return self.cluster.agreeing(OSError)
        return contextlib.nullcontext()

    def _upload(self, snapshot: Snapshot, exact: frozenset[int]) -> list[Any]:
        def upload() -> list[Any]:
            return self._weights.upload(snapshot, exact)

        def upload_together() -> list[Any]:
            self._worker.join()
            with self._sharing_disk_errors():
                return upload()

        reads_disk = self._may_spill_weights and not self.options.stream_params
        return self._launcher.call(upload_together if reads_disk else upload)

    def _start(self, progress: Progress, work: Callable[[], None], is_delayed: bool) -> None:
        def job() -> None:
            with timed("update", self._phases):
                work()

        self.progress, self._is_delayed = progress, is_delayed
        self._worker.start(job)
        if self._gathers:
            self._worker.join()

    def _wait_for_worker(self, phases: list[Phase]) -> None:
        with timed("wait", phases):
            self._worker.wait()
        phases += [self._phases.pop(0) for _ in range(len(self._phases))]

    def _catch_up(self) -> None:
        """As `settle`, but for a job that the device may overtake."""
        self._launcher.join()
        is_over = self._worker.is_idle or not self.is_whole
        if self.cluster.size > 1:  # Another may not have seen a failure yet, and need this device.
            is_over = self._worker.is_idle and not self._worker.has_failed
        if is_over or not self._is_delayed:
            self.settle()

    def _spoil_window(self, error: BaseException) -> None:
        """A part of a gradient cannot be taken out of the sum again."""
        self.progress = replace(self.progress, window=self.progress.window.spoiled())
        note = (
            "jaxoffload: a step failed while its gradient was being added, so the micro-batches of "
            f"its window are dropped, and update {self.progress.windows} will be skipped."
        )
        error.add_note(note)
        log.warning(note)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._sharing_disk_errors():
                yield
        except BaseException as error:
            self._damage = f"an update failed halfway ({error!r})"
            raise
