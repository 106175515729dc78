"""A directory of numbered checkpoints, which other tools and the user may write into too.

A checkpoint gets its name only when it is whole and on the disk. A name alone does not make a
folder ours: Hugging Face's are called checkpoint-N too.
"""

import itertools
import os
import re
from pathlib import Path

from jaxoffload.checkpoint import format1, format2, manifest
from jaxoffload.checkpoint.files import flush_directory

NUMBERED = re.compile(r"checkpoint-([0-9]+)")
PARTIAL_SUFFIX = ".partial"


def name_of(number: int) -> str:
    return f"checkpoint-{number:06d}"


def numbered(directory: Path, suffix: str = "") -> dict[Path, int]:
    """All that is named checkpoint-N, whoever wrote it, oldest first."""
    paths = directory.iterdir() if directory.is_dir() else []
    found = [
        (int(match[1]), path)
        for path in paths
        if path.suffix == suffix and (match := NUMBERED.fullmatch(path.stem))
    ]
    return {path: number for number, path in sorted(found)}


def is_data(relative_path: str) -> bool:
    """Whether a save in any format writes a file or folder of this name, besides its manifest."""
    return any(layout.WRITTEN.fullmatch(relative_path) for layout in (format1, format2))


def holds_ours(folder: Path) -> bool:
    """Whether a folder of any name holds one of our checkpoints, or what is left of one."""
    try:
        return any(is_data(path.name) for path in folder.iterdir()) or manifest.is_in(folder)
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


def require_outside_checkpoints(root: Path) -> None:
    """`restore` would not find a checkpoint that lay inside another, or in a pruned one's place."""
    if holds_ours(root) or (_is_padded(root) and any(map(holds_ours, numbered(root.parent)))):
        raise ValueError(
            f"{root} is the path of one checkpoint; save to the directory of them all, "
            f"{root.resolve().parent}"
        )


def make(directory: Path) -> None:
    """Makes the directory and its parents, durably."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        if os.access(path.parent, os.R_OK):
            flush_directory(path.parent)


def begin(directory: Path) -> Path:
    """Makes the folder to write into, whose number follows that of all ours."""
    existing = numbered(directory)
    ours = (n for folder, n in reversed(existing.items()) if holds_ours(folder) or _is_lost(folder))
    taken = {*existing.values(), *numbered(directory, PARTIAL_SUFFIX).values()}
    number = next(n for n in itertools.count(next(ours, 0) + 1) if n not in taken)
    (partial := directory / (name_of(number) + PARTIAL_SUFFIX)).mkdir()
    return partial


def _is_padded(folder: Path) -> bool:
    """Whether its number has our leading zeros."""
    return re.fullmatch(r"checkpoint-0[0-9]{5}", folder.name) is not None


def _is_lost(folder: Path) -> bool:
    """Whether it has a name like ours and shows nothing: emptied, unreadable, or a broken link."""
    try:
        return _is_padded(folder) and not any(folder.iterdir())
    except NotADirectoryError:
        return False
    except OSError:
        return True
