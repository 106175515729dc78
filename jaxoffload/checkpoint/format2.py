"""The layout and the reader of format 2. docs/checkpoints.md specifies it.

A *shard* is a safetensors file of one process. A *piece* is a tensor in it: a box of one array. A
*block* is a stretch of a piece's bytes, with a checksum of its own.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jaxoffload.checkpoint import threads
from jaxoffload.checkpoint.contents import CheckpointError, Contents, Json, as_box, as_bytes
from jaxoffload.checkpoint.files import File
from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box

BLOCK_BYTES = 2 << 20
WRITTEN = re.compile(r"(params|state)\.rank-[0-9]+\.safetensors")
DIGITS = 16  # Of a checksum, in hexadecimal.

CHECKED_BYTES = 512 << 10  # `verify` reads this much at a time, and hashes it in the core's cache.
SHORTEST_READ = 512  # Below this, a system call for each row costs more than reading all columns.
RECENT_BLOCKS = 8  # Kept for the next read: one for each piece of an array that 8 processes wrote.


def shard_name(array: str, rank: int) -> str:
    """The weights have files of their own, which are all that other tools want."""
    return f"{'params' if array.startswith('params') else 'state'}.rank-{rank}.safetensors"


class Piece(NamedTuple):
    """A box of an array, in row-major order from `offset` of a shard."""

    array: str
    box: Box
    itemsize: int
    shard: str
    offset: int
    checksums: str = ""  # Those of its blocks, one after another.

    def blocks(self, block_bytes: int, within: Box | None = None) -> Iterator["Block"]:
        """All of them, or those from the first to the last element of `within`."""
        size, count = boxes.volume(self.box), block_bytes // self.itemsize
        first, last = 0, size - 1
        if within is not None:
            first = self.position(start for start, _ in within)
            last = self.position(stop - 1 for _, stop in within)
        for number in range(first // count, last // count + 1):
            yield Block(self, number, number * count, min((number + 1) * count, size))

    def position(self, element: Iterable[int]) -> int:
        """How many of the piece's elements come before the one with these indices in the array."""
        position = 0
        for index, (start, stop) in zip(element, self.box, strict=True):
            position = position * (stop - start) + index - start
        return position

    def cover(self, begin: int, end: int) -> list[Box]:
        """The boxes of the array that make up these elements of the piece, in order."""
        return [
            tuple(
                (a + origin, b + origin) for (a, b), (origin, _) in zip(box, self.box, strict=True)
            )
            for box in boxes.cover_range(boxes.extent(self.box), begin, end)
        ]


class Block(NamedTuple):
    """Elements `begin` to `end` of a piece."""

    piece: Piece
    number: int
    begin: int
    end: int

    @property
    def offset(self) -> int:
        return self.piece.offset + self.begin * self.piece.itemsize

    @property
    def nbytes(self) -> int:
        return (self.end - self.begin) * self.piece.itemsize

    @property
    def boxes(self) -> list[Box]:
        return self.piece.cover(self.begin, self.end)

    def falls_to(self, held: Sequence[Box]) -> bool:
        """Whether `held` has one arbitrary element of the block, on which all processes agree.

        So a block that several processes need is checked by one, and each checks its fair share.
        """
        draw = xxhash.xxh3_64_intdigest(f"{self.piece.shard}{self.offset}".encode())
        chosen = self.begin + draw % (self.end - self.begin)
        (element,) = self.piece.cover(chosen, chosen + 1)
        return any(boxes.overlap(element, box) is not None for box in held)


class Shard:
    """Reads one file, which is opened when it is first needed and must be as the manifest says."""

    def __init__(self, path: Path, entry: Json, uncached: bool) -> None:
        self.path, self.size, self._entry, self._uncached = path, entry["bytes"], entry, uncached
        self._file: File | None = None

    def open(self) -> File:
        if self._file is None:
            with self._reporting():
                file = File(self.path, "rb", self._uncached)
                if (size := file.size()) != self.size:
                    raise OSError(f"it has {size} bytes, not {self.size}")
                file.read_into(header := memoryview(bytearray(self._entry["header_bytes"])), 0)
                if xxhash.xxh3_64_hexdigest(header) != self._entry["header_xxh3"]:
                    raise OSError("its header fails its checksum")
            self._file = file
        return self._file

    def read_rows(self, rows: np.ndarray, offsets: Sequence[int]) -> None:
        """Fills equal parts of `rows`, one from each offset, and checks nothing."""
        file, buffer = self.open(), as_bytes(rows)
        length = len(buffer) // len(offsets)
        with self._reporting():
            for row, offset in enumerate(offsets):
                file.read_into(buffer[row * length : (row + 1) * length], offset)

    def check(self, block: Block, most: int) -> np.ndarray:
        """Reads `most` bytes at a time, into the buffer that it returns."""
        buffer, checksum = np.empty(min(most, block.nbytes), np.uint8), xxhash.xxh3_64()
        for done in range(0, block.nbytes, most):
            self.read_rows(part := buffer[: block.nbytes - done], [block.offset + done])
            checksum.update(part.data)
        if not block.piece.checksums.startswith(checksum.hexdigest(), block.number * DIGITS):
            raise CheckpointError(f"{self.path} is damaged: {block.piece.array} fails its checksum")
        return buffer

    def evict(self) -> None:
        if self._file is not None:
            self._file.evict()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise CheckpointError(f"{self.path} is damaged or missing: {reason}") from None


