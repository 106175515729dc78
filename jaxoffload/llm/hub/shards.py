"""Writes an export's safetensors files in pieces. The library would need a whole file in memory."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxoffload import _threads, _trees
from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.checkpoint.files import File, as_bytes
from jaxoffload.checkpoint.header import LENGTH_BYTES, Entry, lay_out
from jaxoffload.llm import lazy
from jaxoffload.llm.hub.storage import DTYPES, StoredTensor
from jaxoffload.llm.model import Model, Part
from jaxoffload.state import boxes
from jaxoffload.state.arrays import ReadInBoxes
from jaxoffload.state.boxes import Box

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Piece = tuple[int, Callable[[], np.ndarray]]  # How many bytes it has, and what makes them.


class Tensor(NamedTuple):
    """One to be written."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it.
    nbytes: int
    pieces: Callable[[], Iterator[Piece]]
    is_concurrent: bool = True  # Whether other threads than the caller's may ask for them.

    @property
    def itemsize(self) -> int:
        return self.nbytes // max(math.prod(self.shape), 1)


def trained(
    model: Model, params: PyTree, dtype: np.dtype, exact: frozenset[str]
) -> dict[str, Tensor]:
    """By their names in the files. Those that are `exact` are float32."""
    try:
        leaves = _trees.match("params", params, _trees.by_name(model.shapes()))
    except (ValueError, TypeError) as error:
        raise InputError(str(error)) from None
    # Tensors are written leaf by leaf, so one that cannot be sliced is still read only once.
    whole = functools.lru_cache(1)(lambda index: _trees.to_numpy(leaves[index]))

    @functools.lru_cache(1)
    def rows(index: int, start: int, stop: int) -> np.ndarray:
        leaf = leaves[index] if hasattr(leaves[index], "__getitem__") else whole(index)
        return _trees.to_numpy(leaf[start:stop])

    def read(index: int, box: Box) -> np.ndarray:
        if isinstance(leaf := leaves[index], ReadInBoxes):
            return leaf.read_box(box)
        return rows(index, *box[0])[:, *boxes.index(box[1:])]

    def tensor(index: int, part: Part) -> Tensor:
        name, shape, _ = part
        own = np.dtype("f4") if name in exact else dtype

        def convert(box: Box) -> np.ndarray:
            try:
                with np.errstate(over="raise"):
                    return np.ascontiguousarray(read(index, box), own)
            except FloatingPointError:
                raise InputError(f"{name} has values too large for {own}") from None

        def pieces() -> Iterator[Piece]:
            for box in boxes.split(part.box, lazy.PIECE):
                yield boxes.volume(box) * own.itemsize, functools.partial(convert, box)

        is_concurrent = isinstance(leaves[index], ReadInBoxes | np.ndarray)
        nbytes = math.prod(shape) * own.itemsize
        return Tensor(shape, DTYPE_NAMES[own], nbytes, pieces, is_concurrent)

    each = enumerate(parts for _, parts in model.parts())
    return {part.name: tensor(index, part) for index, parts in each for part in parts}


def untrained(model: Model) -> dict[str, Tensor]:
    """They are copied byte for byte, whatever their dtype."""

    def pieces(stored: StoredTensor) -> Iterator[Piece]:
        for begin, end in lazy.pieces(stored.nbytes):
            yield end - begin, functools.partial(stored.read_bytes, begin, end)

    return {
        name: Tensor(x.shape, x.dtype, x.nbytes, functools.partial(pieces, x))
        for name, x in sorted(model.storage.untrained.items())
    }


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # As the library does: the widest first, which aligns them all, since the format has no gaps.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    entries = {x: Entry(tensors[x].dtype, tensors[x].shape, tensors[x].nbytes) for x in names}
    header, starts = lay_out(entries, LENGTH_BYTES, {"format": "pt"})

    def placed() -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
        for name, tensor in tensors.items():
            offset = starts[name]
            for size, make in tensor.pieces():
                yield offset, make
                offset += size

    threads = _threads.THREADS if all(x.is_concurrent for x in tensors.values()) else 1
    with contextlib.closing(File(path, "xb", uncached=True)) as file:
        file.write(memoryview(header), 0)
        _threads.for_each(lambda x: file.write(as_bytes(x[1]()), x[0]), placed(), threads)
        file.flush()


def is_cut(path: Path) -> bool:
    """Whether the file starts as `write` starts one, and is shorter than its header says."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if not file.peek(1).startswith(b'{"__metadata__"'):
            return False
        if LENGTH_BYTES + length > size:
            return True
        offsets = re.findall(rb'"data_offsets":\[\d+,(\d+)', file.read(length))
    return LENGTH_BYTES + length + max(map(int, offsets), default=0) > size
