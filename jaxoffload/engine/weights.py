"""The weights that the device computes with."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxoffload import _machine
from jaxoffload.device.callback import upload_pieces
from jaxoffload.device.program import Program
from jaxoffload.device.route import Route, Staged
from jaxoffload.kernel import chunks
from jaxoffload.model.leaves import Leaf, Model
from jaxoffload.state.host_array import HostArray, pieces_of
from jaxoffload.state.layout import Layout

TRIM_FROM_PARAMETERS = 1 << 22


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Trained weights in the compute dtype. Each writing of the buffers makes a new snapshot."""

    buffers: list[Staged]
    looks_ahead: bool = False

    @property
    def arrays(self) -> list[HostArray]:
        return [staged.host for staged in self.buffers]

    @classmethod
    def of(cls, master: list[HostArray], buffers: list[Staged]) -> "Snapshot":
        snapshot = cls(buffers)
        chunks.cast(pieces_of(master), pieces_of(snapshot.arrays))
        return snapshot


def stage_trained(model: Model, route: Route, dtype: Any) -> list[Staged]:
    return [route.stage(leaf.layout, dtype) for leaf in model.trained]


class DeviceWeights:
    """Holds one snapshot at a time on the device, beside the frozen leaves."""

    def __init__(self, program: Program, frozen: list[Staged]) -> None:
        self.program, self.frozen = program, frozen
        # The CPU backend takes every step's weights and gradients from malloc.
        count = sum(leaf.layout.size for leaf in program.model.trained)
        self._trims = program.model.platform == "cpu" and count >= TRIM_FROM_PARAMETERS
        self.forget()

    def forget(self) -> None:
        self._shown: Snapshot | None = None
        self._trained: list[jax.Array] = []
        self._frozen: list[jax.Array] | None = None

    def of(self, snapshot: Snapshot) -> list[jax.Array]:
        """The program's weights. Unless they are streamed, the snapshot is free again on return."""
        model = self.program.model
        if self._frozen is None:
            self._frozen = list(map(self._upload_frozen, model.frozen, self.frozen))
        if snapshot is not self._shown:
            self._shown, self._trained = None, []  # There may be no room for old and new together.
        if self._trims:
            _machine.return_freed_memory()
        if self._shown is None:
            uploads = list(map(self._upload, model.trained, snapshot.buffers))
            self._shown, self._trained = snapshot, jax.block_until_ready(uploads)
        return self._trained + self._frozen

    def _upload(self, leaf: Leaf, staged: Staged) -> Any:
        if leaf.is_streamed:
            return staged.pinned
        return _spread(self.program.route.upload(staged, leaf.layout), leaf.layout)

    def _upload_frozen(self, leaf: Leaf, staged: Staged) -> Any:
        if leaf.is_streamed:
            return staged.pinned
        dtype = self.program.device_type(leaf).dtype
        pieces = [np.asarray(piece, dtype) for piece in staged.host.pieces]
        return _spread(upload_pieces(pieces, leaf.layout), leaf.layout).block_until_ready()


def _spread(pieces: jax.Array, layout: Layout) -> jax.Array:
    """Each device has uploaded only its own piece, and gets the rest from the others."""
    return pieces if layout.mesh.size == 1 else _all_gather(layout)(pieces).block_until_ready()


@functools.lru_cache(maxsize=1024)
def _all_gather(layout: Layout) -> Any:
    return jax.jit(layout.gather, out_shardings=layout.device_sharding)
