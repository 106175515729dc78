"""Restoring, onto any partition. Each process reads only the parts that overlap its share."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxoffload._cluster import Cluster
from jaxoffload.checkpoint import folders, manifest, parts
from jaxoffload.checkpoint.manifest import Block, CheckpointError
from jaxoffload.state import boxes
from jaxoffload.state.host_array import HostArray

Named = Mapping[str, HostArray]


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata, self._types, self._parts = manifest.read(path)

    def require_match(
        self, arrays: Named, complete: tuple[str, ...], convertible: tuple[str, ...]
    ) -> None:
        """Stored names that start with one of `complete` must all be asked for. Floats whose names
        start with one of `convertible` may change precision."""
        problems = [
            f"it has {name}, which this Trainer lacks"
            for name in self._types
            if name.startswith(complete) and name not in arrays
        ]
        for name, array in arrays.items():
            if (stored := self._types.get(name)) is None:
                problems.append(f"it lacks {name}")
                continue
            shape, dtype = tuple(stored["shape"]), jnp.dtype(stored["dtype"])
            are_floats = all(jnp.issubdtype(d, jnp.floating) for d in (dtype, array.dtype))
            converts = dtype == array.dtype or (are_floats and name.startswith(convertible))
            if shape != array.shape or not converts:
                problems.append(
                    f"{name} is {dtype}{shape} there, but {array.dtype}{array.shape} here"
                )
        if problems:
            more = f"; and {len(problems) - 4} more" * (len(problems) > 4)
            problems.sort(key=lambda problem: "opt_state" in problem)  # Those follow from others.
            raise CheckpointError(f"{self.path} does not match: {'; '.join(problems[:4])}{more}")

    def verify(self, arrays: Named) -> None:
        for _ in self._copies(arrays):
            pass

    def load(self, arrays: Named) -> None:
        for target, source in self._copies(arrays):
            np.copyto(target, source, casting="unsafe")

    def _copies(self, arrays: Named) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        regions = {name: list(array.regions()) for name, array in arrays.items()}
        for name, blocks in self._parts.items():
            overlaps = [
                (i, view[boxes.index(common, region)], boxes.index(common, block.box))
                for i, block in enumerate(blocks)
                for region, view in regions.get(block.array, ())
                if (common := boxes.overlap(block.box, region)) is not None
            ]
            if overlaps:
                values = self._read_checked(self.path / name, blocks)
                yield from ((target, values[i][index]) for i, target, index in overlaps)

    def _read_checked(self, path: Path, blocks: list[Block]) -> list[np.ndarray]:
        try:
            values = parts.read(path, len(blocks))
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            reason = str(error).partition(" [")[0]
            raise CheckpointError(
                f"{path}, which holds {blocks[0].array}, is damaged or missing: {reason}"
            ) from error
        for block, found in zip(blocks, values, strict=True):
            expected = boxes.extent(block.box), self._types[block.array]["dtype"], block.crc32
            if (found.shape, found.dtype.name, manifest.checksum(found)) != expected:
                raise CheckpointError(f"{path} is damaged: {block.array} fails its checksum")
        return values


def open_newest(directory: str | os.PathLike[str], cluster: Cluster) -> Checkpoint:
    root = folders.local_path(directory)

    def newest() -> str:
        if (root / manifest.FILE_NAME).exists() or folders.COMPLETE.fullmatch(root.name):
            if root.exists():
                return str(root)
        elif found := folders.complete(root):
            return str(found[-1])
        raise FileNotFoundError(f"there is no complete checkpoint in {root}")

    return Checkpoint(Path(cluster.together(newest)[0]))
