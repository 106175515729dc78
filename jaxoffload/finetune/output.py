"""The run's own files in --output. `llm.export` writes the model beside them."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from jaxoffload._machine import format_bytes
from jaxoffload.checkpoint import folders
from jaxoffload.finetune.choice import Choice, Layout
from jaxoffload.llm import InputError, export_folder
from jaxoffload.llm.source import CONFIG, read_json

Record: TypeAlias = dict[str, Any]

RUN, METRICS, PLOT, CHECKPOINTS = "finetune.json", "metrics.jsonl", "loss.png", "checkpoints"
SIGNATURE = {"written_by": "jaxoffload finetune"}


def require_writable(folder: Path, flag: str) -> Path:
    """Returns the nearest folder that exists, and makes none."""
    try:
        existing = next(x for x in (folder, *folder.absolute().parents) if os.path.lexists(x))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"cannot write to {flag} {folder}: {error.strerror}") from None
    return existing


class Output:
    """A folder that is new to us, or that holds one run of ours.

    Attributes:
        run: The contents of finetune.json, which marks the run's other files as ours.
        records: One for each update so far.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoints = folder, folder / CHECKPOINTS
        self.records: list[Record] = []
        require_writable(folder, "--output")
        self.run = self._read_run()

    def _read_run(self) -> Record:
        with contextlib.suppress(InputError):
            if SIGNATURE.items() <= (run := read_json(self.folder / RUN)).items():
                return run
        for name in (RUN, METRICS, PLOT, CHECKPOINTS, CONFIG):
            if os.path.lexists(path := self.folder / name):
                raise InputError(f"finetune would overwrite {path}; choose another --output")
        return {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a second run out."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / RUN).exists():
            self.write_run()
        self.checkpoints.mkdir(exist_ok=True)
        refusal = f"another finetune is running in {self.folder}"
        with export_folder.locked(self.checkpoints, refusal):
            self.run = self._read_run()
            yield

    def write_run(self, **values: Any) -> None:
        self.run = SIGNATURE | self.run | values
        self._replace(RUN, json.dumps(self.run, indent=2) + "\n")

    @property
    def has_checkpoint(self) -> bool:
        return any(map(folders.holds_ours, folders.numbered(self.checkpoints)))

    @property
    def is_trained(self) -> bool:
        return bool(self.run.get("trained"))

    @property
    def is_exported(self) -> bool:
        """Whether all the export's files are there. The user may have edited them since."""
        listing = self.folder / export_folder.CHECKSUMS
        lines = listing.read_text(errors="replace").splitlines() if listing.exists() else []
        return bool(lines) and all((self.folder / x.partition("  ")[2]).exists() for x in lines)

    @property
    def layout(self) -> Layout | None:
        """That of the run to be resumed."""
        return Layout(**self.run["layout"]) if self.has_checkpoint else None

    def require_same(self, recipe: Record) -> None:
        """Refuses to mix two runs. One that left neither checkpoint nor model does not count."""
        if not (self.has_checkpoint or self.is_trained):
            return
        for flag, value in recipe.items():
            if (earlier := self.run.get("recipe", {}).get(flag)) != value:
                was, now = ("not given" if x is None else x for x in (earlier, value))
                how = "gives other tokens" if flag == "--data" else f"was {was} and is now {now}"
                raise InputError(
                    f"{self.folder} holds another run: {flag} {how}. Repeat that run's command, "
                    "or choose another --output"
                )

    def require_disk(self, choice: Choice, state_dir: Path | None) -> int:
        """Returns the need: two checkpoints, as one replaces the other. The export takes less."""
        needed = 2 * choice.checkpoint_bytes
        missing = needed - choice.checkpoint_bytes * self.has_checkpoint
        what = f"two checkpoints of {format_bytes(choice.checkpoint_bytes)}"
        if state_dir:
            existing = require_writable(state_dir, "--state-dir")
            _require_free(existing, choice.state_bytes, "the optimizer's state")
            if existing.stat().st_dev == self.folder.stat().st_dev:
                missing, what = missing + choice.state_bytes, f"{what} and --state-dir"
        _require_free(self.folder, missing, what)
        return needed

    def rewind(self, step: int) -> None:
        """Keeps the metrics up to this step. Those after it will be made again."""
        path, self.records = self.folder / METRICS, []
        for line in path.read_bytes().splitlines() if step and path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill cuts a line short.
                if (record := json.loads(line))["step"] <= step:
                    self.records.append(record)
        self._replace(METRICS, "".join(json.dumps(record) + "\n" for record in self.records))

    def add(self, record: Record) -> None:
        """JSON has no NaN, so one is written as null."""
        self.records.append({key: x if math.isfinite(x) else None for key, x in record.items()})
        with (self.folder / METRICS).open("a") as file:
            print(json.dumps(self.records[-1]), file=file)

    def plot(self, title: str) -> None:
        from matplotlib.figure import Figure  # Its import takes a second.

        def points(key: str, shift: int = 0) -> list[tuple[int, float]]:
            return [(x["step"] + shift, x[key]) for x in self.records if x.get(key) is not None]

        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        held_out = points("initial_val_loss", -1) + points("val_loss")
        for label, style, curve in (
            ("training", "-", points("loss")),
            ("held out", "o--", held_out),
        ):
            if curve:
                axes.plot(*zip(*curve, strict=True), style, label=label, linewidth=1)
                axes.legend()
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.set_title(title, parse_math=False)
        figure.savefig(self.folder / PLOT, dpi=120)

    def _replace(self, name: str, text: str) -> None:
        """Whole or not at all."""
        partial = self.folder / f".jaxoffload-{name}.partial"
        with partial.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / name)


def _require_free(folder: Path, needed: int, what: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"the disk of {folder} has {format_bytes(free)} free, but needs "
            f"{format_bytes(needed)} for {what}"
        )
