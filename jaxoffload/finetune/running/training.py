"""The training loop."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxoffload import _host
from jaxoffload._types import PyTree
from jaxoffload.finetune import recipe, released
from jaxoffload.finetune.data.packing import Batch, Rows, micro_batches
from jaxoffload.finetune.harm import Health
from jaxoffload.finetune.objectives import Objective
from jaxoffload.finetune.preparing import Prepared
from jaxoffload.finetune.running import best, display, keeping, sampling, trackers
from jaxoffload.finetune.running.output import METRICS, Output, Record, finite
from jaxoffload.finetune.sizing import drives
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.fit.layouts import Layout
from jaxoffload.fit.search import Choice
from jaxoffload.spec.sharding import DATA_AXIS
from jaxoffload.trainer import Trainer

EVALUATIONS = 10  # In a run by default, besides the one before it.


class DivergedError(Exception):
    """The run has ruined its model."""


def start(job: Job, choice: Choice, params: PyTree, steps: int) -> Trainer:
    """A Trainer on all the devices that JAX sees."""
    _host.return_freed_memory()  # The Trainer counts what the process holds.
    options = job.options(choice.layout)
    options["clip_norm"] = job.settings.clip_norm or None
    if len(devices := jax.local_devices()) > 1:
        options["mesh"] = jax.sharding.Mesh(np.array(devices), (DATA_AXIS,))
    if choice.allowance:
        options |= {"state_dir": job.settings.state_dir, "host_memory": choice.allowance}
    optimizer = recipe.optimizer(job.model, job.settings, steps)
    params = job.roles.held(params, choice.layout.dtype)
    return Trainer(job.objective.loss, params, optimizer, **options)


def update(trainer: Trainer, objective: Objective, batches: Sequence[Batch]) -> Record:
    """One window, in which each micro-batch weighs as much as the units in its loss."""
    weights = list(map(objective.weight, batches))
    results = [trainer.step(x, weight=weight) for x, weight in zip(batches, weights, strict=True)]
    return _means([(x.loss, x.aux) for x in results], weights) | {
        "grad_norm": results[-1].metrics["grad_norm"],
        "tokens": sum(int(np.count_nonzero(batch["segments"])) for batch in batches),
        "taught_tokens": sum(int(batch["weights"].sum()) for batch in batches),
    }


def _means(results: Sequence[tuple[jax.Array, Record]], weights: Sequence[int]) -> Record:
    """Of each batch's loss and metrics."""
    records = [{"loss": loss} | metrics for loss, metrics in results]
    mean = lambda key: float(np.average([float(x[key]) for x in records], weights=weights))
    return {key: mean(key) for key in records[0]}


def evaluate(
    trainer: Trainer, objective: Objective, batches: Iterable[Batch], until: Sequence[int] = ()
) -> Record:
    """The means of the loss and the metrics, or nothing once `until` has an entry."""
    results, weights = [], []
    for batch in batches:
        if until:
            return {}
        results.append(jax.device_get(trainer.evaluate(objective.loss, batch)))
        weights.append(objective.weight(batch))
    return _means(results, weights) if results else {}


