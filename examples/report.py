"""What a run leaves behind: its metrics as JSON Lines, and a plot."""

import contextlib
import json
import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TIMELINE_STEPS = 6
LANES = {"device": (1, "tab:blue"), "transfer": (1, "tab:green"), "update": (0, "tab:orange")}


class Report:
    def __init__(self, metrics: Path | None, resumed_at: int) -> None:
        self.metrics = metrics
        self.records: list[dict[str, Any]] = []
        self.timeline: deque[Sequence[Any]] = deque(maxlen=TIMELINE_STEPS)
        if metrics is None:
            return
        if resumed_at and metrics.is_file():
            for line in metrics.read_text().splitlines():
                with contextlib.suppress(ValueError):  # A kill may have cut the last line short.
                    self.records.append(json.loads(line))
            self.records = [record for record in self.records if record["step"] <= resumed_at]
        metrics.write_text("".join(json.dumps(record) + "\n" for record in self.records))

    def add(self, step: int, phases: Sequence[Any] = (), **values: float | None) -> None:
        record: dict[str, float] = {"step": step}
        record |= {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
        self.records.append(record)
        if "val_loss" not in record:  # Evaluating waits for the host, which hides the overlap.
            self.timeline.append(phases)
        if self.metrics:
            with self.metrics.open("a") as file:
                print(json.dumps(record), file=file)

    def plot(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure

        phases = [phase for step in self.timeline for phase in step if phase.name in LANES]
        figure = Figure(figsize=(8, 6 if phases else 4), layout="constrained")
        curve, *rest = figure.subplots(
            1 + bool(phases), squeeze=False, height_ratios=[2, 1] if phases else [1]
        )[:, 0]
        for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o--")):
            points = [(record["step"], record[key]) for record in self.records if key in record]
            curve.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
        curve.set(xlabel="step", ylabel="loss (nats per token)")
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
        figure.savefig(path, dpi=120)
