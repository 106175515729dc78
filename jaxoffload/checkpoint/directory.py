"""A directory of numbered checkpoints: finding the newest, committing one, and pruning.

A checkpoint gets its name only when it is whole and on the disk. Other tools and the user may write
into the directory too, and a name alone does not make a folder ours: Hugging Face's are called
checkpoint-N as well. So pruning goes file by file, and deletes only files that a save writes. It
never fails a save: what cannot be deleted is reported, and tried again by the next one.
"""

import collections
import contextlib
import hashlib
import itertools
import logging
import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxoffload import _host
from jaxoffload._cluster import Cluster, PeerError
from jaxoffload._types import PyTree
from jaxoffload.checkpoint import extras, format1, format2, manifest, reader
from jaxoffload.checkpoint.files import flush, locked
from jaxoffload.checkpoint.reader import MANIFEST, Checkpoint, CheckpointError, Json
from jaxoffload.state import boxes
from jaxoffload.state.arrays import LocalArray

log = logging.getLogger("jaxoffload")

NUMBERED = re.compile(r"checkpoint-([0-9]+)")
PADDED = re.compile(r"checkpoint-0[0-9]{5}")  # With our leading zeros.
PARTIAL_SUFFIX = ".partial"
LOCK = ".jaxoffload.lock"  # A file, since NFS keeps the lock of a directory to one machine.


class Lineage:
    """Which checkpoints are a run's own: those that it wrote, and the past of what it restored.

    Each writer numbers its saves. A lineage is the last number that counts, for each writer.
    """

    def __init__(self) -> None:
        self._writer = uuid.uuid4().hex
        self._last = {self._writer: 0}
        self._written: set[Path] = set()

    def add(self, folder: Path) -> Json:
        """Counts a save into `folder`, and returns what its manifest is to say of it."""
        self._last[self._writer] += 1
        self._written.add(folder.resolve())
        return {"writer": self._writer, "saves": self._last}

    def resume(self, stored: Checkpoint) -> None:
        self._last = _origin(stored)[1] | {self._writer: self._last[self._writer]}

    def includes(self, folder: Path, stored: Checkpoint | None) -> bool:
        """Without a manifest to read, only its writer knows a checkpoint."""
        if stored is None:
            return folder.resolve() in self._written
        writer, saves = _origin(stored)
        return saves[writer] <= self._last.get(writer, -1)


def _origin(stored: Checkpoint) -> tuple[str, dict[str, int]]:
    """Where no lineage is stored, a model's checkpoints in one directory stand for one writer's."""
    if stored.lineage:
        return stored.lineage["writer"], stored.lineage["saves"]
    folder = stored.path.resolve()
    model = sorted((name, x.shape) for name, x in stored.types.items() if name.startswith("params"))
    writer = hashlib.sha256(os.fsencode(f"{folder.parent}{model}")).hexdigest()[:32]
    number = NUMBERED.fullmatch(folder.name)
    return writer, {writer: int(number[1]) if number else 0}


def numbered(directory: Path, suffix: str = "") -> dict[Path, int]:
    """All that is named checkpoint-N, whoever wrote it, oldest first."""
    paths = directory.iterdir() if directory.is_dir() else []
    found = [
        (int(match[1]), path)
        for path in paths
        if path.suffix == suffix and (match := NUMBERED.fullmatch(path.stem))
    ]
    return {path: number for number, path in sorted(found)}


def holds_ours(folder: Path) -> bool:
    """Whether a folder of any name holds one of our checkpoints, or what is left of one."""
    try:
        return any(_is_data(path.name) for path in folder.iterdir()) or manifest.is_in(folder)
    except OSError:
        return False


def newest(root: Path) -> Path:
    """The checkpoint that `root` is, or the last of ours in it, be it whole or damaged."""
    if holds_ours(root):
        return root
    candidates = numbered(root)
    for folder in reversed(candidates):
        if holds_ours(folder) or _is_lost(folder):
            return folder
    others = f"; jaxoffload did not write {max(candidates).name}" if candidates else ""
    raise FileNotFoundError(f"there is no complete checkpoint in {root}{others}")


