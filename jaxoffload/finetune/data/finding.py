"""From what --data names to its files, and from those to one stream of records.

`datasets` says which files make up a split. We read them ourselves, so that a file gives the same
records wherever it lies: its own readers would make a number of `007`, and fill JSON with nulls.
"""

import bz2
import collections
import contextlib
import gzip
import io
import itertools
import json
import lzma
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from tqdm import tqdm

from jaxoffload._errors import InputError
from jaxoffload.finetune.data import tables, text_files
from jaxoffload.finetune.data.forms import KEYS
from jaxoffload.finetune.data.text_files import JSON_SUFFIXES, LineError, Record
from jaxoffload.llm.guards import require_packages
from jaxoffload.llm.hub.source import require_contents

ARROW_SUFFIXES, CSV_SUFFIXES = (".parquet", ".arrow"), (".csv", ".tsv")
OF_RECORDS = (*JSON_SUFFIXES, *ARROW_SUFFIXES, *CSV_SUFFIXES)
PROSE = (".txt", ".md")
ARCHIVES = (".lz4", ".br", ".zip", ".7z", ".tar", ".tgz")
DOCUMENTS = (".xlsx", ".xls", ".ods", ".pdf", ".docx")
_SHARD = re.compile(r"(.*\D)([0-9]{1,9})-of-([0-9]{1,9})\D.*")
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(@.+)?")

Columns = list[tuple[str, str]]  # Each a key, and a column that it takes. With none it is dropped.


def _unzstd(file: Any) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open}
DECOMPRESSORS |= {".xz": lzma.open, ".lzma": lzma.open, ".zst": _unzstd}


class Selection(NamedTuple):
    """The records that the flags name."""

    sources: Sequence[Path]
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    columns: Sequence[str] = ()
    is_evaluation: bool = False
    commits: Mapping[str, str] = {}  # For data sets on the hub, as `Found` gave them before.


class Found(NamedTuple):
    """The files of a selection.

    Attributes:
        others: Those in its folders that only their names put into another split.
        commits: What each data set on the hub was at.
        notes: For the report.
        ends: For each source, how many of the files are its own or an earlier one's.
    """

    files: list[Path]
    others: list[Path]
    commits: dict[str, str]
    notes: list[str]
    ends: Sequence[int] = ()


def find(selection: Selection) -> Found:
    """In order. Files on the hub are downloaded to its cache."""
    sets = [x for x in selection.sources if x.is_dir() or _is_on_hub(x)]
    if not sets and (selection.split or (selection.subset and not selection.is_evaluation)):
        raise InputError(f"{selection.sources[0]} is a file, which has no subsets or splits")
    named = [source for source in selection.sources if source not in sets]
    found = Found([], [], {}, [f"without the shard {name}" for name in _missing_shards(named)])
    ends = []
    for source in selection.sources:
        if source not in sets:
            found.files.append(source)
        elif source.is_dir():
            files, others = _in_folder(source, selection)
            found.files.extend(files)
            found.others.extend(others)
        else:
            files, found.commits[str(source)] = _on_hub(source, selection)
            found.files.extend(files)
        ends.append(len(found.files))
    return found._replace(ends=ends)


def read(
    files: Sequence[Path], selection: Selection, bar: bool = False, is_all: bool = True
) -> Generator[Record, None, None]:
    """Yields every record with its columns renamed.

    Args:
        bar: Shows the progress on a terminal.
        is_all: Whether these are all the files, so that one of them must have each column.
    """
    columns = _columns(selection.columns)
    absent = (
        {column for _, column in columns if column}
        if is_all and not selection.is_evaluation
        else set()
    )
    sizes = [path.stat().st_size if path.is_file() else 0 for path in files]
    looks = {"unit": "B", "unit_scale": True, "delay": 1, "leave": False}
    with tqdm(None, "Tokenizing", sum(sizes), disable=None if bar else True, **looks) as progress:
        for index, (path, size) in enumerate(zip(files, sizes, strict=True)):
            start, kind = progress.n, format_of(path)
            unit = "row" if kind in ARROW_SUFFIXES else "line"
            show = lambda share: progress.update(start + int(share * size) - progress.n)  # noqa: B023
            for number, value in _read(path, selection.encoding, columns, show):
                if columns and isinstance(value, dict):
                    absent -= value.keys()
                    value = _renamed(Record(path, f"{unit} {number}", value), columns)
                value = tables.typed(value) if kind in CSV_SUFFIXES else value
                yield Record(path, f"{unit} {number}", value, index)
    if absent:
        raise InputError(f'--columns names "{min(absent)}", which no record has')


