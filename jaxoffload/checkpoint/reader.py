"""What a stored checkpoint offers, whichever format it is in."""

import abc
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxoffload import _host, _threads
from jaxoffload.state import boxes
from jaxoffload.state.arrays import LocalArray
from jaxoffload.state.boxes import Box

Json: TypeAlias = Any

MANIFEST = "manifest.json"
BLOCK_BYTES = 2 << 20  # What one thread reads or writes at a time.
PROBLEMS_SHOWN = 4

# Checkpoints whose data failed a checksum in this process, which no quick look would show.
_known_damaged: set[tuple[Path, int]] = set()


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not belong to this model."""


class Checkpoint(abc.ABC):
    """One checkpoint, open for reading. Each format has a subclass, made from its manifest alone.

    Attributes:
        path: Its folder.
        uncached: Whether little of what is read is to stay in the page cache.
        types: The shape and dtype of each whole array, by name.
        metadata, lineage, extra_description: As they were saved.
    """

    threads = 1  # How many may call `read_into` at once.

    def __init__(self, path: Path, manifest: Json, uncached: bool) -> None:
        self.path, self.uncached = path, uncached
        self.metadata: Json = manifest["metadata"]
        self.lineage: Json = manifest.get("lineage")
        self.extra_description: Json = manifest.get("extra")
        self.types = {
            name: jax.ShapeDtypeStruct(array["shape"], np.dtype(array["dtype"]))
            for name, array in manifest["arrays"].items()
        }

    @abc.abstractmethod
    def has_all_files(self) -> bool:
        """A quick look, which reads no data."""

    @abc.abstractmethod
    def hold(self, names: Iterable[str]) -> None:
        """Keeps these arrays readable after a later save has pruned the checkpoint."""

    @abc.abstractmethod
    def verify(self, wanted: Mapping[str, Sequence[Box]], alone: bool = True) -> None:
        """Checks these boxes. Unless `alone`, other processes check the rest of each array."""

    @abc.abstractmethod
    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        """Converts to the dtype of `out`, and checks whatever `verify` has not."""

    @abc.abstractmethod
    def release(self) -> None:
        """Frees what has been kept for later reads."""

    def read(self, name: str, box: Box | None = None, dtype: DTypeLike | None = None) -> np.ndarray:
        """A new array of a box or of all, in the stored dtype or in `dtype`. Cheapest in order."""
        box = boxes.whole(self.types[name].shape) if box is None else box
        out = np.empty(boxes.extent(box), self.types[name].dtype if dtype is None else dtype)
        if out.size and boxes.overlap(box, boxes.whole(self.types[name].shape)) != box:
            raise IndexError(f"{name} has shape {self.types[name].shape}, so it has no box {box}")
        fill = lambda part: self.read_into(name, part, out[boxes.index(part, box)])
        threads = min(self.threads, 1 + out.nbytes // (4 * BLOCK_BYTES))
        _threads.for_each(fill, self._split(name, box), threads)
        return out

    def load(self, arrays: Mapping[str, LocalArray]) -> None:
        """Fills this process's share of each array, in the array's dtype."""

        def fill(task: tuple[str, Box]) -> None:
            name, box = task
            with lease(arrays[name], box, write=True) as values:
                self.read_into(name, box, values)

        # Backward, since what was verified last is the likeliest to be in the page cache still.
        tasks = (
            (name, box)
            for name in reversed(list(arrays))
            for region in regions(arrays[name])
            for box in self._split(name, region)
        )
        _threads.for_each(fill, tasks, self.threads)
        self.release()
        _host.return_freed_memory()

    def refuse(self, problems: Sequence[str]) -> None:
        """Raises if there is any way in which the checkpoint does not match."""
        if problems:
            shown, more = "; ".join(problems[:PROBLEMS_SHOWN]), len(problems) - PROBLEMS_SHOWN
            raise CheckpointError(
                f"{self.path} does not match: {shown}" + f"; and {more} more" * (more > 0)
            )

    def looks_whole(self) -> bool:
        return self.has_all_files() and _identity(self.path) not in _known_damaged

    def _split(self, name: str, box: Box) -> Iterator[Box]:
        return boxes.split(box, BLOCK_BYTES // self.types[name].dtype.itemsize)


def damage(path: Path, problem: str) -> CheckpointError:
    """The error for an entry of a checkpoint's folder. Pruning no longer counts that as good."""
    with contextlib.suppress(OSError):
        _known_damaged.add(_identity(path.parent))
    return CheckpointError(f"{path}{problem}")


def _identity(folder: Path) -> tuple[Path, int]:
    """A later checkpoint may get the same path."""
    return folder.resolve(), (folder / MANIFEST).stat().st_mtime_ns


def as_box(spans: Json) -> Box:
    return tuple((start, stop) for start, stop in spans)


def regions(array: LocalArray) -> list[Box]:
    """This process's share. If that is all, it is one box, however its devices divide it."""
    held = array.boxes()
    holds_all = sum(map(boxes.volume, held)) == math.prod(array.shape)
    return [boxes.whole(array.shape)] if holds_all else held


@contextlib.contextmanager
def lease(array: LocalArray, box: Box, write: bool = False) -> Iterator[np.ndarray]:
    """`array.lease` for a contiguous part of one of its `regions`, which may span devices."""
    parts = [part for held in array.boxes() if (part := boxes.overlap(box, held)) is not None]
    if parts == [box]:
        with array.lease(box, write) as values:
            yield values
        return

    joined = np.empty(boxes.extent(box), array.dtype)
    if write:
        yield joined
    for part in parts:
        with array.lease(part, write) as values:
            view = joined[boxes.index(part, box)]
            np.copyto(*((values, view) if write else (view, values)))
    if not write:
        yield joined