def open_newest(
    directory: str | os.PathLike[str], cluster: Cluster, uncached: bool = False
) -> Checkpoint:
    """Opens the checkpoint that `directory` is, or the newest in it. All processes call it."""
    root, opened = _host.local_path(directory, "checkpoints"), []
    path = Path(cluster.together(lambda: str(newest(root)))[0])
    cluster.together(lambda: opened.append(manifest.read(path, uncached)))
    return opened[0]


def save(
    directory: str | os.PathLike[str],
    arrays: Mapping[str, LocalArray],
    metadata: Json,
    cluster: Cluster,
    *,
    keep: int,
    lineage: Lineage,
    extra: PyTree = None,
    uncached: bool = False,
) -> Path:
    """Adds a checkpoint to `directory`, and returns its path once it is on the disk.

    All processes call it, and each writes its own share. Only the first holds the lock, makes
    folders and deletes anything, and its `metadata`, `extra` and unpartitioned arrays are stored.
    With `uncached`, little of the checkpoint stays in the page cache.
    """
    root, arrays = _host.local_path(directory, "checkpoints"), dict(arrays)
    contents, is_first = {"metadata": metadata}, cluster.rank == 0
    holding = contextlib.ExitStack()

    def prepare() -> None:
        contents["extra"], extra_arrays = extras.describe(extra)
        arrays.update(extra_arrays)
        _require_outside_checkpoints(root)

    def begin() -> str:
        _make(root)
        refusal = OSError("another run is saving there; give each run a directory")
        holding.enter_context(locked(root / LOCK, refusal))
        remove_partials(root)
        holding.callback(remove_partials, root)  # After a failure, a full disk gets its space back.
        return _make_partial(root).name

    def write_share() -> Json:
        if not partial.is_dir():
            raise OSError(f"{partial} is not on a file system that all processes share")
        own = {name: t for name, t in arrays.items() if t.is_partitioned or is_first}
        return format2.write(partial, own, cluster.rank, uncached)

    def commit() -> None:
        _require_complete(arrays, files)
        types = {name: {"shape": t.shape, "dtype": t.dtype.name} for name, t in arrays.items()}
        layout = {"arrays": types, "block_bytes": reader.BLOCK_BYTES, "files": files}
        manifest.write(partial, contents | layout | {"lineage": lineage.add(path)})
        flush(partial)
        partial.rename(path)
        flush(root)
        _prune(root, keep, lineage)
        holding.close()  # Before any process goes on, perhaps to a save of its own.

    cluster.together(prepare)
    try:
        partial = root / cluster.together(lambda: begin() if is_first else "")[0]
        files = {name: x for share in cluster.together(write_share) for name, x in share.items()}
        path = partial.with_suffix("")
        cluster.together(lambda: commit() if is_first else None)
    except BaseException as error:
        holding.close()
        if isinstance(error, PeerError) or not isinstance(error, Exception):
            raise
        failure = OSError(f"cannot save to {root}; earlier checkpoints are whole: {error}")
        failure.errno = getattr(error, "errno", None)
        raise failure from (None if isinstance(error, OSError) else error)
    _host.return_freed_memory()
    return path


def _require_outside_checkpoints(root: Path) -> None:
    """`restore` would not find a checkpoint that lay inside another, or in a pruned one's place."""
    if holds_ours(root) or (
        PADDED.fullmatch(root.name) and any(map(holds_ours, numbered(root.parent)))
    ):
        raise ValueError(
            f"{root} is the path of one checkpoint; save to the directory of them all, "
            f"{root.resolve().parent}"
        )


