"""The run's own files in --output. `llm.export` writes the model beside them."""

import contextlib
import datetime
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from jaxoffload.checkpoint import directory, extras, files, manifest
from jaxoffload.finetune.disk import nearest_existing
from jaxoffload.finetune.layouts import Layout
from jaxoffload.finetune.settings import Settings
from jaxoffload.llm import InputError, exporting
from jaxoffload.llm.source import CONFIG, Source, read_json

Record: TypeAlias = dict[str, Any]

RUN, METRICS, PLOT, CHECKPOINTS = "finetune.json", "metrics.jsonl", "loss.png", "checkpoints"
SETTINGS, CARD = "finetune.yaml", "README.md"
SIGNATURE = {"written_by": "jaxoffload finetune"}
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
    """A checkpoint of the run. All but its path is stored as its `extra`."""

    path: Path
    step: int
    harm: int = 0  # 1 if its loss is far worse than at the start, and 2 if it is diverging too.
    layout: Record | None = None
    reference: list[Any] | None = None  # DPO's, of the pairs that train and of those held out.


class Output:
    """A folder that is new to us, or that holds one run of ours.

    Attributes:
        run: The contents of finetune.json, which marks the run's other files as ours.
        records: One for each update so far.
        description: A folder with all of the export but its weights.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoints = folder, folder / CHECKPOINTS
        self.description = self.checkpoints / "description"
        self.records: list[Record] = []
        self._aliases: dict[Any, str] = {}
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
        refusal = InputError(f"another finetune is running in {self.folder}")
        with files.locked(self.checkpoints / exporting.LOCK, refusal):
            self.run = self._read_run()
            yield

    def write_run(self, **values: Any) -> None:
        self.run = SIGNATURE | self.run | values
        self._replace(RUN, json.dumps(self.run, indent=2) + "\n")

    def write_unless_theirs(self, name: str, text: str) -> bool:
        """Leaves a file alone that the user has written or edited, and then returns False."""
        path, digest = self.folder / name, lambda data: hashlib.sha256(data).hexdigest()
        files = self.run.get("files", {})
        found = digest(path.read_bytes()) if path.is_file() and name in files else None
        if os.path.lexists(path) and found not in files.get(name, ()):
            return False
        # A kill may leave either version.
        self.write_run(files=files | {name: list(filter(None, [found, digest(text.encode())]))})
        self._replace(name, text)
        return True

    def saved(self) -> list[Saved]:
        """Oldest first."""
        paths = filter(directory.holds_ours, directory.numbered(self.checkpoints))
        return [Saved(path, **extras.read(manifest.read(path))) for path in paths]

    @property
    def is_trained(self) -> bool:
        return bool(self.run.get("trained"))

    @property
    def is_exported(self) -> bool:
        """Whether all the final model's files are there. The user may have edited them since."""
        listing = self.folder / exporting.CHECKSUMS
        if not (self.is_trained and self.run.get("exported", True) and listing.exists()):
            return False
        lines = listing.read_text(errors="replace").splitlines()
        return bool(lines) and all((self.folder / x.partition("  ")[2]).exists() for x in lines)

    @property
    def _earlier(self) -> Record:
        """The run to be continued. One that left neither checkpoint nor model does not count."""
        has_model = self.is_trained or (self.folder / CONFIG).exists()
        has_checkpoint = any(map(directory.holds_ours, directory.numbered(self.checkpoints)))
        return self.run if has_model or has_checkpoint else {}

    @property
    def layout(self) -> Layout | None:
        """That of the newest checkpoint. Version 0.2.0 kept it in finetune.json."""
        saved = self.saved()
        return Layout(**saved[-1].layout or self.run["layout"]) if saved else None

    @property
    def revision(self) -> str | None:
        """The hub's commit that the run began from."""
        return self._earlier.get("revision")

    @property
    def date(self) -> datetime.date:
        """When the run began. Version 0.2.0 did not note that, but wrote its file on that day."""
        if not (run := self._earlier):
            return datetime.date.today()
        if "date" in run:
            return datetime.date.fromisoformat(run["date"])
        return datetime.date.fromtimestamp((self.folder / RUN).stat().st_mtime)

    def require_model(self, source: Source) -> str:
        """Returns what the run knows its model by: a name on the hub, or a folder's contents."""
        identity = f"{CONTENTS}{source.digest()}" if source.is_local else source.name
        if source.is_local:  # Version 0.2.0 knew a folder by its path.
            self._aliases[str(Path(source.name).expanduser().resolve())] = identity
        self.require_same({"--model": identity})
        return identity

    def require_same(self, recipe: Record) -> None:
        """Refuses to mix two runs."""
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
        """Up to this step."""
        path, records = self.folder / METRICS, []
        for line in path.read_bytes().splitlines() if step and path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill cuts a line short.
                if (record := json.loads(line))["step"] <= step:
                    records.append(record)
        return records

    def rewind(self, step: int) -> None:
        """Keeps the metrics up to this step. Those after it will be made again."""
        self.records = self.read_metrics(step)
        self._replace(METRICS, "".join(json.dumps(record) + "\n" for record in self.records))

    def add(self, record: Record) -> None:
        """JSON has no NaN, so one is written as null."""
        self.records.append({key: x if math.isfinite(x) else None for key, x in record.items()})
        with (self.folder / METRICS).open("a") as file:
            print(json.dumps(self.records[-1]), file=file)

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

    def _replace(self, name: str, text: str) -> None:
        """Whole or not at all."""
        partial = self.folder / f".jaxoffload-{name}.partial"
        with partial.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / name)
