"""The weights that the device computes with: their buffers on the host, and their way up."""

import functools
from dataclasses import dataclass

import jax
import numpy as np

from jaxoffload import _host
from jaxoffload.device.callback import upload_pieces
from jaxoffload.device.program import Program
from jaxoffload.device.route import Staged, spread
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.spec.leaves import Leaf
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.stores import Tier

TRIM_FROM_PARAMETERS = 1 << 22


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Trained weights in the compute dtype. Each writing of the buffers makes a new snapshot."""

    buffers: list[Staged]
    looks_ahead: bool = False

    @property
    def arrays(self) -> list[HostArray]:
        return [staged.host for staged in self.buffers]


class DeviceWeights:
    """Holds one snapshot at a time on the device, beside the frozen leaves."""

    def __init__(self, blueprint: Blueprint, program: Program) -> None:
        self._blueprint, self.program, model = blueprint, program, blueprint.model
        # The CPU backend takes every step's weights and gradients from malloc.
        self._trims = model.platform == "cpu" and model.parameters >= TRIM_FROM_PARAMETERS
        self._spare: list[Staged] = []
        self.forget()

    def stage(self) -> None:
        """Allocates the buffers, in the route's memory where the device reads them from there."""
        blueprint, route = self._blueprint, self.program.route
        stage = functools.partial(blueprint.stage, route)
        self.buffers = [
            stage(blueprint.weight_types, Tier.WEIGHTS) for _ in range(blueprint.copies)
        ]
        frozen = zip(blueprint.model.frozen, blueprint.frozen_types, strict=True)
        self.frozen = [blueprint.stage_frozen(route, leaf, plane) for leaf, plane in frozen]

    def spare(self) -> list[Staged]:
        """One more copy, for `evaluate`. One on the disk is kept, since it takes no RAM."""
        blueprint, route = self._blueprint, self.program.route
        copy = self._spare or blueprint.stage(route, blueprint.weight_types, Tier.WEIGHTS)
        self._spare = copy if blueprint.spills_staged else []
        return copy

    def close(self) -> None:
        self._spare = []
        self.forget()

    def forget(self) -> None:
        self._shown: dict[Snapshot, list[jax.Array]] = {}
        self._frozen: dict[tuple[int, bool], jax.Array] = {}  # By position and exactness.

    def upload(self, snapshot: Snapshot, exact: frozenset[int]) -> list[jax.Array]:
        """The program's weights. Unless they are streamed, the snapshot is free again on return."""
        leaves = self.program.model.frozen
        keys = [(leaf.position, leaf.position in exact) for leaf in leaves]
        self._frozen = {
            key: self._frozen[key] if key in self._frozen else self._upload_frozen(leaf, x, exact)
            for key, leaf, x in zip(keys, leaves, self.frozen, strict=True)
        }
        if snapshot not in self._shown:
            self._shown.clear()  # The old and the new may not fit together.
        if self._trims:
            _host.return_freed_memory()
        if not self._shown:
            self._shown[snapshot] = self._upload_trained(snapshot.buffers)
        return self._shown[snapshot] + [*self._frozen.values()]

    def _upload_trained(self, buffers: list[Staged]) -> list[jax.Array]:
        if self.program.options.stream_params:
            return [staged.handle for staged in buffers]
        return jax.block_until_ready(self.program.route.upload(buffers))

    def _upload_frozen(self, leaf: Leaf, staged: Staged, exact: frozenset[int]) -> jax.Array:
        if leaf.is_streamed:
            return staged.handle
        dtype = self.program.device_type(leaf, exact).dtype
        pieces = [np.asarray(piece, dtype) for piece in staged.host.pieces]
        return spread(upload_pieces(pieces, leaf.partition), leaf.partition).block_until_ready()
