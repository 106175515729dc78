"""The reader of format 1, which version 0.1.0 wrote through Orbax. The format is frozen.

Each part is a TensorStore database of Zarr arrays "0", "1", ...: the blocks that the manifest lists
for it. Orbax also merged that database into the part's top level, but not if the path had brackets
in it, so we read the original.
"""

import contextlib
import os
import re
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxoffload import _host
from jaxoffload.checkpoint.files import File, as_bytes
from jaxoffload.checkpoint.reader import Checkpoint, Json, as_box, damage
from jaxoffload.state import boxes
from jaxoffload.state.boxes import Box

DATABASE = "ocdbt.process_0"
# Every file and folder that a save could leave, also when it was killed, by its relative path.
WRITTEN = re.compile(
    r"part-[0-9]+-[0-9]{5,}(\.orbax-checkpoint-tmp(-[0-9]+)?)?(/ocdbt\.process_0)?"
    r"(/(_METADATA|_CHECKPOINT_METADATA|_sharding|commit_success\.txt|manifest\.ocdbt"
    r"|d|d/[0-9a-f]{32}|array_metadatas|array_metadatas/process_[0-9]+)(\.__lock)?)?"
)


class Block(NamedTuple):
    """A box of one array, which can be read only as a whole."""

    part: str
    key: int
    box: Box
    crc32: int


class Format1(Checkpoint):
    """A checkpoint in format 1. It keeps the blocks of the last read, for the next."""

    def __init__(self, path: Path, manifest: Json, uncached: bool) -> None:
        super().__init__(path, manifest, uncached)
        self._parts = list(manifest["parts"])
        self._blocks: dict[str, list[Block]] = {name: [] for name in self.types}
        for part, blocks in manifest["parts"].items():
            for key, (name, box, crc32) in enumerate(blocks):
                self._blocks[name].append(Block(part, key, as_box(box), crc32))
        self._recent: dict[Block, np.ndarray] = {}
        self._reading = threading.Lock()  # Or each thread would read the same large block.

    def has_all_files(self) -> bool:
        return all(
            (self.path / part / DATABASE / "manifest.ocdbt").is_file() for part in self._parts
        )

    def hold(self, names: Iterable[str]) -> None:
        """TensorStore opens files as it goes."""

    def verify(self, wanted: Mapping[str, Sequence[Box]], alone: bool = True) -> None:
        for name, held in wanted.items():
            for block in self._blocks[name]:
                if any(boxes.overlap(block.box, box) is not None for box in held):
                    self._read(name, block)

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        with self._reading:
            self._read_into(name, box, out)

    def _read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        overlaps = {
            block: common
            for block in self._blocks[name]
            if (common := boxes.overlap(block.box, box)) is not None
        }
        self._recent = recent = {b: values for b, values in self._recent.items() if b in overlaps}
        for block, common in overlaps.items():
            values = recent[block] if block in recent else self._read(name, block)
            source = values[boxes.index(common, block.box)]
            np.copyto(out[boxes.index(common, box)], source, "unsafe")
            if common != block.box:
                self._recent = recent = recent | {block: values}

    def release(self) -> None:
        self._recent = {}

    def _read(self, name: str, block: Block) -> np.ndarray:
        import tensorstore  # Only those who have an old checkpoint pay for the import.

        _host.return_freed_memory()
        part = self.path / block.part
        try:
            with _plain_path(part / DATABASE) as path:
                base = {"driver": "file", "path": f"{path}/"}
                store = {"driver": "ocdbt", "base": base, "path": f"{block.key}/"}
                array = tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result()
                values = np.asarray(array.read().result())
        except (ValueError, OSError) as error:
            reason = str(error).partition(" [source locations")[0]
            raise damage(part, f", which holds {name}, is damaged or missing: {reason}") from None
        if self.uncached:
            for path in (part / DATABASE / "d").iterdir():
                File(path, "rb", uncached=True).evict()
        expected = boxes.extent(block.box), self.types[name].dtype, block.crc32
        if (values.shape, values.dtype, zlib.crc32(as_bytes(values))) != expected:
            raise damage(part, f" is damaged: {name} fails its checksum")
        return values


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Another path to the folder. TensorStore takes no backslash, and no name that is not UTF-8."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        alias = Path(f"/proc/self/fd/{descriptor}")
        yield alias if alias.exists() else folder.resolve()
    finally:
        os.close(descriptor)