class Loop:
    """Takes a Trainer through a run, from the checkpoint in `output` if there is one.

    Args:
        first: The lazy weights that the Trainer was made of.
    """

    def __init__(
        self,
        trainer: Trainer,
        job: Job,
        layout: Layout,
        prepared: Prepared,
        output: Output,
        first: PyTree,
    ) -> None:
        split = prepared.split
        self._trainer, self._job, self._objective = trainer, job, job.objective
        self._layout, self._split, self._output = layout, split, output
        self._schedule = recipe.schedule(job.settings, split.steps)
        self._watch = self._objective.watched, job.model.config.vocabulary
        self._has_evaluated = False  # The first time, that takes a compilation.
        self._signals: list[int] = []

        stored = keeping.restore(trainer, output)
        self.step: int = stored.get("step", 0)
        self._updates = self.step - trainer.skipped_updates  # A skip holds the schedule too.
        self._prepared = self._prepare(first, stored)
        output.rewind(self.step)
        self._sampler = sampling.Sampler(job, layout, prepared, output, self.step or -1)
        if "health" in stored:
            self._health = Health(**stored["health"])
        else:
            self._health = released.replay_health(output.records, *self._watch)

    def _prepare(self, first: PyTree, stored: Record) -> Record:
        """Lends the objective the first weights again, should a resumed run need them."""
        trainer, is_rewound = self._trainer, False

        def evaluate_first(*arguments: Any) -> Any:
            nonlocal is_rewound
            if self.step and not is_rewound:
                trainer.set_params(self._job.roles.held(first, self._layout.dtype))
                is_rewound = True
            return trainer.evaluate(*arguments)

        prepared = self._objective.prepare(self._split, self._layout.rows, evaluate_first, stored)
        if is_rewound:
            keeping.restore(trainer, self._output)
        return prepared

    @property
    def is_over(self) -> bool:
        patience, records = self._job.settings.patience, self._output.records
        if (
            patience
            and records
            and "val_loss" in records[-1]
            and best.waited(self._output) >= patience
        ):
            return True
        return self.step >= self._split.steps

    def run(self, expected: display.Expected | None = None) -> int | None:
        """Ends with a checkpoint. Returns the signal that cut it short, if one did.

        Raises:
            DivergedError: The loss has stayed bad, or the model ends far worse than it began.
        """
        with trackers.reporting(self._job.settings.report_to, self._output) as tracking:
            # What may take a compilation comes first, while a stop would lose nothing.
            before = {} if self.step else self._validate("initial_val_")
            display.show_start(before)
            if self.step:
                self._catch_up(tracking)
            else:
                self._sample(tracking)
            with _noting_signals(self._signals):
                self._train(before, tracking, expected)
                self._save()
                # After a signal there is no time for a compilation.
                can_judge = self._has_evaluated or not self._signals
                harm = self._judge() if can_judge else None
                self._plot()
            owes = self._owes_validation() or (
                self._is_validation_due() and self._sampler.lacks(self.step)
            )
            if not self.is_over or (owes and self._signals) or not can_judge:
                tracking.status = trackers.STOPPED
                return self._signals[0]
            if harm:
                raise DivergedError(f"training has diverged: {harm}")
        return None

    def _catch_up(self, tracking: trackers.Tracking) -> None:
        """With what a signal or a kill left undone after the checkpoint."""
        self._judge()
        if self._owes_validation():
            self._output.amend(self._validate("val_"))
            tracking.report(self._output.records[-1])
        self._follow_up(tracking)

    def _follow_up(self, tracking: trackers.Tracking) -> None:
        """On the last step's validation, if it is one that has any."""
        if self._job.settings.keep_best and self._output.records:
            self._keep_best()
        if self._is_validation_due():
            self._sample(tracking)

    def _keep_best(self) -> None:
        """Its failure does not cost the updates so far."""
        try:
            best.consider(self._trainer, self._output, self._layout)
        except OSError:
            self._save()
            raise

    def _sample(self, tracking: trackers.Tracking) -> None:
        samples = self._sampler.answer(self.step, self._trainer.evaluate, self._signals)
        tracking.report_samples(samples)

    def _train(
        self, before: Record, tracking: trackers.Tracking, expected: display.Expected | None
    ) -> None:
        """Up to the last step or a signal. `before` goes into the first record."""
        steps, minutes = self._split.steps, drives.save_minutes(self._job, self._layout)
        saved = time.monotonic()
        with display.following(self.step, steps, expected) as show:
            while not self.is_over and not self._signals:
                self._record(self._step() | (before if self.step == 1 else {}))
                tracking.report(self._output.records[-1])
                show(self._output.records[-1])
                if self._health.has_diverged:
                    self._plot()
                    raise DivergedError(
                        f"training has diverged by step {self.step}, as "
                        f"{self._output.folder / METRICS} shows"
                    )
                self._follow_up(tracking)
                is_due = time.monotonic() - saved >= 60 * minutes
                is_due |= self.step % (self._job.settings.save_steps or math.inf) == 0
                if is_due and not (self.is_over or self._health.bad_streak or self._signals):
                    self._save()
                    self._judge()
                    self._plot()
                    saved = time.monotonic()

    def _step(self) -> Record:
        split, layout = self._split, self._layout
        began, chosen = time.perf_counter(), split.epochs.rows_of(self.step)
        batches = micro_batches(split.training, chosen, layout.accumulate, layout.rows)
        record = {"step": self.step + 1} | update(self._trainer, self._objective, batches)
        record["tokens_per_second"] = record["tokens"] / (time.perf_counter() - began)
        record["learning_rate"] = float(self._schedule(self._updates))
        self.step += 1
        self._updates += math.isfinite(record["grad_norm"])
        record["epoch"] = self.step / split.epochs.steps
        return record

    def _record(self, record: Record) -> None:
        """With a validation, if one is due. Its failure does not cost the updates so far."""
        self._health = self._health.after(finite(record), *self._watch)
        try:
            validation = self._validate("val_") if self._is_validation_due() else {}
        except Exception:
            self._output.add(record)
            self._save()
            raise
        self._output.add(record | validation)

    def _is_validation_due(self) -> bool:
        steps = self._split.steps
        every = self._job.settings.eval_every or math.ceil(steps / EVALUATIONS)
        return self.step % every == 0 or self.step == steps

    def _owes_validation(self) -> bool:
        last = self._output.records[-1] if self._output.records else {}
        is_due = len(self._split.held_out) > 0 and self._is_validation_due()
        return is_due and last.get("step") == self.step and "val_loss" not in last

    def _validate(self, prefix: str) -> Record:
        """Gives up at a signal."""
        rows = self._split.held_out
        found = self._evaluate(rows, np.arange(len(rows)), until=self._signals)
        return {prefix + key: x for key, x in found.items()}

    def _evaluate(self, rows: Rows, chosen: np.ndarray, until: Sequence[int] = ()) -> Record:
        found = evaluate(
            self._trainer, self._objective, rows.batches(chosen, self._layout.rows), until
        )
        self._has_evaluated |= bool(found)
        return found

    def _harm(self) -> str | None:
        """How the weights are far worse than at the start, if they are.

        The first update's rows tell that without the noise of a loss curve, whose last point is
        also from before the last update.
        """
        if not self._health.first_step:
            return "no gradient was finite" if self.step else None
        key, before = self._objective.watched[-1], self._health.first_loss
        rows = self._split.epochs.rows_of(self._health.first_step - 1)
        now = self._evaluate(self._split.training, rows)[key]
        if not self._objective.is_harmed(before, now):
            return None
        return f"the {key} of its first batch has risen from {before:.4f} to {now:.4f}"

    def _save(self) -> None:
        extra = self._prepared | {"health": self._health._asdict()}
        keeping.save(self._trainer, self._output, self.step, self._layout, extra)

    def _judge(self) -> str | None:
        """Grades the checkpoint of this step, and returns `_harm()`."""
        reason = self._harm()
        harm = self._health.grade(is_harmed=reason is not None)
        keeping.grade(self._output, harm, self._job.settings.keep_checkpoints)
        return reason

    def _plot(self) -> None:
        display.plot(self._output, self._job.settings.model, self._objective.unit)


@contextlib.contextmanager
def _noting_signals(received: list[int]) -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP are only noted. A second Ctrl-C interrupts as usual."""

    def note(number: int, _: object) -> None:
        # Launchers pass on to their child what the terminal has sent it already.
        if received and number == signal.SIGINT and time.monotonic() > times[0] + 1:
            raise KeyboardInterrupt
        received.append(number)
        times.append(time.monotonic())
        print("\nStopping with a checkpoint, after this step.", file=sys.stderr)

    times: list[float] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As `nohup` sets it.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
