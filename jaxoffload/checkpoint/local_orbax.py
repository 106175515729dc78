"""Orbax, set up for arrays that this process alone has."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """Orbax takes NumPy arrays for replicas, and would write them on process 0 only."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        # If one fails, the rest must end too, or they would write into the retry's folder.
        for error in await asyncio.gather(*map(self._write, values, infos), return_exceptions=True):
            if error is not None:
                raise error
        return []

    async def _write(self, value: np.ndarray, info: Any) -> None:
        spec = ocp.type_handlers.get_json_tspec_write(
            info, info.is_ocdbt_checkpoint, value.shape, value.shape, value.dtype, process_index=0
        )
        stored = await tensorstore.open(
            spec, create=True, open=True, dtype=value.dtype, context=info.ts_context
        )
        await stored.write(value, can_reference_source_data_indefinitely=True)


def save(path: Any, arrays: dict[str, np.ndarray]) -> None:
    _checkpointer().save(path, arrays)


def restore(path: Any, keys: Sequence[str]) -> dict[str, np.ndarray]:
    wanted = {key: ocp.RestoreArgs(restore_type=np.ndarray) for key in keys}
    return _checkpointer().restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))


@functools.cache
def _checkpointer() -> Any:
    # Each process writes parts of its own, so Orbax has no one to wait for.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"jaxoffload{me}"
    )
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # Unused, but it warns without.
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
