"""The training loop."""

import contextlib
import functools
import itertools
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxoffload import _machine
from jaxoffload._types import PyTree
from jaxoffload.checkpoint import directory
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune import disk, dpo, recipe, trackers
from jaxoffload.finetune.layouts import Job, Layout
from jaxoffload.finetune.output import METRICS, PLOT, Output, Record
from jaxoffload.finetune.packing import Batch, Rows, Split, micro_batches
from jaxoffload.model.sharding import DATA_AXIS
from jaxoffload.trainer import Trainer

EVALUATIONS = 10  # In a run by default, besides the one before it.
PATIENCE = 5  # Bad updates in a row, after which the run has diverged.
BAD_LOSS = 1.5  # Times the larger of the first loss and that of guessing at random.


class DivergedError(Exception):
    """The run has ruined its model."""


def start(
    job: Job, layout: Layout, params: PyTree, steps: int, budget: int | None = None
) -> Trainer:
    """A Trainer on all the devices that JAX sees. What exceeds `budget` goes to --state-dir."""
    _machine.return_freed_memory()  # The Trainer counts what the process holds.
    devices = jax.local_devices()
    mesh = jax.sharding.Mesh(np.array(devices), (DATA_AXIS,)) if len(devices) > 1 else None
    optimizer = recipe.optimizer(job.model, job.settings, steps)
    options = layout.options()
    options["clip_norm"] = job.settings.clip_norm or None
    if budget:
        options |= {"state_dir": job.settings.state_dir, "host_memory": budget}
    return Trainer(job.loss, params, optimizer, mesh=mesh, has_aux=job.is_dpo, **options)


def update(trainer: Trainer, batches: Sequence[Batch]) -> Record:
    """One window, in which each micro-batch weighs as much as the tokens or pairs in its loss."""
    weights = list(map(_weight, batches))
    results = [trainer.step(x, weight=weight) for x, weight in zip(batches, weights, strict=True)]
    return _means([(x.loss, x.aux) for x in results], weights) | {
        "grad_norm": results[-1].metrics["grad_norm"],
        "tokens": sum(int(np.count_nonzero(batch["segments"])) for batch in batches),
        "taught_tokens": sum(int(batch["weights"].sum()) for batch in batches),
    }


def _weight(batch: Batch) -> int:
    if "reference" in batch:
        return int(batch["segments"][:, 0].max(axis=1).sum())
    return int(batch["weights"].sum())


def _means(results: Sequence[tuple[jax.Array, Record | None]], weights: Sequence[int]) -> Record:
    """Of each batch's loss and metrics."""
    records = [{"loss": loss} | (metrics or {}) for loss, metrics in results]
    mean = lambda key: float(np.average([float(x[key]) for x in records], weights=weights))
    return {key: mean(key) for key in records[0]}


def is_far_worse(loss: float | None, before: float) -> bool:
    """By half, but by at least 0.1 nats, and by 1 in any case. NaN is worse than anything."""
    return loss is None or not loss - before <= np.clip(before / 2, 0.1, 1)


