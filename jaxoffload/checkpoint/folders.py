"""A directory of numbered checkpoints. One gets its name only when it is whole and on the disk."""

import os
import re
import shutil
from pathlib import Path

COMPLETE = re.compile(r"checkpoint-(\d+)")
PARTIAL_SUFFIX = ".partial"


def local_path(directory: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(directory):
        raise ValueError(f"{directory}: checkpoints need a local or mounted file system")
    return Path(directory).expanduser().absolute()


def complete(directory: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in directory.glob("checkpoint-*") if COMPLETE.fullmatch(path.name)]
    return sorted(found, key=_number)


def begin(directory: Path) -> Path:
    """Makes the folder to write into, and clears away what a killed save left."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob(f"checkpoint-*{PARTIAL_SUFFIX}"):
        if COMPLETE.fullmatch(path.stem):
            shutil.rmtree(path)
    number = max(map(_number, complete(directory)), default=0) + 1
    partial = directory / f"checkpoint-{number:06d}{PARTIAL_SUFFIX}"
    partial.mkdir()
    return partial


def commit(partial: Path, keep: int) -> None:
    directory = partial.parent
    flush(partial)
    partial.rename(partial.with_suffix(""))
    flush(directory)
    if os.access(directory.parent, os.R_OK):
        flush(directory.parent)  # The directory itself may be new.
    for old in complete(directory)[:-keep]:
        shutil.rmtree(old.rename(old.with_suffix(PARTIAL_SUFFIX)))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _number(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))
