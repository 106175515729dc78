"""What a person sees of a run: a bar or a line for each update, the plot, and the result."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from jaxoffload.finetune import console
from jaxoffload.finetune.harm import is_far_worse
from jaxoffload.finetune.running import best
from jaxoffload.finetune.running.output import PLOT, Output, Record, Saved
from jaxoffload.finetune.sizing.pace import Pace

RESULTS = ("loss", "val_loss", "margin", "val_margin", "accuracy", "val_accuracy", "balance")
WELL_ABOVE, LEAST_RISE = 1.03, 0.01  # A factor and nats, over the lowest validation loss.
STEADY_UPDATE = 3  # Of a start. By then all is compiled and under way.


class Expected(NamedTuple):
    """Of a card that has a name here."""

    pace: Pace
    peak_tflops: float

    def beside(self, record: Record) -> str:
        seconds = record["tokens"] / record["tokens_per_second"]
        share = self.pace.flops / seconds / (self.peak_tflops * 1e12)
        return (
            f"Speed: {record['tokens_per_second']:,.0f} tokens/s measured, and "
            f"{record['tokens'] / self.pace.seconds:,.0f} modelled. That is {share:.0%} of the "
            "card's peak, with what is recomputed."
        )


@contextlib.contextmanager
def following(
    done: int, steps: int, expected: Expected | None
) -> Iterator[Callable[[Record], None]]:
    """Yields what shows an update. A terminal gets a bar, and a line only for a validation."""
    began = time.monotonic()
    with console.bar(
        total=steps, initial=done, unit="step", disable=not console.is_terminal()
    ) as bar:

        def show(record: Record) -> None:
            step, speed = record["step"], f"{record['tokens_per_second']:,.0f} tokens/s"
            bar.set_postfix_str(f"{_results(record)}, {speed}", refresh=False)
            bar.update()
            if bar.disable or "val_loss" in record:
                left = tqdm.format_interval(
                    (time.monotonic() - began) / (step - done) * (steps - step)
                )
                tqdm.write(f"Step {step:,} of {steps:,}: {_results(record)}, {speed}, {left} left")
            if expected and step - done == STEADY_UPDATE:
                tqdm.write(expected.beside(record))

        yield show


def show_start(validation: Record) -> None:
    if validation:
        renamed = {key.removeprefix("initial_"): x for key, x in validation.items()}
        console.say(f"Before training: {_results(renamed)}")


def describe_result(records: list[Record], kept: tuple[Saved, float] | None = None) -> str:
    """`kept` are the best weights with their loss, if the export will have those."""
    first, last = (records[0], records[-1]) if records else ({}, {})
    text = _results(last)
    if skipped := sum(record["grad_norm"] is None for record in records):
        text += f", {skipped:,} of the updates skipped for a gradient that was not finite"
    if kept:
        text += f". The best weights kept, of step {kept[0].step:,}, have val_loss {kept[1]:.4f}"
    before, now = first.get("initial_val_loss"), kept[1] if kept else last.get("val_loss")
    verdict = f"Finished: {text}"
    if before is not None and is_far_worse(now, before):
        verdict = (
            f"Overfitted: {text}. That is far worse than the val_loss of {before:.4f} "
            "at the start. Train for fewer steps, or on more data, with another --output."
        )
    lowest = best.lowest(records)
    if not lowest or (now is not None and now <= WELL_ABOVE * lowest["val_loss"] + LEAST_RISE):
        return verdict
    return (
        f"{verdict}\nThe lowest val_loss was {lowest['val_loss']:.4f}, at step {lowest['step']:,}. "
        "With --keep-best from its start, a run exports that model, and with --patience it stops "
        "soon after."
    )


def plot(output: Output, model: str, unit: str) -> None:
    try:
        _draw(output.records, Path(model).name, unit, output.folder / PLOT)
    except Exception as error:  # Matplotlib has its own files, fonts and settings.
        print(f"Warning: cannot draw {PLOT}: {error}", file=sys.stderr)


def _results(record: Record) -> str:
    texts = {key: "not finite" if x is None else f"{x:.4f}" for key, x in record.items()}
    return ", ".join(f"{key} {texts[key]}" for key in RESULTS if key in record)


def _draw(records: list[Record], title: str, unit: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Its import takes a second.

    def points(key: str, shift: int = 0) -> list[tuple[int, float]]:
        return [(x["step"] + shift, x[key]) for x in records if x.get(key) is not None]

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    held_out = points("initial_val_loss", -1) + points("val_loss")
    for label, style, curve in (("training", "-", points("loss")), ("held out", "o--", held_out)):
        if curve:
            axes.plot(*zip(*curve, strict=True), style, label=label, linewidth=1)
            axes.legend()
    axes.set(xlabel="step", ylabel=f"loss (nats per {unit})")
    axes.set_title(title, parse_math=False)  # People publish this folder.
    figure.savefig(path, dpi=120)