class Loop:
    """Takes a Trainer through a run, from the checkpoint in `output` if there is one."""

    def __init__(
        self, trainer: Trainer, job: Job, layout: Layout, split: Split, output: Output
    ) -> None:
        self._trainer, self._job, self._layout = trainer, job, layout
        self._split, self._output = split, output
        self._schedule = recipe.schedule(job.settings, split.steps)
        self._pairs = [x for x in split[:2] if isinstance(x, dpo.PairRows)]
        self._has_evaluated = False  # The first time, that takes a compilation.
        self._signals: list[int] = []
        extra = self._restore()
        self.step = extra["step"]
        if "reference" in extra:
            for rows, reference in zip(self._pairs, extra["reference"], strict=True):
                rows.reference = reference
        elif self._pairs:
            self._measure_reference()
        self._updates = self.step - trainer.skipped_updates  # A skip holds the schedule too.
        output.rewind(self.step)

    def _restore(self) -> Record:
        """From the newest checkpoint that is whole."""
        for saved in reversed(self._output.saved()):
            try:
                return self._trainer.restore(saved.path)
            except CheckpointError as error:
                self._output.note_damage(saved.path, error)
        self._output.require_whole_checkpoint()
        return {"step": 0}

    def _measure_reference(self) -> None:
        """One pass of the model as it came, over the rows that the run will see."""
        split, size, loss = self._split, self._layout.rows, self._job.loss
        assert isinstance(loss, dpo.Loss)
        training, held_out = self._pairs
        steps = range(min(split.steps, split.epochs.steps))
        parts = [(training, split.epochs.rows_of(step)) for step in steps]
        parts.append((held_out, np.arange(len(held_out))))
        batches = [(rows, x[i : i + size]) for rows, x in parts for i in range(0, len(x), size)]
        log_probs = functools.partial(self._trainer.evaluate, loss.log_probs)
        for rows, chosen in _bar(batches, desc="Reference", unit="batch"):
            rows.measure(chosen, size, log_probs)

    def run(self) -> int | None:
        """Ends with a checkpoint. Returns the signal that cut it short, if one did.

        Raises:
            DivergedError: The loss has stayed bad, or the model ends far worse than it began.
        """
        with trackers.reporting(self._job.settings.report_to, self._output) as tracking:
            # What may take a compilation comes first, while a stop would lose nothing.
            before = {} if self.step else self._validate("initial_val_")
            if self.step:
                self._catch_up(tracking)
            with _noting_signals(self._signals):
                self._train(before, tracking)
                self._save()
                # After a signal there is no time for a compilation.
                can_judge = self._has_evaluated or not self._signals
                harm = self._judge() if can_judge else None
                self._plot()
            if self.step < self._split.steps or self._owes_validation() or not can_judge:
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

    def _train(self, before: Record, tracking: trackers.Tracking) -> None:
        """Up to the last step or a signal. `before` goes into the first record."""
        steps, minutes = self._split.steps, disk.save_minutes(self._job, self._layout)
        saved = time.monotonic()
        with _bar(total=steps, initial=self.step, unit="step") as bar:
            while self.step < steps and not self._signals:
                record = self._step() | (before if self.step == 1 else {})
                self._record(record)
                tracking.report(self._output.records[-1])
                speed = f"{record['tokens_per_second']:,.0f} tokens/s"
                bar.set_postfix_str(f"loss {record['loss']:.4f}, {speed}", refresh=False)
                bar.update()
                if (streak := self._bad_streak()) >= PATIENCE:
                    self._plot()
                    raise DivergedError(
                        f"training has diverged by step {self.step}, as "
                        f"{self._output.folder / METRICS} shows"
                    )
                is_due = time.monotonic() - saved >= 60 * minutes
                if is_due and not streak and self.step < steps and not self._signals:
                    self._save()
                    self._judge()
                    self._plot()
                    saved = time.monotonic()

    def _step(self) -> Record:
        split, layout = self._split, self._layout
        began, chosen = time.perf_counter(), split.epochs.rows_of(self.step)
        batches = micro_batches(split.training, chosen, layout.accumulate, layout.rows)
        record = {"step": self.step + 1} | update(self._trainer, batches)
        record["tokens_per_second"] = record["tokens"] / (time.perf_counter() - began)
        record["learning_rate"] = float(self._schedule(self._updates))
        self.step += 1
        self._updates += math.isfinite(record["grad_norm"])
        record["epoch"] = self.step / split.epochs.steps
        return record

    def _record(self, record: Record) -> None:
        """With a validation, if one is due. Its failure does not cost the updates so far."""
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
        return bool(len(self._split.held_out)) and (self.step % every == 0 or self.step == steps)

    def _owes_validation(self) -> bool:
        last = self._output.records[-1] if self._output.records else {}
        return (
            self._is_validation_due() and last.get("step") == self.step and "val_loss" not in last
        )

    def _validate(self, prefix: str) -> Record:
        """Gives up at a signal."""
        rows = self._split.held_out
        found = self._evaluate(rows, np.arange(len(rows)), until=self._signals)
        return {prefix + key: x for key, x in found.items()}

    def _evaluate(self, rows: Rows, chosen: np.ndarray, until: Sequence[int] = ()) -> Record:
        size, results, weights = self._layout.rows, [], []
        for first in range(0, len(chosen), size):
            if until:
                return {}
            batch = rows.batch(chosen[first : first + size], size)
            result = jax.device_get(self._trainer.evaluate(self._job.loss, batch))
            self._has_evaluated = True
            results.append(result if self._job.is_dpo else (result, None))
            weights.append(_weight(batch))
        return _means(results, weights) if results else {}

    def _first_update(self) -> Record | None:
        """The first that was not skipped. Its loss is that of the model as it came."""
        return next((x for x in self._output.records if x["grad_norm"] is not None), None)

    def _bad_streak(self) -> int:
        """How many of the latest updates were skipped or had a loss beyond all reason."""
        keys = ["loss", "chosen_loss"] if self._job.is_dpo else ["loss"]
        first = (self._first_update() or {}).get(keys[-1]) or 0
        worst = BAD_LOSS * max(first, math.log(self._job.model.config.vocabulary))
        is_bad = lambda x: x["grad_norm"] is None or any(x[y] is None or x[y] > worst for y in keys)
        return len(list(itertools.takewhile(is_bad, reversed(self._output.records))))

    def _harm(self) -> str | None:
        """How the weights are far worse than at the start, if they are.

        The first update's rows tell that without the noise of a loss curve, whose last point is
        also from before the last update.

        DPO's own loss cannot tell: it may be zero for a model that has lost its language, and far
        above its first ln 2 for a few mislabelled pairs. So the chosen answers' cross-entropy does.
        A sound run raises that too, but not half way to that of guessing.
        """
        if (first := self._first_update()) is None:
            return "no gradient was finite" if self._output.records else None
        rows = self._split.epochs.rows_of(first["step"] - 1)
        key = "chosen_loss" if self._job.is_dpo else "loss"
        before, now = first[key], self._evaluate(self._split.training, rows)[key]
        half_way = max((math.log(self._job.model.config.vocabulary) - before) / 2, 1)
        if now - before <= half_way if self._job.is_dpo else not is_far_worse(now, before):
            return None
        return f"the {key} of its first batch has risen from {before:.4f} to {now:.4f}"

    def _save(self) -> None:
        older = self._output.saved()
        if self.step == (older[-1].step if older else 0):
            return
        extra = self._output.extra(self.step, self._layout)
        if self._pairs:
            extra["reference"] = [rows.reference for rows in self._pairs]
        self._trainer.save(self._output.checkpoints, keep=len(older) + 1, extra=extra)
        for path in self._output.damaged:
            directory.remove(path)

    def _judge(self) -> str | None:
        """Drops a checkpoint only for enough newer ones that are no worse. Returns `_harm()`."""
        reason = self._harm()
        if not (saved := self._output.saved()):
            return reason
        self._output.note_harm(saved[-1].step, 1 + bool(self._bad_streak()) if reason else 0)
        harms = [checkpoint.harm or 0 for checkpoint in self._output.saved()]
        for index, checkpoint in enumerate(saved):
            successors = sum(harm <= harms[index] for harm in harms[index + 1 :])
            if successors >= self._job.settings.keep_checkpoints:
                directory.remove(checkpoint.path)
        return reason

    def _plot(self) -> None:
        try:
            self._output.plot(self._job.settings.model)
        except Exception as error:  # Matplotlib has its own files, fonts and settings.
            print(f"Warning: cannot draw {PLOT}: {error}", file=sys.stderr)


def _bar(items: Sequence[Any] | None = None, **options: Any) -> tqdm:
    seconds = 0.1 if sys.stderr.isatty() else 10  # A log file keeps every redrawing.
    return tqdm(items, dynamic_ncols=True, mininterval=seconds, **options)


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
