"""The data, checked whole and kept as tokens: in memory, and on disk for a run that resumes."""

import array
import contextlib
import gc
import hashlib
import itertools
import json
import logging
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash

from jaxoffload._errors import InputError
from jaxoffload.checkpoint.files import flush
from jaxoffload.finetune import released
from jaxoffload.finetune.data import finding
from jaxoffload.finetune.data.finding import Found, Selection
from jaxoffload.finetune.data.forms import Text
from jaxoffload.finetune.data.text_files import Record
from jaxoffload.finetune.data.tokenizing import Encoded, Encoder, Tokens

MOST_KEYS_NAMED = 20
BATCH = 128  # Records that are tokenized together.
THREADS = 2  # One batch is rendered while another is tokenized, which releases the GIL.
ARRAYS = ("ids", "taught", "bounds", "groups")

log = logging.getLogger("jaxoffload")


@dataclass(frozen=True)
class Dataset:
    """Sequences that each fit a row, in 3 bytes a token or, with a large vocabulary, 5.

    Attributes:
        ids, taught: As in `Tokens`, for all sequences end to end.
        bounds: Where each sequence starts, and the last one ends.
        groups: A rising number for each sequence, which those of one conversation share.
        examples: How many the files have.
        notes: What was cut, left out, split or ignored, and why.
        stops: The tokens that the sequences teach the model to end with.
        key: A hash of the files and of all that made these tokens of them. A pipe has none.
        found: Those files.
        by_file: How many sequences each has given. Older runs did not keep that.
    """

    ids: np.ndarray
    taught: np.ndarray
    bounds: np.ndarray
    groups: np.ndarray
    examples: int
    notes: list[str]
    stops: set[int]
    key: str | None = None
    found: Found = field(default_factory=lambda: Found([], [], {}, []))
    by_file: Sequence[int] = ()

    @property
    def sources(self) -> np.ndarray:
        """For each sequence, which of the selection's sources it is from."""
        of_file = np.searchsorted(self.found.ends, np.arange(len(self.by_file)), "right")
        return np.repeat(of_file, self.by_file)

    @property
    def lengths(self) -> np.ndarray:
        """The positions that each sequence takes in a row. Its last token is only a target."""
        return np.diff(self.bounds) - 1

    def fingerprint(self, sequence: int) -> int:
        span = slice(*self.bounds[sequence : sequence + 2])
        return xxhash.xxh3_64_intdigest(self.ids[span].tobytes() + self.taught[span].tobytes())

    def inputs(self) -> np.ndarray:
        """The tokens that the model reads, each once. A sequence's last is only a target."""
        counts = np.zeros(int(self.ids.max()) + 1, np.int64)
        np.add.at(counts, self.ids, 1)
        np.subtract.at(counts, self.ids[self.bounds[1:] - 1], 1)
        return np.flatnonzero(counts)

    def digest(self) -> str:
        """The same for any two files that train alike."""
        digest = hashlib.sha256()
        for values in (self.ids, self.taught, self.bounds):
            digest.update(values.data)
        return digest.hexdigest()


def load(selection: Selection, encoder: Encoder, cache: Path | None = None) -> Dataset:
    """Reads the data, unless `store` has left its tokens in the folder `cache`.

    Raises:
        InputError: With the file and the line of a bad record.
    """
    found = finding.find(selection)
    files, keys = found.files, _keys(found.files, selection, encoder)
    for key in keys:
        if cache and (stored := _stored(cache, key)):
            return replace(stored, key=keys[0], found=found)
    names = " ".join(map(str, selection.sources))
    with contextlib.closing(finding.read(files, selection, bar=True)) as records:
        dataset = of_records(records, encoder, names, len(files))
    return replace(dataset, key=next(iter(keys), None), found=found)


def of_records(records: Iterable[Record], encoder: Encoder, name: str, files: int = 1) -> Dataset:
    builder = Builder(encoder, files)
    with _frozen_heap():
        for record, encoded in encode(records, encoder):
            builder.add(record, encoded)
    if not (dataset := builder.build()).ids.size:
        why = "; ".join(dataset.notes) or "it is empty"
        raise InputError(f"{name} has nothing to train on: {why}")
    return dataset


@contextlib.contextmanager
def _frozen_heap() -> Iterator[None]:
    """Else the collector walks all that is imported, and the vocabulary, again and again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def encode(records: Iterable[Record], encoder: Encoder) -> Iterator[tuple[Record, Encoded]]:
    """In order, and a few batches ahead of the caller."""
    waiting: deque[tuple[list[Record], Future[list[Encoded]]]] = deque()
    with ThreadPoolExecutor(THREADS) as threads:
        for batch in itertools.chain(_batches(records), [[]] * THREADS):
            waiting.append((batch, threads.submit(encoder.encode, batch)))
            if len(waiting) > THREADS:
                oldest, encoded = waiting.popleft()
                yield from zip(oldest, encoded.result(), strict=True)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    for record in records:
        batch.append(record)
        if len(batch) >= (4 if isinstance(record.value, Text) else BATCH):  # Blocks are long.
            yield batch
            batch = []
    yield batch


def printable(text: str) -> str:
    """The data must not reach a terminal as control codes."""
    return "".join(x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in text)


def store(cache: Path, *datasets: Dataset) -> None:
    """Keeps the tokens of these, and of no others, for `load`. The folder must be the run's own."""
    wanted = {cache / f"tokens-{data.key}.npz": data for data in datasets if data.key}
    for path, data in wanted.items():
        if not _is_whole(path):
            report = json.dumps(
                [data.examples, data.notes, sorted(data.stops), data.by_file]
            ).encode()
            arrays = {name: getattr(data, name) for name in ARRAYS}
            np.savez(path, report=np.frombuffer(report, np.uint8), **arrays)
            flush(path)
    for path in {*cache.glob(f"tokens-{'[0-9a-f]' * 32}.npz")} - wanted.keys():
        path.unlink()