class Shards(Contents):
    """A checkpoint in format 2."""

    threads = threads.THREADS

    def __init__(self, folder: Path, manifest: Json, uncached: bool) -> None:
        super().__init__(folder, manifest, uncached)
        self._block_bytes: int = manifest["block_bytes"]
        self._shards: dict[str, Shard] = {}
        self._pieces: dict[str, list[Piece]] = {name: [] for name in self.types}
        for shard, entry in manifest["files"].items():
            if not WRITTEN.fullmatch(shard):
                raise ValueError(f"it lists a file {shard!r}")
            self._shards[shard] = Shard(folder / shard, entry, uncached)
            for piece in entry["pieces"]:
                name, box = piece["array"], as_box(piece["box"])
                itemsize = self.types[name].dtype.itemsize
                self._pieces[name].append(
                    Piece(name, box, itemsize, shard, piece["offset"], piece["xxh3"])
                )
        self._verified: dict[str, Sequence[Box]] = {}
        self._read_recent = functools.lru_cache(RECENT_BLOCKS)(Shard.check)

    def has_all_files(self) -> bool:
        return all(
            s.path.is_file() and s.path.stat().st_size == s.size for s in self._shards.values()
        )

    def open(self, names: Iterable[str]) -> None:
        for name in names:
            for piece in self._pieces[name]:
                self._shards[piece.shard].open()

    def verify(self, wanted: Mapping[str, Sequence[Box]], alone: bool) -> None:
        pieces = [
            piece
            for name, held in wanted.items()
            for piece in self._pieces[name]
            if any(boxes.overlap(piece.box, box) is not None for box in held)
        ]
        blocks = (
            block
            for piece in sorted(pieces, key=lambda piece: (piece.shard, piece.offset))
            for block in piece.blocks(self._block_bytes)
            if alone or block.falls_to(wanted[piece.array])
        )
        check = lambda block: self._shards[block.piece.shard].check(block, CHECKED_BYTES)
        threads.for_each(check, blocks, self.threads)
        self._verified |= wanted

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        held = self._verified.get(name, ())
        checked = (part for other in held if (part := boxes.overlap(box, other)) is not None)
        is_verified = sum(map(boxes.volume, checked)) == boxes.volume(box)
        for piece in self._pieces[name]:
            if (common := boxes.overlap(piece.box, box)) is None:
                continue
            target = out[boxes.index(common, box)]
            if is_verified and _is_worth_reading_by_row(piece, common):
                self._read_rows(piece, common, target)
            else:
                self._read_blocks(piece, common, target)

    def release(self) -> None:
        self._read_recent.cache_clear()
        for shard in self._shards.values():
            shard.evict()

    def _read_rows(self, piece: Piece, box: Box, out: np.ndarray) -> None:
        """Reads just the bytes of `box`: straight into `out`, if it has their layout."""
        dtype = self.types[piece.array].dtype
        rows = out if out.flags.c_contiguous and out.dtype == dtype else np.empty(out.shape, dtype)
        inner = tuple((a - o, b - o) for (a, b), (o, _) in zip(box, piece.box, strict=True))
        starts = boxes.row_starts(boxes.extent(piece.box), inner)
        self._shards[piece.shard].read_rows(rows, (starts * piece.itemsize + piece.offset).tolist())
        if rows is not out:
            np.copyto(out, rows, "unsafe")

    def _read_blocks(self, piece: Piece, box: Box, out: np.ndarray) -> None:
        """Reads and checks every block that `box` touches."""
        shard, dtype = self._shards[piece.shard], self.types[piece.array].dtype
        for block in piece.blocks(self._block_bytes, within=box):
            overlaps = {part: boxes.overlap(part, box) for part in block.boxes}
            if all(common is None for common in overlaps.values()):
                continue
            is_used_up = all(part == common for part, common in overlaps.items())
            read = Shard.check if is_used_up else self._read_recent
            values, end = read(shard, block, block.nbytes).view(dtype), 0
            for part, common in overlaps.items():
                source = values[end : (end := end + boxes.volume(part))].reshape(boxes.extent(part))
                if common is not None:
                    np.copyto(
                        out[boxes.index(common, box)], source[boxes.index(common, part)], "unsafe"
                    )


def _is_worth_reading_by_row(piece: Piece, box: Box) -> bool:
    """Whether `box` is one stretch of the piece's bytes, or several long ones."""
    row = 1
    for (start, stop), span in zip(reversed(box), reversed(piece.box), strict=True):
        row *= stop - start
        if (start, stop) != span:
            break
    return row == boxes.volume(box) or row * piece.itemsize >= SHORTEST_READ
