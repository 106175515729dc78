"""One part of a checkpoint: a few blocks, small enough for Orbax to copy as it likes."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoffload import _machine
from jaxoffload.checkpoint import folders


def write(path: Path, blocks: Sequence[np.ndarray]) -> None:
    _checkpointer().save(path, {str(i): block for i, block in enumerate(blocks)})
    for written in [*path.rglob("*"), path]:
        folders.flush(written)
    _machine.return_freed_memory()


def read(path: Path, count: int) -> list[np.ndarray]:
    import orbax.checkpoint as ocp

    _machine.return_freed_memory()
    wanted = {str(i): ocp.RestoreArgs(restore_type=np.ndarray) for i in range(count)}
    blocks = _checkpointer().restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))
    return [np.asarray(blocks[key]) for key in wanted]


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Takes a second, which only those who save should pay.

    # Each process writes parts of its own, so Orbax has no one to wait for.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"jaxoffload{me}"
    )
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
