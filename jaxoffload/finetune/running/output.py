"""The run's own files in --output. `llm.export` writes the model beside them."""

import contextlib
import hashlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.checkpoint import directory, extras, files, manifest
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune import released
from jaxoffload.finetune.sizing.drives import nearest_existing
from jaxoffload.fit.layouts import Layout
from jaxoffload.llm.hub import exporting
from jaxoffload.llm.hub.source import read_json

Record: TypeAlias = dict[str, Any]

RUN, METRICS, PLOT, CHECKPOINTS = "finetune.json", "metrics.jsonl", "loss.png", "checkpoints"
SETTINGS, CARD = "finetune.yaml", "README.md"
SIGNATURE = {"written_by": "jaxoffload finetune"}
EMPTY = hashlib.sha256().hexdigest()
UNGRADED = -1  # The harm that a checkpoint stores, since it is measured after the save.
CONTENTS = "a folder with the hash "


def require_writable(folder: Path, flag: str) -> None:
    """Makes no folder."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise InputError(f"cannot write to {flag} {folder}: {error.strerror}") from None


class Saved(NamedTuple):
    """A checkpoint of the run.

    Attributes:
        harm: As `Health.grade` gives it, or None until that has been measured.
    """

    path: Path
    step: int
    harm: int | None
    layout: Layout | None


class Output:
    """A folder that is new to us, or that holds one run of ours.

    Attributes:
        run: The contents of finetune.json, which marks the run's other files as ours.
        records: One for each update so far.
        description: A folder with all of the export but its weights.
        best: A folder with the weights that --keep-best keeps.
        damaged: The checkpoints that have been found so.
        lost: Why the run's identity is unknown, if finetune.json is damaged and has no copy.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoints = folder, folder / CHECKPOINTS
        self.description = self.checkpoints / "description"
        self.best = self.checkpoints / "best"
        self.records: list[Record] = []
        self.damaged: set[Path] = set()
        self.lost: str | None = None
        self._aliases: dict[Any, str] = {}
        self._is_logging = True
        require_writable(folder, "--output")
        self.run = self._read_run()

    def _read_run(self) -> Record:
        path = self.folder / RUN
        try:
            if _is_signed(run := read_json(path)):
                return released.upgrade_run(run, path)
        except InputError as error:
            with contextlib.suppress(InputError):
                if _is_signed(run := read_json(self.checkpoints / RUN)):
                    return released.upgrade_run(run, self.checkpoints / RUN)
            if self._has_checkpoint() or (path.is_file() and _starts_as_ours(path)):
                self.lost = str(error) if self._has_result() else None
                return {}
        for name in (RUN, METRICS, PLOT, CHECKPOINTS, *exporting.KEYSTONES):
            if os.path.lexists(path := self.folder / name):
                raise InputError(f"finetune would overwrite {path}; choose another --output")
        return {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a second run out, and clears away what a killed one left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / RUN).exists():
            self.write_run()
        self.checkpoints.mkdir(exist_ok=True)
        refusal = InputError(f"another finetune is running in {self.folder}")
        with files.locked(self.checkpoints / exporting.LOCK, refusal):
            self.run = self._read_run()
            directory.remove_partials(self.checkpoints)
            directory.remove_partials(self.best)
            exporting.clear_staging(self.folder)
            yield

    def write_run(self, **values: Any) -> None:
        self.run = SIGNATURE | self.run | values
        if self.lost:
            return
        text = json.dumps(self.run, indent=2) + "\n"
        replace_text(self.folder / RUN, text)
        if self.checkpoints.exists():
            replace_text(self.checkpoints / RUN, text)

    def repair(self) -> None:
        """Makes the run's small files again, where they are cut or missing."""
        whole = {}
        if self.run:
            whole[RUN] = json.dumps(self.run, indent=2) + "\n"
        if "export" in self.run:
            whole[exporting.CHECKSUMS] = self.run["export"]
        if self.is_trained and (saved := self.saved()):
            whole[METRICS] = _lines(self.read_metrics(saved[-1].step))
        broken = {
            name: text for name, text in whole.items() if _is_broken(self.folder / name, text)
        }
        if not broken:
            return
        with self.held():
            for name, text in broken.items():
                print(f"{self.folder / name} was damaged or missing, and is made again.")
                replace_text(self.folder / name, text)

    def write_unless_theirs(self, name: str, text: str) -> None:
        """Leaves a file alone that the user has written or edited, and says so."""
        path, digest = self.folder / name, lambda data: hashlib.sha256(data).hexdigest()
        ours = self.run.get("files", {})
        found = digest(path.read_bytes()) if path.is_file() and name in ours else None
        if os.path.lexists(path) and found not in ours.get(name, ()):
            print(f"{path} is yours, so it stays as it is.")
            return
        # A kill may leave either version.
        self.write_run(files=ours | {name: list(filter(None, [found, digest(text.encode())]))})
        replace_text(self.folder / name, text)

    def saved(self) -> list[Saved]:
        """Oldest first, without those that are known to be damaged."""
        found = []
        for path in filter(directory.holds_ours, directory.numbered(self.checkpoints)):
            if path in self.damaged:
                continue
            try:
                extra = extras.read(manifest.read(path), dict.fromkeys(("step", "harm", "layout")))
            except manifest.NewerFormatError:
                raise
            except CheckpointError as error:
                self.note_damage(path, error)
                continue
            extra = released.upgrade_saved(extra, self.run)
            harm = self.run.get("harms", {}).get(str(extra["step"]), extra["harm"])
            layout = Layout(**extra["layout"]) if extra["layout"] else None
            found.append(Saved(path, extra["step"], None if harm == UNGRADED else harm, layout))
        return found

    def note_damage(self, checkpoint: Path, error: CheckpointError) -> None:
        self.damaged.add(checkpoint)
        print(f"Warning: {error}. That checkpoint is passed over.", file=sys.stderr)

    def require_whole_checkpoint(self) -> None:
        """Unless there has never been one. Starting afresh in silence would cost the whole run."""
        if not self.saved() and self.damaged:
            names = ", ".join(sorted(path.name for path in self.damaged))
            raise InputError(
                f"every checkpoint in {self.checkpoints} is damaged: {names}. Put a whole copy "
                "back, or delete them to start the run again"
            )

    def log_as_bytes(self) -> np.ndarray:
        """A checkpoint stores it, for `read_metrics`."""
        return np.frombuffer(_lines(self.records).encode(), np.uint8)

    @property
    def is_trained(self) -> bool:
        return bool(self.run.get("trained"))

    @property
    def is_exported(self) -> bool:
        """Whether all the final model's files are there. The user may have edited them since."""
        if not (self.is_trained and self.run.get("exported")):
            return False
        paths = exporting.listed(self.folder)
        return bool(paths) and all(x.is_file() and not self.is_cut(x) for x in paths)

    def is_cut(self, path: Path) -> bool:
        """The source may have had an empty file."""
        return exporting.is_cut(path) and f"{EMPTY}  {path.name}" not in self.run.get("export", "")

    def _has_checkpoint(self) -> bool:
        paths = [*directory.numbered(self.checkpoints), *directory.numbered(self.best)]
        return any(map(directory.holds_ours, paths))

    def _has_result(self) -> bool:
        return (
            any((self.folder / x).exists() for x in exporting.KEYSTONES) or self._has_checkpoint()
        )

    @property
    def earlier(self) -> Record:
        """The run to be continued. One that left neither checkpoint nor model does not count."""
        return self.run if self.is_trained or self._has_result() else {}

    @property
    def layout(self) -> Layout | None:
        """That of the newest checkpoint."""
        return next((saved.layout for saved in reversed(self.saved())), None)

    def read_metrics(self, step: int) -> list[Record]:
        """Up to this step. What the file lacks comes from the copy in a checkpoint."""
        path = self.folder / METRICS
        records = _parse(path.read_bytes(), step) if path.is_file() else {}
        for saved in reversed(self.saved()) if len(records) < step else []:
            with contextlib.suppress(CheckpointError):
                log = extras.read(manifest.read(saved.path), {"log": None})["log"]
                records = _parse(b"" if log is None else log.tobytes(), step) | records
        return [records[number] for number in sorted(records)]

    def rewind(self, step: int) -> None:
        """Keeps the metrics up to this step. Those after it will be made again."""
        self.records = self.read_metrics(step)
        replace_text(self.folder / METRICS, _lines(self.records))

    def add(self, record: Record) -> None:
        self.records.append(finite(record))
        if not self._is_logging:
            return
        try:
            with (self.folder / METRICS).open("a") as file:
                file.write(_lines(self.records[-1:]))
        except OSError as error:
            self._is_logging = False
            print(f"Warning: {error}. The checkpoints keep the metrics.", file=sys.stderr)

    def amend(self, values: Record) -> None:
        """Adds to the last record."""
        self.records[-1] |= finite(values)
        replace_text(self.folder / METRICS, _lines(self.records))


def _is_signed(run: Record) -> bool:
    return SIGNATURE.items() <= run.items()


def _starts_as_ours(path: Path) -> bool:
    return path.read_bytes().startswith(json.dumps(SIGNATURE, indent=2)[:-2].encode())


def _is_broken(path: Path, whole: str) -> bool:
    """Whether the file is missing or cut. finetune.json may also be garbled."""
    if not path.is_file():
        return True
    if path.name == RUN:
        with contextlib.suppress(InputError):
            return not read_json(path)
        return True
    found = path.read_bytes().rstrip(b"\0")  # A power cut can leave zeros.
    return len(found) < len(whole) and whole.encode().startswith(found)


def finite(record: Record) -> Record:
    """JSON has no NaN, so one is written as null."""
    return {key: x if math.isfinite(x) else None for key, x in record.items()}


def _lines(records: list[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _parse(log: bytes, last: int) -> dict[int, Record]:
    """By step."""
    records = {}
    for line in log.splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill cuts a line short.
            if (record := json.loads(line))["step"] <= last:
                records[record["step"]] = record
    return records


def replace_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".jaxoffload-{path.name}.partial")
    partial.write_text(text)
    files.flush(partial)
    partial.replace(path)
