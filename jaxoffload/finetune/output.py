"""The run's own files in --output. `llm.export` writes the model beside them."""

import contextlib
import datetime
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

from jaxoffload.checkpoint import directory, extras, files, manifest
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune.disk import nearest_existing
from jaxoffload.finetune.layouts import Layout
from jaxoffload.finetune.preparing import Origin
from jaxoffload.finetune.settings import Settings
from jaxoffload.llm import InputError, exporting
from jaxoffload.llm.source import CONFIG, Source, read_json

Record: TypeAlias = dict[str, Any]

RUN, METRICS, PLOT, CHECKPOINTS = "finetune.json", "metrics.jsonl", "loss.png", "checkpoints"
SETTINGS, CARD = "finetune.yaml", "README.md"
SIGNATURE = {"written_by": "jaxoffload finetune"}
EMPTY = hashlib.sha256().hexdigest()
CONTENTS = "a folder with the hash "
TOKENS_CHANGED = (
    ". Version 0.2.0 began that run and taught some data wrongly, so the same file may no longer "
    'resume it; with "prompt" and "completion", --no-chat-template does'
)


def require_writable(folder: Path, flag: str) -> None:
    """Makes no folder."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise InputError(f"cannot write to {flag} {folder}: {error.strerror}") from None


class Saved(NamedTuple):
    """A checkpoint of the run.

    Attributes:
        harm: 1 if its loss is far worse than at the start, and 2 if it is diverging too. That is
            measured after the save, and is None until then.
    """

    path: Path
    step: int
    harm: int | None
    layout: Record | None


class Output:
    """A folder that is new to us, or that holds one run of ours.

    Attributes:
        run: The contents of finetune.json, which marks the run's other files as ours.
        records: One for each update so far.
        description: A folder with all of the export but its weights.
        damaged: The checkpoints that have been found so.
        lost: Why the run's identity is unknown, if finetune.json is damaged and has no copy.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoints = folder, folder / CHECKPOINTS
        self.description = self.checkpoints / "description"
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
                return run
        except InputError as error:
            with contextlib.suppress(InputError):
                if _is_signed(run := read_json(self.checkpoints / RUN)):
                    return run
            if self._has_checkpoint() or (path.is_file() and _starts_as_ours(path)):
                self.lost = str(error) if self._has_result() else None
                return {}
        for name in (RUN, METRICS, PLOT, CHECKPOINTS, CONFIG):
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
            exporting.clear_staging(self.folder)
            yield

    def write_run(self, **values: Any) -> None:
        self.run = SIGNATURE | self.run | values
        if self.lost:
            return
        text = json.dumps(self.run, indent=2) + "\n"
        _replace(self.folder / RUN, text)
        if self.checkpoints.exists():
            _replace(self.checkpoints / RUN, text)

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
                _replace(self.folder / name, text)

    def write_unless_theirs(self, name: str, text: str) -> bool:
        """Leaves a file alone that the user has written or edited, and then returns False."""
        path, digest = self.folder / name, lambda data: hashlib.sha256(data).hexdigest()
        ours = self.run.get("files", {})
        found = digest(path.read_bytes()) if path.is_file() and name in ours else None
        if os.path.lexists(path) and found not in ours.get(name, ()):
            return False
        # A kill may leave either version.
        self.write_run(files=ours | {name: list(filter(None, [found, digest(text.encode())]))})
        _replace(self.folder / name, text)
        return True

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
            harm = self.run.get("harms", {}).get(str(extra["step"]), extra["harm"] or 0)
            found.append(Saved(path, extra["step"], None if harm < 0 else harm, extra["layout"]))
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

    def note_harm(self, step: int, harm: int) -> None:
        harms = {str(saved.step): saved.harm for saved in self.saved() if saved.harm is not None}
        self.write_run(harms=harms | {str(step): harm})

    def extra(self, step: int, layout: Layout) -> Record:
        """What a checkpoint stores for `saved` and `read_metrics`. Its harm is not known yet."""
        log = np.frombuffer(_lines(self.records).encode(), np.uint8)
        return {"step": step, "harm": -1, "layout": layout._asdict(), "log": log}

    @property
    def is_trained(self) -> bool:
        return bool(self.run.get("trained"))

    @property
    def is_exported(self) -> bool:
        """Whether all the final model's files are there. The user may have edited them since."""
        if not (self.is_trained and self.run.get("exported", True)):
            return False
        paths = exporting.listed(self.folder)
        return bool(paths) and all(x.is_file() and not self.is_cut(x) for x in paths)

    def is_cut(self, path: Path) -> bool:
        """The source may have had an empty file."""
        return exporting.is_cut(path) and f"{EMPTY}  {path.name}" not in self.run.get("export", "")

    def _has_checkpoint(self) -> bool:
        return any(map(directory.holds_ours, directory.numbered(self.checkpoints)))

    def _has_result(self) -> bool:
        return (self.folder / CONFIG).exists() or self._has_checkpoint()

    @property
    def _earlier(self) -> Record:
        """The run to be continued. One that left neither checkpoint nor model does not count."""
        return self.run if self.is_trained or self._has_result() else {}

    @property
    def layout(self) -> Layout | None:
        """That of the newest checkpoint. Version 0.2.0 kept it in finetune.json."""
        saved = self.saved()
        return Layout(**saved[-1].layout or self.run["layout"]) if saved else None

    @property
    def origin(self) -> Origin:
        if not (run := self._earlier):
            return Origin(date=datetime.date.today())
        if "date" in run:
            date = datetime.date.fromisoformat(run["date"])
        else:  # The first runs did not note it, but wrote their file on that day.
            date = datetime.date.fromtimestamp((self.folder / RUN).stat().st_mtime)
        commits, validates_on_all = run.get("commits", {}), run.get("validates_on_all", True)
        return Origin(run.get("revision"), date, commits, self.checkpoints, validates_on_all)

    def write_origin(self, origin: Origin) -> None:
        assert origin.date
        self.write_run(
            revision=origin.revision,
            date=origin.date.isoformat(),
            commits=origin.commits,
            validates_on_all=origin.validates_on_all,
        )

    def require_model(self, source: Source) -> str:
        """Returns what the run knows its model by: a name on the hub, or a folder's contents."""
        identity = f"{CONTENTS}{source.digest()}" if source.is_local else source.name
        if source.is_local:  # Version 0.2.0 knew a folder by its path.
            self._aliases[str(Path(source.name).expanduser().resolve())] = identity
        self.require_same({"--model": identity})
        return identity

    def require_same(self, recipe: Record) -> None:
        """Refuses to mix two runs."""
        if self.lost:
            raise InputError(
                f"{self.lost}, so it is not known which run that folder holds. Put a whole copy "
                "back, or get the run's model with `python -m jaxoffload export`"
            )
        if not (run := self._earlier):
            return
        for flag, now in recipe.items():
            # A run from before a flag existed had what is now its default.
            default = getattr(Settings, flag[2:].replace("-", "_"), None)
            was = run.get("recipe", {}).get(flag, None if default == () else default)
            was, now = (tuple(x) if isinstance(x, list) else x for x in (was, now))
            if self._aliases.get(was, was) == now:
                continue
            how = "was {} and is now {}".format(
                *("not given" if x is None else x for x in (was, now))
            )
            if flag == "--model" and str(was).startswith(CONTENTS):
                how = "has other weights or another config.json"
            elif flag == "--eval-data":
                how = "gives other tokens" if was and now else f"was {'not ' * (not was)}given"
            elif flag == "--data":
                how = "gives other tokens" + TOKENS_CHANGED * ("date" not in run)
            raise InputError(
                f"{self.folder} holds another run: {flag} {how}. Repeat that run's command, choose "
                "another --output, or get that run's model with `python -m jaxoffload export`"
            )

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
        _replace(self.folder / METRICS, _lines(self.records))

    def add(self, record: Record) -> None:
        self.records.append(_finite(record))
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
        self.records[-1] |= _finite(values)
        _replace(self.folder / METRICS, _lines(self.records))

    def plot(self, model: str) -> None:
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
        unit = "pair" if points("margin") else "token"
        axes.set(xlabel="step", ylabel=f"loss (nats per {unit})")
        axes.set_title(Path(model).name, parse_math=False)  # People publish this folder.
        figure.savefig(self.folder / PLOT, dpi=120)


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


def _finite(record: Record) -> Record:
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


def _replace(path: Path, text: str) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".jaxoffload-{path.name}.partial")
    partial.write_text(text)
    files.flush(partial)
    partial.replace(path)
