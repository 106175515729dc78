"""The training loop."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxoffload._types import PyTree
from jaxoffload.finetune import recipe
from jaxoffload.finetune.choice import Job, Layout
from jaxoffload.finetune.output import METRICS, Output, Record
from jaxoffload.finetune.packing import Batch, Epochs, Rows, micro_batches
from jaxoffload.llm import InputError
from jaxoffload.model.sharding import DATA_AXIS
from jaxoffload.trainer import Trainer

EVALUATIONS = 10  # In a run, besides the one before it.
PATIENCE = 5  # Bad updates in a row, after which the run has diverged.
BAD_LOSS = 1.5  # Times the larger of the first loss and that of guessing at random.


class Course(NamedTuple):
    """What a run trains on, and for how long."""

    training: Rows
    held_out: Rows
    epochs: Epochs
    steps: int


def start(job: Job, layout: Layout, params: PyTree, steps: int) -> Trainer:
    """A Trainer on all the devices that JAX sees."""
    devices = jax.local_devices()
    mesh = jax.sharding.Mesh(np.array(devices), (DATA_AXIS,)) if len(devices) > 1 else None
    optimizer = recipe.optimizer(job.model, job.settings.learning_rate, steps)
    return Trainer(
        job.model.loss, params, optimizer, mesh=mesh, **layout.options(job.settings.state_dir)
    )


def update(trainer: Trainer, batches: Sequence[Batch]) -> Record:
    """One window, in which each micro-batch weighs as much as the tokens that it teaches."""
    weights = [int(batch["weights"].sum()) for batch in batches]
    results = [trainer.step(x, weight=weight) for x, weight in zip(batches, weights, strict=True)]
    return {
        "loss": float(np.average([float(result.loss) for result in results], weights=weights)),
        "grad_norm": results[-1].metrics["grad_norm"],
        "tokens": sum(int(np.count_nonzero(batch["segments"])) for batch in batches),
        "taught_tokens": sum(weights),
    }


class Loop:
    """Takes a Trainer to the end of a course, from the checkpoint in `output` if there is one."""

    def __init__(
        self, trainer: Trainer, job: Job, layout: Layout, course: Course, output: Output
    ) -> None:
        self._trainer, self._job, self._layout = trainer, job, layout
        self._course, self._output = course, output
        self._schedule = recipe.schedule(job.settings.learning_rate, course.steps)
        self.step = trainer.restore(output.checkpoints)["step"] if output.has_checkpoint else 0
        output.rewind(self.step)

    def run(self) -> int | None:
        """Ends with a checkpoint. Returns the signal that cut it short, if one did."""
        steps, minutes = self._course.steps, self._job.settings.save_minutes
        bar = tqdm(
            total=steps,
            initial=self.step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,  # A log file keeps every redrawing.
        )
        with bar, _noting_signals() as received:
            saved = time.monotonic()
            while self.step < steps and not received:
                record = self._step()
                speed = f"{record['tokens_per_second']:,.0f} tokens/s"
                bar.set_postfix_str(f"loss {record['loss']:.4f}, {speed}", refresh=False)
                bar.update()
                is_sound = self._check_divergence()
                is_due = time.monotonic() - saved >= 60 * minutes
                if is_due and is_sound and self.step < steps and not received:
                    self._save()
                    saved = time.monotonic()
            self._save()
        return received[0] if self.step < steps else None

    def _step(self) -> Record:
        course, layout = self._course, self._layout
        before = self._evaluate("initial_val_loss") if self.step == 0 else {}
        began, chosen = time.perf_counter(), course.epochs.rows_of(self.step)
        batches = micro_batches(course.training, chosen, layout.accumulate, layout.rows)
        record = {"step": self.step + 1} | update(self._trainer, batches) | before
        record["tokens_per_second"] = record["tokens"] / (time.perf_counter() - began)
        record["learning_rate"] = float(self._schedule(self.step))
        self.step += 1
        record["epoch"] = self.step / course.epochs.steps
        if self.step % math.ceil(course.steps / EVALUATIONS) == 0 or self.step == course.steps:
            record |= self._evaluate("val_loss")
        self._output.add(record)
        return record

    def _evaluate(self, name: str) -> Record:
        rows, size = self._course.held_out, self._layout.rows
        losses, weights = [], []
        for first in range(0, len(rows), size):
            batch = rows.batch(range(len(rows))[first : first + size], size)
            losses.append(float(self._trainer.evaluate(self._job.model.loss, batch)))
            weights.append(batch["weights"].sum(dtype=np.float64))
        return {name: float(np.average(losses, weights=weights))} if losses else {}

    def _check_divergence(self) -> bool:
        """Raises if the run has diverged. Returns whether its last update was sound."""
        records = self._output.records
        worst = BAD_LOSS * max(records[0]["loss"] or 0, math.log(self._job.model.config.vocabulary))

        def is_bad(record: Record) -> bool:
            losses = [record["loss"], record.get("val_loss", 0)]
            return None in (*losses, record["grad_norm"]) or max(losses) > worst

        if not is_bad(records[-1]):
            return True
        is_lasting = len(records) >= PATIENCE and all(map(is_bad, records[-PATIENCE:]))
        if is_lasting or self.step == self._course.steps:
            self._output.plot(self._job.settings.model)
            raise InputError(
                f"training has diverged by step {self.step}, as {self._output.folder / METRICS} "
                "shows, so no model is exported. Try a lower --learning-rate"
            )
        return False

    def _save(self) -> None:
        self._trainer.save(self._output.checkpoints, keep=1, extra={"step": self.step})
        self._output.plot(self._job.settings.model)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM is only noted. A second Ctrl-C interrupts as usual."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        # Launchers pass on to their child what the terminal has sent it already.
        if received and number == signal.SIGINT and time.monotonic() > times[0] + 1:
            raise KeyboardInterrupt
        received.append(number)
        times.append(time.monotonic())
        with contextlib.suppress(OSError, RuntimeError):
            print("\nStopping with a checkpoint, after this step.", file=sys.stderr)

    times: list[float] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