def _is_whole(path: Path) -> bool:
    """An archive has a checksum for each array, so a kill or a bad disk cannot change tokens."""
    try:
        with zipfile.ZipFile(path) as archive:
            return len(archive.namelist()) == len(ARRAYS) + 1 and archive.testzip() is None
    except (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def _stored(cache: Path, key: str) -> Dataset | None:
    if not (path := cache / f"tokens-{key}.npz").exists():
        return None
    if not _is_whole(path):
        log.warning("jaxoffload: %s is damaged, so the data is read again", path)
        return None
    with np.load(path, allow_pickle=False) as archive:
        examples, notes, stops, *by_file = json.loads(archive["report"].tobytes())
        ids, taught, bounds, groups = (archive[name] for name in ARRAYS)
    return Dataset(
        ids,
        taught,
        bounds,
        groups,
        examples,
        notes,
        set(stops),
        key,
        by_file=by_file[0] if by_file else (),
    )


def _keys(files: list[Path], selection: Selection, encoder: Encoder) -> list[str]:
    """Today's key, and an earlier release's.

    No version is a part of today's, so that a run goes on with its own tokens after an upgrade.
    """
    contents = []
    for path in files:
        if not path.is_file():  # A pipe can be read only once.
            return []
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        # The suffix says how a file is read, and with several files the notes name them.
        contents.append([path.name if len(files) > 1 else finding.format_of(path), digest])
    flags = [encoder.identity, selection.encoding, selection.columns]
    keys = [*flags, *contents], released.token_key(flags, contents)
    return [xxhash.xxh3_128_hexdigest(json.dumps(key).encode()) for key in keys]


class Builder:
    """Fits examples to rows, and counts what that costs."""

    def __init__(self, encoder: Encoder, files: int = 1) -> None:
        self._examples, self._most, self._names_files = 0, encoder.most, files > 1
        self._by_file = [0] * files
        self._dtype = np.dtype(np.uint16 if encoder.tokenizer.size <= 1 << 16 else np.int32)
        self._ids, self._taught, self._bounds = bytearray(), bytearray(), array.array("q", [0])
        self._opens_group, self._is_paired = bytearray(), encoder.is_paired
        self._stops: set[int] = set()
        self._ignored: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._places: dict[str, str] = {}

    def add(self, record: Record, encoded: Encoded) -> None:
        example, sequences, notes, ignored, stops = encoded
        self._examples += not isinstance(example, Text) or example.is_first
        self._stops |= stops
        before = len(self._bounds)
        self._ignored |= dict.fromkeys(ignored)
        if isinstance(example, Text) and example.prompt is None:
            notes += self._add_text(sequences[0], example.is_first)
        elif sequences:
            notes += self._add_answers(sequences)
        self._by_file[record.file] += len(self._bounds) - before
        for note in notes:
            self._counts[note] += 1
            self._places.setdefault(
                note, record.place + f" of {record.path.name}" * self._names_files
            )

    def _add_text(self, tokens: Tokens, is_first: bool) -> Iterator[str]:
        if not is_first:  # A later block of a file goes on from the last token so far.
            last = np.frombuffer(self._ids[-self._dtype.itemsize :], self._dtype)
            tokens = Tokens(
                np.r_[last, tokens.ids], np.r_[np.zeros(len(last), bool), tokens.taught]
            )
        elif len(tokens.ids) > self._most + 1:
            yield f"split into pieces of {self._most:,} tokens, with nothing lost"
        for start in range(0, len(tokens.ids) - 1, self._most):
            self._append(tokens, start, start + self._most + 1, True)

    def _add_answers(self, sequences: list[Tokens]) -> Iterator[str]:
        most, kept = self._most, 0
        for tokens in sequences:
            if (last := tokens.taught.tobytes().rfind(1, 1, most + 1)) > 0:
                self._append(tokens, 0, last + 1, not kept)
                kept += 1
        if not kept:
            yield f"left out: no answer within the first {most:,} tokens (--seq-len)"
        elif any(len(tokens.ids) > most + 1 for tokens in sequences):
            yield f"cut to the first {most:,} tokens (--seq-len)"
        if kept > 1 and not self._is_paired:
            yield "split into several sequences, since a later prompt changes an earlier turn"

    def _append(self, tokens: Tokens, start: int, stop: int, opens_group: bool) -> None:
        self._ids += tokens.ids[start:stop].astype(self._dtype).tobytes()
        self._taught += b"\0" + tokens.taught[start + 1 : stop].tobytes()
        self._bounds.append(len(self._taught))
        self._opens_group.append(opens_group)

    def build(self) -> Dataset:
        notes = [
            f"{count:,} {what} ({'first at ' * (count > 1)}{self._places[what]})"
            for what, count in self._counts.items()
        ]
        if keys := [printable(json.dumps(key[:40], ensure_ascii=False)) for key in self._ignored]:
            more = " and more" * (len(keys) > MOST_KEYS_NAMED)
            notes.append(f"ignored keys: {', '.join(keys[:MOST_KEYS_NAMED])}{more}")
        ids, taught = np.frombuffer(self._ids, self._dtype), np.frombuffer(self._taught, bool)
        bounds, groups = np.array(self._bounds), np.cumsum(self._opens_group, dtype=np.int64) - 1
        return Dataset(
            ids, taught, bounds, groups, self._examples, notes, self._stops, by_file=self._by_file
        )
