"""Writes and reads the files of format 2. docs/checkpoints.md specifies it.

A *shard* is a safetensors file of one process. A *piece* is a tensor in it: a box of one array. A
*block* is a stretch of a piece's bytes, with a checksum of its own. The safetensors library cannot
write these files, since it needs every tensor in memory at once, and gives no checksums.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from jaxoffload import _threads
from jaxoffload.checkpoint import reader
from jaxoffload.checkpoint.files import File, as_bytes
from jaxoffload.checkpoint.header import Entry, lay_out
from jaxoffload.checkpoint.reader import Checkpoint, Json, as_box, damage
from jaxoffload.state import boxes
from jaxoffload.state.arrays import Chunk, LocalArray
from jaxoffload.state.boxes import Box

Lease: TypeAlias = contextlib.AbstractContextManager[np.ndarray]

WRITTEN = re.compile(r"(params|state)\.rank-[0-9]+\.safetensors")
DIGITS = 16  # Of a checksum, in hexadecimal.
PAGE_BYTES = 4096
# Those that safetensors has had since 0.6. Any other is written as its bytes.
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}

CHECKED_BYTES = 512 << 10  # So much is read at a time, and hashed while it is in the core's cache.
SHORTEST_READ = 512  # Below this, a system call for each row costs more than reading all columns.
RECENT_BLOCKS = 8  # Kept for the next read: one for each piece of an array that 8 processes wrote.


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

    def leases(self, array: LocalArray, write: bool = False) -> list[Lease]:
        """Its elements in `array`, in order. On a disk, each lease is a transfer."""
        if array.is_partitioned:
            return [reader.lease(array, box, write) for box in self.boxes]
        return [array.borrow(Chunk(0, self.begin, self.end), write)]

    def require(self, checksum: xxhash.xxh3_64, path: Path) -> None:
        if not self.piece.checksums.startswith(checksum.hexdigest(), self.number * DIGITS):
            raise damage(path, f" is damaged: {self.piece.array} fails its checksum")

    def falls_to(self, held: Sequence[Box]) -> bool:
        """Whether `held` has one arbitrary element of the block, on which all processes agree.

        So a block that several processes need is checked by one, and each checks its fair share.
        """
        draw = xxhash.xxh3_64_intdigest(f"{self.piece.shard}{self.offset}".encode())
        chosen = self.begin + draw % (self.end - self.begin)
        (element,) = self.piece.cover(chosen, chosen + 1)
        return any(boxes.overlap(element, box) is not None for box in held)


def write(folder: Path, arrays: Mapping[str, LocalArray], rank: int, uncached: bool) -> Json:
    """Writes one process's shards. Returns the manifest's entry for each, once all are on disk."""
    by_shard: dict[str, dict[str, LocalArray]] = {}
    # The widest first, which aligns them all: the format allows no gaps.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        # The weights have files of their own, which are all that other tools want.
        kind = "params" if name.startswith("params") else "state"
        by_shard.setdefault(f"{kind}.rank-{rank}.safetensors", {})[name] = array

    with contextlib.ExitStack() as stack:
        create = lambda shard: contextlib.closing(File(folder / shard, "xb", uncached))
        opened = {shard: stack.enter_context(create(shard)) for shard in by_shard}
        entries = {shard: _write_shard(opened[shard], own) for shard, own in by_shard.items()}
        for file in opened.values():
            file.flush()
    return entries


def _write_shard(file: File, arrays: Mapping[str, LocalArray]) -> Json:
    header, pieces, size = _lay_out(file.path.name, arrays)
    checksums: dict[Piece, dict[int, str]] = {piece: {} for piece in pieces}

    def write_block(block: Block) -> None:
        checksum, offset = xxhash.xxh3_64(), block.offset
        for lease in block.leases(arrays[block.piece.array]):
            with lease as values:
                data = as_bytes(values.astype(values.dtype.newbyteorder("="), copy=False))
                checksum.update(data)
                file.write(data, offset)
                offset += len(data)
        checksums[block.piece][block.number] = checksum.hexdigest()

    file.write(memoryview(header), 0)
    blocks = (block for piece in pieces for block in piece.blocks(reader.BLOCK_BYTES))
    _threads.for_each(write_block, blocks)
    return {
        "bytes": size,
        "header_bytes": len(header),
        "header_xxh3": xxhash.xxh3_64_hexdigest(header),
        "pieces": [
            {
                "array": piece.array,
                "box": piece.box,
                "offset": piece.offset,
                "xxh3": "".join(by_number[number] for number in sorted(by_number)),
            }
            for piece, by_number in checksums.items()
        ],
    }


def _lay_out(shard: str, arrays: Mapping[str, LocalArray]) -> tuple[bytes, list[Piece], int]:
    """The file's header, where each piece goes, and the file's size."""
    entries, places = {}, {}
    for name, array in arrays.items():
        dtype = array.dtype
        as_is = dtype.name in DTYPES or dtype.itemsize == 1
        for box in reader.regions(array):
            spans = ",".join(f"{start}:{stop}" for start, stop in box)
            key = name if box == boxes.whole(array.shape) else f"{name}@{spans}"
            shape = boxes.extent(box) + (() if as_is else (dtype.itemsize,))
            size = boxes.volume(box) * dtype.itemsize
            entries[key] = Entry(DTYPES.get(dtype.name, "U8"), shape, size)
            places[key] = name, box, dtype.itemsize
    header, starts = lay_out(entries, PAGE_BYTES)
    pieces = [Piece(*place, shard, starts[key]) for key, place in places.items()]
    return header, pieces, len(header) + sum(entry.nbytes for entry in entries.values())


class Shard:
    """Reads one file, which is opened when it is first needed and must be as the manifest says."""

    def __init__(self, path: Path, entry: Json, uncached: bool) -> None:
        self.path, self.size, self._entry, self._uncached = path, entry["bytes"], entry, uncached
        self.file: File | None = None

    def read(self, buffer: memoryview, offsets: Sequence[int]) -> None:
        """Fills equal parts of `buffer`, one from each offset, and checks none of them."""
        length = len(buffer) // len(offsets)
        try:
            file = self.file = self.file or self._open()
            for row, offset in enumerate(offsets):
                file.read_into(buffer[row * length : (row + 1) * length], offset)
        except OSError as error:
            raise damage(self.path, f" is damaged or missing: {error.strerror or error}") from None

    def check(self, block: Block, most: int) -> np.ndarray:
        """Reads `most` bytes at a time, into the buffer that it returns."""
        buffer, checksum = np.empty(min(most, block.nbytes), np.uint8), xxhash.xxh3_64()
        for done in range(0, block.nbytes, most):
            self.read(part := buffer[: block.nbytes - done].data, [block.offset + done])
            checksum.update(part)
        block.require(checksum, self.path)
        return buffer

    def load(self, block: Block, array: LocalArray) -> None:
        """Reads straight into `array`, and checks what has arrived there."""
        checksum, offset = xxhash.xxh3_64(), block.offset
        for lease in block.leases(array, write=True):
            with lease as values:
                for done in range(0, values.nbytes, CHECKED_BYTES):
                    self.read(part := as_bytes(values)[done:][:CHECKED_BYTES], [offset + done])
                    checksum.update(part)
                offset += values.nbytes
        block.require(checksum, self.path)

    def _open(self) -> File:
        file = File(self.path, "rb", self._uncached)
        if (size := file.size()) != self.size:
            raise OSError(f"it has {size} bytes, not {self.size}")
        file.read_into(header := memoryview(bytearray(self._entry["header_bytes"])), 0)
        if xxhash.xxh3_64_hexdigest(header) != self._entry["header_xxh3"]:
            raise OSError("its header fails its checksum")
        return file


class Format2(Checkpoint):
    """A checkpoint in format 2."""

    threads = _threads.THREADS

    def __init__(self, path: Path, manifest: Json, uncached: bool) -> None:
        super().__init__(path, manifest, uncached)
        self._block_bytes: int = manifest["block_bytes"]
        self._shards: dict[str, Shard] = {}
        self._pieces: dict[str, list[Piece]] = {name: [] for name in self.types}
        for shard, entry in manifest["files"].items():
            if not WRITTEN.fullmatch(shard):
                raise ValueError(f"it lists a file {shard!r}")
            self._shards[shard] = Shard(path / shard, entry, uncached)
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

    def hold(self, names: Iterable[str]) -> None:
        for shard in {piece.shard for name in names for piece in self._pieces[name]}:
            self._shards[shard].read(memoryview(b""), [0])

    def verify(self, wanted: Mapping[str, Sequence[Box]], alone: bool = True) -> None:
        blocks = (b for b in self._blocks(wanted) if alone or b.falls_to(wanted[b.piece.array]))
        check = lambda block: self._shards[block.piece.shard].check(block, CHECKED_BYTES)
        _threads.for_each(check, blocks, self.threads)
        self._verified |= wanted
        self.release()

    def is_stored_as(self, name: str, array: LocalArray) -> bool:
        """Whether this process's share of the array is whole pieces, in its own dtype."""
        stored = {piece.box for piece in self._pieces[name]}
        return array.dtype == self.types[name].dtype and stored.issuperset(reader.regions(array))

    def load_in_one_pass(self, arrays: Mapping[str, LocalArray]) -> None:
        """For arrays that pass `is_stored_as`. If it raises, they may hold damaged values."""
        load = lambda block: self._shards[block.piece.shard].load(block, arrays[block.piece.array])
        blocks = self._blocks({name: array.boxes() for name, array in arrays.items()})
        _threads.for_each(load, blocks, self.threads)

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
            if shard.file:
                shard.file.evict()

    def _blocks(self, wanted: Mapping[str, Sequence[Box]]) -> Iterator[Block]:
        """Those of each piece that these boxes touch, in the order of the files."""
        pieces = [
            piece
            for name, held in wanted.items()
            for piece in self._pieces[name]
            if any(boxes.overlap(piece.box, box) is not None for box in held)
        ]
        for piece in sorted(pieces, key=lambda piece: (piece.shard, piece.offset)):
            yield from piece.blocks(self._block_bytes)

    def _read_rows(self, piece: Piece, box: Box, out: np.ndarray) -> None:
        """Reads just the bytes of `box`: straight into `out`, if it has their layout."""
        dtype = self.types[piece.array].dtype
        rows = out if out.flags.c_contiguous and out.dtype == dtype else np.empty(out.shape, dtype)
        inner = tuple((a - o, b - o) for (a, b), (o, _) in zip(box, piece.box, strict=True))
        starts = boxes.row_starts(boxes.extent(piece.box), inner)
        offsets = starts * piece.itemsize + piece.offset
        self._shards[piece.shard].read(as_bytes(rows), offsets.tolist())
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
