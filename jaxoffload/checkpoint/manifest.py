"""The file that says what a checkpoint holds, and in which format."""

import json
import math
import zlib
from pathlib import Path

from jaxoffload.checkpoint.files import flush
from jaxoffload.checkpoint.format1 import Format1
from jaxoffload.checkpoint.format2 import Format2
from jaxoffload.checkpoint.reader import MANIFEST, Checkpoint, CheckpointError, Json

FORMAT_VERSION = 2
FORMATS: dict[int, type[Checkpoint]] = {1: Format1, 2: Format2}
KEYS = {"format_version", "crc32", "contents"}  # In every format, so they mark a folder as ours.


class NewerFormatError(CheckpointError):
    """The checkpoint may well be whole, but this release cannot tell."""


def write(folder: Path, contents: Json) -> None:
    contents = _spell_floats(contents)
    document = {"format_version": FORMAT_VERSION, "crc32": _crc32(contents), "contents": contents}
    with (folder / MANIFEST).open("xb") as file:
        file.write(json.dumps(document).encode())
    flush(folder / MANIFEST)


def read(folder: Path, uncached: bool = False) -> Checkpoint:
    """Opens the checkpoint in `folder`."""
    path = folder / MANIFEST
    try:
        document = json.loads(text := path.read_bytes())
        version = document["format_version"]
        if version not in FORMATS:
            raise NewerFormatError(
                f"{path} has format version {version}, but this jaxoffload reads versions 1 to "
                f"{FORMAT_VERSION}. A newer release may have written it."
            )
        if document["crc32"] != _crc32(document["contents"]):
            raise CheckpointError(f"{path} is damaged: its checksum does not match")
        del document
        contents = json.loads(text, object_hook=_parse_float)["contents"]
        return FORMATS[version](folder, contents, uncached)
    except CheckpointError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or missing: {error}") from None


def is_in(folder: Path) -> bool:
    """Whether the folder has a manifest that some release of jaxoffload wrote."""
    path = folder / MANIFEST
    try:
        return path.is_file() and json.loads(path.read_bytes()).keys() >= KEYS
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _crc32(contents: Json) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def _spell_floats(value: Json) -> Json:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _spell_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spell_floats, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def _parse_float(value: dict[str, Json]) -> Json:
    return float(value["$float"]) if "$float" in value else value
