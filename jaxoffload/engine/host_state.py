"""All that outlasts a step: the master weights, the frozen leaves and the optimizer's state."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxoffload import _host, _trees
from jaxoffload._cluster import Cluster
from jaxoffload._types import PyTree
from jaxoffload.device.route import Staged
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.engine.optimizers import FusedOptimizer, JittedOptimizer, StateGroup
from jaxoffload.engine.weights import DeviceWeights, Snapshot
from jaxoffload.fusion.analysis import find_hyperparams
from jaxoffload.fusion.fused import Fused
from jaxoffload.kernel import chunks
from jaxoffload.spec.leaves import Leaf
from jaxoffload.state.arrays import HostArray, LocalArray, Reader, collect, reader
from jaxoffload.state.codecs import Encoded
from jaxoffload.state.stores import Lease, PlaneType, Tier, Use


class HostState:
    """The pipeline owns it, and lends it to the main thread only while no update is pending."""

    def __init__(
        self, blueprint: Blueprint, weights: DeviceWeights, cluster: Cluster, cores: CoreTeams
    ) -> None:
        """Allocates, without touching the memory."""
        self.model, self.types, self.store = blueprint.model, blueprint.state_types, blueprint.store
        self._frozen, self._cores, self._cluster = [x.host for x in weights.frozen], cores, cluster
        self.master, self._moments = list[Encoded](), list[list[StateGroup]]()
        leaves = zip(self.model.trained, blueprint.encodings, weights.buffers[0], strict=True)
        for leaf, own, staged in leaves:

            def allocate(
                dtypes: Sequence[np.dtype], tier: Tier, leaf: Leaf = leaf
            ) -> list[HostArray]:
                return self.store.allocate([PlaneType(leaf.partition, x) for x in dtypes], tier)

            planes = allocate(own.stored_master_planes, own.master_tier)
            self.master.append(Encoded(own.master, [staged.host] * own.shares_weights + planes))
            self._moments.append(
                [
                    StateGroup(i, Encoded(c, allocate(c.planes, Tier.MOMENTS)))
                    for i, c in own.moments
                ]
            )

        self.optimizer: FusedOptimizer | JittedOptimizer
        if isinstance(analysis := blueprint.analysis, Fused):
            self.optimizer = FusedOptimizer(
                analysis, self.model, self.master, self._moments, self.store, cores
            )
        else:
            master = [leaf.planes[0] for leaf in self.master]
            self.optimizer = JittedOptimizer(blueprint.optimizer, self.types, self.model, master)

    def initialize(self, params: Sequence[Any], opt_state: Sequence[Any] | None) -> None:
        """The weights come first, so that a lazy leaf can use the memory of the moments."""
        self._cores.touch(plane for leaf in self.master for plane in leaf.planes)
        self._load(params)
        groups = itertools.chain(*self._moments)
        self._cores.touch(plane for group in groups for plane in group.encoded.planes)
        if opt_state is None:
            self.optimizer.initialize()
            return
        for indices, encoded in self.optimizer.groups:
            self.fill(encoded, [reader(opt_state[index]) for index in indices])

    @property
    def params(self) -> list[LocalArray]:
        """In the order of `model.arrays`."""
        return [leaf.fields[0] for leaf in self.master] + [*self._frozen]

    @property
    def _opt_state(self) -> list[LocalArray]:
        """The leaves of Optax's state."""
        fields = {
            index: field
            for indices, encoded in self.optimizer.groups
            for index, field in zip(indices, encoded.fields, strict=True)
        }
        return [fields[index] for index in range(len(fields))]

    def read_params(self) -> PyTree:
        types = (leaf.type for leaf in self.model.arrays)
        return self.model.tree(map(_trees.from_numpy, map(collect, self.params), types))

    def read_opt_state(self) -> PyTree:
        return _trees.tree_from_numpy(map(collect, self._opt_state), self.types)

    def set_params(self, values: Sequence[Any]) -> None:
        self._load(values[: len(self.model.own)])

    def _load(self, values: Sequence[Any]) -> None:
        for array, value in zip(self.params, values, strict=False):
            array.load(value)
        _host.return_freed_memory()

    def find_hyperparams(self, values: Mapping[str, Any]) -> list[tuple[LocalArray, np.ndarray]]:
        """Checks the values, and pairs each with every leaf of the state that it belongs in."""
        state, changes = self._opt_state, []
        for name, indices in find_hyperparams(self.types, list(values)).items():
            value = np.asarray(values[name])
            for leaf in (state[index] for index in indices):
                is_float = jax.dtypes.issubdtype(value.dtype, np.floating)
                if not (is_float or value.dtype.kind in "iub") or value.shape != leaf.shape:
                    kind = f"an array of shape {leaf.shape}" if leaf.shape else "a number"
                    raise TypeError(f"{name} must be {kind}, not {values[name]!r}")
                if np.isnan(value).any():
                    raise ValueError(f"{name} must not be NaN")
                if leaf.dtype.kind in "iub" and (value.astype(leaf.dtype) != value).any():
                    raise ValueError(f"{name} is kept as {leaf.dtype}, which cannot hold {value}")
                changes.append((leaf, value))
        return changes

    def fill(self, encoded: Encoded, readers: Sequence[Reader]) -> None:
        together = self._cluster.together
        together(lambda: encoded.fill(readers, total=lambda share: sum(together(share))))

    def publish(self, buffers: list[Staged]) -> Snapshot:
        """Rounds the master weights into `buffers`, unless those are a part of them."""

        def narrow(leases: list[Lease]) -> None:
            chunks.cast([x.arrays[0] for x in leases], [x.arrays[1] for x in leases])

        pairs = ((leaf.planes[0], x.host) for leaf, x in zip(self.master, buffers, strict=True))
        apart = {
            i: [Use(master, writes=False), Use(weights, reads=False)]
            for i, (master, weights) in enumerate(pairs)
            if master is not weights
        }
        self.store.sweep(apart, narrow)
        return Snapshot(buffers)
