"""One part of a checkpoint: a few blocks, small enough for Orbax to copy as it likes.

Importing Orbax takes a second, which only those who save or restore should pay.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxoffload import _machine
from jaxoffload.checkpoint import folders


def write(path: Path, blocks: Sequence[np.ndarray]) -> None:
    from jaxoffload.checkpoint import local_orbax

    local_orbax.save(path, {str(i): block for i, block in enumerate(blocks)})
    for written in [*path.rglob("*"), path]:
        folders.flush(written)
    _machine.return_freed_memory()


def read(path: Path, count: int) -> list[np.ndarray]:
    from jaxoffload.checkpoint import local_orbax

    _machine.return_freed_memory()
    blocks = local_orbax.restore(path, keys := list(map(str, range(count))))
    return [np.asarray(blocks[key]) for key in keys]