def format_of(path: Path) -> str:
    """The suffix, but for that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def _read(
    path: Path, encoding: str | None, columns: Columns, show: Callable[[float], object]
) -> Iterator[tuple[int, Any]]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    named = {column for _, column in columns if column}
    if (kind := format_of(path)) in ARCHIVES or (decompress and kind in ARROW_SUFFIXES):
        raise InputError(f"{path} is a compressed {kind} file; unpack it first")
    if kind in DOCUMENTS:
        raise InputError(f"{path} is a {kind} file; save it as CSV, JSON Lines or plain text")
    try:
        require_contents(path)
        with path.open("rb") as raw:
            if kind in ARROW_SUFFIXES:
                dropped = {key for key, column in columns if not column}
                yield from tables.read_arrow(raw, kind, dropped - named, show)
                return
            size, binary = os.fstat(raw.fileno()).st_size, decompress(raw) if decompress else raw
            encoding = encoding or json.detect_encoding(binary.peek(4))
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as file:
                if kind in CSV_SUFFIXES:
                    values = tables.read_csv(file, kind, {*KEYS, *named})
                else:
                    values = text_files.read(file, kind in JSON_SUFFIXES)
                for count, value in enumerate(values):
                    if size and (count % 256 == 0 or not isinstance(value[1], dict)):
                        show(raw.tell() / size)
                    yield value
    except LineError as error:
        raise InputError(f"{path}, {error}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from None
    except UnicodeError as error:
        raise InputError(f"cannot decode {path} ({error}); name its --encoding") from None


def _columns(pairs: Sequence[str]) -> Columns:
    columns = []
    for pair in pairs:
        key, equals, column = pair.partition("=")
        if not equals or (column and key not in KEYS):
            raise InputError(
                f"--columns takes KEY=COLUMN, such as prompt=question. {pair!r} "
                "is not that. The keys include messages, prompt, completion, text and system"
            )
        columns.append((key, column))
    return list(dict.fromkeys(columns))


def _renamed(record: Record, columns: Columns) -> dict[str, Any]:
    """A record that lacks a column keeps the key that it has, so files of two forms can mix."""
    taken: dict[str, Any] = {}
    for key, column in (pair for pair in columns if pair[1] and pair[1] in record.value):
        if key in taken:
            raise record.refusal(InputError(f'it has two columns that --columns reads as "{key}"'))
        taken[key] = record.value[column]
    gone = {column or key for key, column in columns}
    return {key: value for key, value in record.value.items() if key not in gone} | taken


def _is_on_hub(source: Path) -> bool:
    """The name of a file that is merely missing must not be sent to the hub."""
    name = _HUB_NAME.fullmatch(str(source))
    is_file_name = format_of(source) in (*OF_RECORDS, *ARCHIVES, *DOCUMENTS, *PROSE)
    return bool(name and not is_file_name and not os.path.lexists(name[1]))


def _on_hub(source: Path, selection: Selection) -> tuple[list[Path], str]:
    """The files of one split, and their commit."""
    name, _, revision = str(source).partition("@")
    revision = selection.commits.get(str(source), revision)
    files, commit = [], revision
    with _asking_datasets(source) as datasets:
        for url in _split(_splits(datasets, name, selection.subset, revision or None), selection):
            # `datasets` has pinned each file to the commit that it found.
            if not (found := re.fullmatch(r"hf://datasets/([^@]+)@([^/]+)/(.+)", url)):
                raise ValueError(f"its card names a file outside it, {url}")
            owner, at, file = found.groups()
            path = huggingface_hub.hf_hub_download(owner, file, repo_type="dataset", revision=at)
            files.append(Path(path))
            commit = at if owner == name else commit
    return files, commit


def _in_folder(source: Path, selection: Selection) -> tuple[list[Path], list[Path]]:
    """The files of one split, and those whose split was guessed to be another."""
    guessed: list[str] = []
    with _asking_datasets(source) as datasets:
        card = source / "README.md"
        has_subsets = card.is_file() and "configs" in (huggingface_hub.metadata_load(card) or {})
        if selection.subset and not (has_subsets or selection.is_evaluation):
            raise ValueError("it has no README.md that defines subsets")
        if re.search(r"[*?\[]", str(folder := source.resolve())):
            raise ValueError("its path would be taken for a pattern. Name the files in it instead")
        if any((folder / x).exists() for x in ("dataset_dict.json", "state.json")):
            for path in folder.rglob("*.arrow"):
                require_contents(path)
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
            saved = saved if isinstance(saved, dict) else {"train": saved}
            splits = {key: [x["filename"] for x in part.cache_files] for key, part in saved.items()}
        else:
            splits = _splits(datasets, str(folder), selection.subset if has_subsets else None)
            if not has_subsets:
                _require_all(folder, splits, datasets.data_files.FILES_TO_IGNORE)
                guessed = [file for files in splits.values() for file in files]
        files = list(map(Path, _split(splits, selection)))
        for name in _missing_shards(files):
            raise ValueError(f"the shard {name} is missing. To go without it, name the other files")
    return files, sorted({*map(Path, guessed)} - {*files})


def _missing_shards(files: Sequence[Path]) -> Iterator[str]:
    """The first of each series like train-00000-of-00003. Some count from 1."""
    series = collections.defaultdict(set)
    for path in files:
        if shard := _SHARD.fullmatch(path.name):
            series[path.parent, shard[1], len(shard[2]), shard[3]].add(int(shard[2]))
    for (_, stem, digits, total), numbers in series.items():
        if len(numbers) < int(total):
            first = 1 if int(total) in numbers else 0
            missing = next(n for n in itertools.count(first) if n not in numbers)
            yield f"{stem}{missing:0{digits}}-of-{total}"


def _splits(
    datasets: Any, name: str, subset: str | None, revision: str | None = None
) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory() as cache:  # It gets only a lock.
        builder = datasets.load_dataset_builder(name, subset, revision=revision, cache_dir=cache)
    if builder.name not in ("json", "csv", "parquet", "arrow", "text"):
        raise ValueError(f'it is of the kind "{builder.name}", and finetune takes only text')
    return {str(split): list(files) for split, files in builder.config.data_files.items()}


def _split(splits: Mapping[str, list[str]], selection: Selection) -> list[str]:
    usual = ["validation", "test"] if selection.is_evaluation else ["train"]
    for name in [selection.split] if selection.split else usual + [*splits] * (len(splits) == 1):
        if name in splits:
            return splits[name]
    flag = "--eval-split" if selection.is_evaluation else "--split"
    raise ValueError(f"{flag} must be one of {', '.join(splits)}")


def _require_all(folder: Path, splits: Mapping[str, list[str]], ignored: list[str]) -> None:
    """`datasets` silently skips files of a second format, and those beside one named "train"."""
    known = {Path(file).resolve() for files in splits.values() for file in files}
    kinds = OF_RECORDS + PROSE * any(format_of(path) in PROSE for path in known)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        is_hidden = path.name in ignored or any(x.startswith((".", "__")) for x in name.parts)
        if format_of(path) in kinds and not is_hidden and path.resolve() not in known:
            raise ValueError(
                f"{name} would be skipped, as it is in no split or of another format than the "
                "rest. Name the files in place of their folder"
            )


@contextlib.contextmanager
def _asking_datasets(source: Path) -> Iterator[Any]:
    require_packages("datasets")
    import datasets  # That takes seconds, which a run on files need not pay.

    # `__main__` keeps PyTorch out with a None here, which `datasets` would take for the module.
    if is_kept_out := sys.modules.get("torch", True) is None:
        del sys.modules["torch"]
    try:
        yield datasets
    except Exception as error:  # It has no type of its own.
        where = "" if source.is_dir() else " from the hub (there is no such file or folder here)"
        raise InputError(f"cannot read {source}{where}: {error}") from None
    finally:
        if is_kept_out:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
