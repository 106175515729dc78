"""Saving. Each process writes its own share, and the first one commits the whole."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxoffload._cluster import Cluster, PeerError
from jaxoffload.checkpoint import folders, manifest, parts
from jaxoffload.checkpoint.manifest import Block, Manifest
from jaxoffload.state import boxes
from jaxoffload.state.host_array import HostArray

# Orbax holds a few copies of a part, so a part is a small fraction of the state, within reason.
PARTS_WANTED = 128
PART_BYTES = (8 << 20, 256 << 20)


def save(
    directory: str | os.PathLike[str],
    arrays: Mapping[str, HostArray],
    metadata: dict[str, Any],
    keep: int,
    cluster: Cluster,
) -> Path:
    root, is_first = folders.local_path(directory), cluster.rank == 0
    partial = root / cluster.together(lambda: folders.begin(root).name if is_first else "")[0]

    def commit(shares: list[dict[str, list[Block]]]) -> None:
        types = {name: {"shape": a.shape, "dtype": a.dtype.name} for name, a in arrays.items()}
        contents = {name: blocks for share in shares for name, blocks in share.items()}
        manifest.write(partial, Manifest(metadata, types, contents))
        folders.flush(partial / manifest.FILE_NAME)
        folders.commit(partial, keep)

    try:
        shares = cluster.together(lambda: _write_share(partial, arrays, cluster.rank))
        cluster.together(lambda: commit(shares) if is_first else None)
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)  # A full disk gets its space back.
        if isinstance(error, PeerError):
            raise
        raise OSError(f"cannot save to {root}; earlier checkpoints are whole: {error}") from error
    return partial.with_suffix("")


def _write_share(
    folder: Path, arrays: Mapping[str, HostArray], rank: int
) -> dict[str, list[Block]]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not on a file system that all processes share")
    own = {name: array for name, array in arrays.items() if array.is_partitioned or rank == 0}
    share = {}
    for number, part in enumerate(_cut_into_parts(own)):
        name = f"part-{rank}-{number:05d}"
        parts.write(folder / name, [values for _, values in part])
        share[name] = [block for block, _ in part]
    return share


def _cut_into_parts(arrays: Mapping[str, HostArray]) -> Iterator[list[tuple[Block, np.ndarray]]]:
    total = sum(piece.nbytes for array in arrays.values() for piece in array.pieces)
    limit = int(np.clip(total // PARTS_WANTED, *PART_BYTES))
    part: list[tuple[Block, np.ndarray]] = []
    size = 0
    for name, array in arrays.items():
        for region, view in array.regions():
            for box in boxes.split(region, limit // array.dtype.itemsize):
                values = view[boxes.index(box, within=region)]
                if size + values.nbytes > limit:
                    yield part
                    part, size = [], 0
                part.append((Block(name, box, manifest.checksum(values)), values))
                size += values.nbytes
    if part:
        yield part
