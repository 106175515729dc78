"""The file that says what a checkpoint holds, and where."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxoffload.state.boxes import Box

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not belong to this model."""


class Block(NamedTuple):
    array: str
    box: Box
    crc32: int


class Manifest(NamedTuple):
    metadata: dict[str, Any]
    arrays: dict[str, dict[str, Any]]  # Shape and dtype, by name.
    parts: dict[str, list[Block]]  # By folder, each an Orbax checkpoint of its blocks in order.


def checksum(block: np.ndarray) -> int:
    return zlib.crc32(block.reshape(-1).view(np.uint8).data)


def write(folder: Path, manifest: Manifest) -> None:
    contents = manifest._asdict()
    document = {"format_version": FORMAT_VERSION, "crc32": _crc32(contents), "contents": contents}
    (folder / FILE_NAME).write_text(json.dumps(document))


def read(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        is_intact = version != FORMAT_VERSION or document["crc32"] == _crc32(document["contents"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged or missing: {error!r}") from error
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, but this jaxoffload reads version "
            f"{FORMAT_VERSION}. A newer release may have written it."
        )
    if not is_intact:
        raise CheckpointError(f"{path} is damaged: its checksum does not match")

    contents = document["contents"]
    parts = {
        name: [Block(array, tuple(map(tuple, box)), crc32) for array, box, crc32 in blocks]
        for name, blocks in contents["parts"].items()
    }
    return Manifest(contents["metadata"], contents["arrays"], parts)


def _crc32(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())