def _make(directory: Path) -> None:
    """Makes the directory and its parents, durably."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        if os.access(path.parent, os.R_OK):
            flush(path.parent)


def _make_partial(directory: Path) -> Path:
    """Makes the folder to write into, whose number follows that of all ours."""
    existing = numbered(directory)
    ours = (n for folder, n in reversed(existing.items()) if holds_ours(folder) or _is_lost(folder))
    taken = {*existing.values(), *numbered(directory, PARTIAL_SUFFIX).values()}
    number = next(n for n in itertools.count(next(ours, 0) + 1) if n not in taken)
    (partial := directory / (_name_of(number) + PARTIAL_SUFFIX)).mkdir()
    return partial


def _require_complete(arrays: Mapping[str, LocalArray], files: Json) -> None:
    written: collections.Counter[str] = collections.Counter()
    for entry in files.values():
        for piece in entry["pieces"]:
            written[piece["array"]] += boxes.volume(reader.as_box(piece["box"]))
    for name in {*arrays, *written}:
        if name not in arrays or written[name] != math.prod(arrays[name].shape):
            raise ValueError(f"the processes do not agree on {name}")


def _name_of(number: int) -> str:
    return f"checkpoint-{number:06d}"


def _is_data(relative_path: str) -> bool:
    """Whether a save in any format writes a file or folder of this name, besides its manifest."""
    return any(layout.WRITTEN.fullmatch(relative_path) for layout in (format1, format2))


def _is_lost(folder: Path) -> bool:
    """Whether it has a name like ours and shows nothing: emptied, unreadable, or a broken link."""
    try:
        return bool(PADDED.fullmatch(folder.name)) and not any(folder.iterdir())
    except NotADirectoryError:
        return False
    except OSError:
        return True


def _prune(directory: Path, keep: int, lineage: Lineage) -> None:
    """Deletes those of the lineage that are older than its newest `keep` good ones."""
    with _reporting(directory):
        for folder in reversed(_named_by_us(directory)):
            try:
                stored = manifest.read(folder)
                is_good = stored.looks_whole()
            except manifest.NewerFormatError:
                continue
            except (CheckpointError, OSError):
                stored, is_good = None, False
            if not lineage.includes(folder, stored):
                continue
            if keep > 0:
                keep -= is_good
            elif holds_ours(folder):
                with _reporting(folder):
                    _remove(_withdraw(folder))


def remove(folder: Path) -> None:
    """Deletes one checkpoint, unless it is the user's copy or link."""
    with _reporting(folder):
        if folder in _named_by_us(folder.parent):
            _remove(_withdraw(folder))


def remove_partials(directory: Path) -> None:
    """Clears away what a failed or killed save left. The caller holds the directory's lock."""
    with _reporting(directory):
        for folder in _named_by_us(directory, PARTIAL_SUFFIX):
            with _reporting(folder):
                if holds_ours(folder) or not any(folder.iterdir()):
                    _remove(folder)


def _named_by_us(directory: Path, suffix: str = "") -> list[Path]:
    """A link, or a copy under another name, is the user's."""
    return [
        folder
        for folder, number in numbered(directory, suffix).items()
        if folder.stem == _name_of(number) and not folder.is_symlink() and folder.is_dir()
    ]


def _withdraw(folder: Path) -> Path:
    """Takes its name away first, so that a kill leaves no half of a checkpoint.

    One that holds a user's file stays where the user put that file.
    """
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    if partial.exists() or not all(is_ours for _, is_ours in _walk(folder, folder)):
        return folder
    return folder.rename(partial)


def _remove(folder: Path) -> None:
    # The manifest goes first: while any data is left, its names show that the folder is ours.
    ours = [path for path, is_ours in _walk(folder, folder) if is_ours]
    for path in [*sorted(ours, key=lambda path: path.name != MANIFEST), folder]:
        with _reporting(path):
            if not path.is_dir():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()


def _walk(folder: Path, top: Path) -> Iterator[tuple[Path, bool]]:
    """Each entry and whether we wrote it, a folder after its contents. It enters only our own."""
    for path in folder.iterdir():
        name = path.relative_to(top).as_posix()
        is_ours = not path.is_symlink() and (name == MANIFEST or _is_data(name))
        if is_ours and path.is_dir():
            yield from _walk(path, top)
        yield path, is_ours


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("jaxoffload: cannot clear away %s: %s", path, error.strerror or error)
