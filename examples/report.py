"""What a run leaves behind: its metrics as JSON Lines, and a plot.

Neither replaces a file of another kind, and an earlier run's is kept under a numbered name.
"""

import io
import itertools
import json
import math
import re
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corpus import InputError

TIMELINE_STEPS = 6
LANES = {"device": (1, "tab:blue"), "transfer": (1, "tab:green"), "update": (0, "tab:orange")}
WIDTH, HEIGHTS, DPI = 8, (4, 6), 120  # Inches, without and with the timeline.
LOSS_LABEL = "loss (nats per token)"
# A line that `Report.add` wrote: a step's, which has its seconds, or the one before training.
RECORD = re.compile(
    rb'\{"step": \d+((, "loss": [-+.e\d]+)(?=.*"seconds"))?'
    rb'(, "val_loss": [-+.e\d]+)?(, "seconds": [-+.e\d]+)?\}\r?\n'
)
RECORD_START = b'{"step": '


class Report:
    """Owns the two files. It is made before training, so that a refusal costs nothing."""

    def __init__(self, metrics: Path | None, picture: Path | None) -> None:
        self.metrics, self.picture = metrics, picture
        self.records: list[dict[str, Any]] = []
        self.timeline: deque[Sequence[Any]] = deque(maxlen=TIMELINE_STEPS)
        self._earlier = _read_metrics(metrics) if metrics and metrics.is_file() else []
        if picture:
            _read_plot(picture)

    def start(self, resumed_at: int) -> None:
        """Continues the metrics from a checkpoint's step, or begins them anew at step 0."""
        if not (self.metrics and self._earlier):
            return
        whole = map(json.loads, filter(RECORD.fullmatch, self._earlier if resumed_at else []))
        self.records = list(itertools.takewhile(lambda r: r["step"] <= resumed_at, whole))
        if len(self.records) < len(self._earlier):
            _keep_copy(self.metrics, b"".join(self._earlier))
            with self.metrics.open("r+b") as file:
                file.truncate(sum(map(len, self._earlier[: len(self.records)])))

    def add(self, step: int, phases: Sequence[Any] = (), **values: float | None) -> None:
        record: dict[str, float] = {"step": step}
        record |= {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
        self.records.append(record)
        if "val_loss" not in record:  # Evaluating waits for the host, which hides the overlap.
            self.timeline.append(phases)
        if self.metrics:
            with self.metrics.open("a") as file:
                print(json.dumps(record), file=file)

    def plot(self, title: str) -> None:
        if self.picture is None:
            return
        from matplotlib.figure import Figure

        phases = [phase for step in self.timeline for phase in step if phase.name in LANES]
        figure = Figure(figsize=(WIDTH, HEIGHTS[bool(phases)]), layout="constrained")
        curve, *rest = figure.subplots(
            1 + bool(phases), squeeze=False, height_ratios=[2, 1] if phases else [1]
        )[:, 0]
        for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o--")):
            points = [(record["step"], record[key]) for record in self.records if key in record]
            curve.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
        curve.set(xlabel="step", ylabel=LOSS_LABEL)
        curve.set_title(title, parse_math=False)
        curve.legend()

        for axes in rest:
            origin = min(phase.start for phase in phases)
            for name, (lane, color) in LANES.items():
                spans = [(p.start - origin, p.end - p.start) for p in phases if p.name == name]
                bars = [(1e3 * start, 1e3 * length) for start, length in spans]
                axes.broken_barh(bars, (lane - 0.35, 0.7), color=color, label=name)
            axes.set(xlabel="milliseconds", yticks=[0, 1], yticklabels=["host", "device"])
            axes.set(title="The last steps", ylim=(-0.5, 2.1))
            axes.legend(ncols=len(LANES), loc="upper right")
        figure.savefig(drawn := io.BytesIO(), dpi=DPI, format=self.picture.suffix[1:].lower())
        if earlier := _read_plot(self.picture):
            _keep_copy(self.picture, earlier)
        self.picture.write_bytes(drawn.getvalue())


def _read_metrics(path: Path) -> list[bytes]:
    """The lines of an earlier run's metrics. A kill may have cut the last one short."""
    lines = []
    with path.open("rb") as file:
        for line in iter(lambda: file.readline(1024), b""):
            is_cut = not line.endswith(b"\n") and RECORD_START.startswith(line[: len(RECORD_START)])
            if not (is_cut or RECORD.fullmatch(line)):
                raise InputError(f"--metrics would overwrite {path}, which holds something else")
            lines.append(line)
    return lines


def _read_plot(path: Path) -> bytes:
    """An earlier run's plot, which is known by its size or its label. Empty if there is none."""
    from PIL import Image  # Matplotlib depends on it.

    if not (contents := path.read_bytes() if path.is_file() else b""):
        return contents
    try:
        is_ours = Image.open(io.BytesIO(contents)).size in [(WIDTH * DPI, h * DPI) for h in HEIGHTS]
    except (OSError, Image.DecompressionBombError):  # SVG or PDF, at best.
        marks = [LOSS_LABEL, *(f"/MediaBox [ 0 0 {WIDTH * 72} {h * 72} ]" for h in HEIGHTS)]
        is_ours = b"Matplotlib" in contents and any(mark.encode() in contents for mark in marks)
    if not is_ours:
        raise InputError(f"--plot would overwrite {path}, which holds something else")
    return contents


def _keep_copy(path: Path, contents: bytes) -> None:
    for number in itertools.count(1):
        copy = path.with_name(f"{path.stem}.{number}{path.suffix}")
        try:
            with copy.open("xb") as file:
                file.write(contents)
        except FileExistsError:
            continue
        print(f"Keeping the earlier {path} as {copy}", file=sys.stderr)
        return
