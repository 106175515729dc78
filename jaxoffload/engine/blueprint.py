"""What a Trainer will be made of, decided from shapes alone. `plan` reads the same decisions."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload import _trees
from jaxoffload._types import Optimizer, PyTree
from jaxoffload.device.callback import CallbackRoute
from jaxoffload.device.direct import DirectRoute
from jaxoffload.device.pinned import PinnedRoute
from jaxoffload.device.route import Rings, Route, Staged
from jaxoffload.fusion.analysis import Unfused, analyze
from jaxoffload.fusion.fused import Fused, FusedLeaf
from jaxoffload.kernel import link
from jaxoffload.kernel.chunks import CHUNK_ELEMENTS
from jaxoffload.spec.leaves import Leaf, ModelTree
from jaxoffload.spec.options import Options
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.codecs import Codec, PackedMaster, PackedMoments, Plain
from jaxoffload.state.disk import DiskStore
from jaxoffload.state.in_files import FilePlanes
from jaxoffload.state.stores import PlaneType, Store, Tier, piece_bytes

ROUTES: dict[str, type[Route]] = {x.name: x for x in (PinnedRoute, DirectRoute, CallbackRoute)}
# The most of `host_memory` that goes to a sweep's buffers and, on the CPU backend, to a ring.
SWEEP_SHARE, CPU_RING_SHARE = 16, 64


class Encoding(NamedTuple):
    """The codec of a leaf's master weights, and those of its moments with their state leaves."""

    master: Codec = Plain(np.float32)
    moments: Sequence[tuple[Sequence[int], Codec]] = ()
    shares_weights: bool = False  # The master's first plane is the buffer that goes to the device.

    @property
    def master_tier(self) -> Tier:
        return Tier.MASTER if self.moments else Tier.STILL

    @property
    def stored_master_planes(self) -> Sequence[np.dtype]:
        return self.master.planes[self.shares_weights :]


class Blueprint:
    """Lists every model-sized array, so that one list serves both to count and to allocate.

    Attributes:
        analysis: How the kernel runs the optimizer, or why it cannot.
        encodings: For each trained leaf.
        state_types: Optax's state, as it reads from those encodings.
        copies: Of the weights and of the gradients. With a delay, device and host each have theirs.
        weight_types: One copy of the device's weights, or of their gradients.
        stages_sums: Whether the device copies straight into the sums of the gradients.
        spills_staged: Whether the weights and the sums may go to the disk too.
        reads_files: Whether borrowed weights may stay in their files.
    """

    def __init__(
        self,
        params: PyTree,
        optimizer: Optimizer,
        options: Options,
        like: "Blueprint | None" = None,
    ) -> None:
        """`like` has the same optimizer and trained leaves, and saves tracing them again."""
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"optimizer must be an Optax transformation, like cpu_adam(1e-3), not {optimizer!r}"
            )
        self.optimizer, self.options = optimizer, options
        self.model = model = ModelTree(params, options)
        self.analysis: Fused | Unfused = (
            like.analysis if like else analyze(optimizer, model.master_types())
        )
        self.is_fused = isinstance(self.analysis, Fused)
        if isinstance(self.analysis, Fused):
            self.encodings, self.state_types = _choose_encodings(self.analysis, options)
        elif options.state_dtype is None and options.state_dir is None:
            self.encodings = [Encoding()] * len(model.trained)
            self.state_types = self.analysis.state_types
        else:
            name = "state_dir" if options.state_dtype is None else "state_dtype"
            raise ValueError(
                f"{name} needs one of jaxoffload's own optimizers, fused, but "
                f"{self.analysis.reason}"
            )
        self.copies = 2 if options.delay else 1
        self.weight_types = [PlaneType(x.partition, options.compute_dtype) for x in model.trained]
        self.frozen_types = [
            PlaneType(leaf.partition, _trees.stored_type(leaf.type).dtype) for leaf in model.frozen
        ]
        self.route_type = route = ROUTES[options.transfer]
        self.stages_sums = route.sums_gradients and options.accumulate == 1
        self.spills_staged = route.adopts_memory and bool(options.state_dir and options.host_memory)
        has_files = any(leaf.in_files for leaf in model.frozen)
        self.reads_files = route.adopts_memory and has_files and bool(options.host_memory)
        self.store, self._file_planes = self._choose_store(), FilePlanes()

    @property
    def processes(self) -> int:
        mesh = self.model.mesh
        if isinstance(mesh, jax.sharding.AbstractMesh):
            return 1
        return mesh.size // len(mesh.local_devices)

    def new_route(self) -> Route:
        return self.route_type.of(self.model, self.options.compute_dtype)

    def stage(self, route: Route, types: Sequence[PlaneType], tier: Tier) -> list[Staged]:
        """Planes that the device copies from or to: the store's if they may spill."""
        if tier in self.spillable:
            return list(map(route.adopt, self.store.allocate(types, tier)))
        return [route.stage(*plane) for plane in types]

    def stage_frozen(self, route: Route, leaf: Leaf, plane: PlaneType) -> Staged:
        if not leaf.is_streamed:
            return Staged(HostArray.zeros(*plane))
        if leaf.in_files and self.reads_files:
            return route.adopt(self._file_planes.allocate(plane, leaf.in_files))
        return self.stage(route, [plane], Tier.FROZEN)[0]

    def allot(
        self,
        room: Mapping[Tier, int],
        unpinned: Callable[[HostArray], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """As `Store.allot`, for all that is `spillable`."""
        self.store.allot(room, unpinned)
        self._file_planes.allot(room.get(Tier.IN_FILES, 0), unpinned)

    @property
    def sum_types(self) -> list[list[PlaneType]]:
        """Each sum of a window's gradients. One that the route writes has a twin under a delay."""
        is_the_routes = self.route_type.sums_gradients
        if self.options.accumulate == 1:
            return [self.weight_types] * self.copies if is_the_routes else []
        is_narrow = is_the_routes and self.options.state_dtype == jnp.int8
        dtype = np.dtype(jnp.bfloat16 if is_narrow else np.float32)
        planes = [PlaneType(leaf.partition, dtype) for leaf in self.model.trained]
        return [planes] * (self.copies if is_the_routes else 1)

    @property
    def streamed_frozen_types(self) -> list[PlaneType]:
        frozen = zip(self.model.frozen, self.frozen_types, strict=True)
        return [plane for leaf, plane in frozen if leaf.is_streamed]

    @property
    def staged_types(self) -> list[PlaneType]:
        """What the route holds at its peak, in the order of allocation, but for its rings."""
        weights = self.copies * self.weight_types
        gradients = weights if self.stages_sums or not self.route_type.sums_gradients else []
        return weights + self.streamed_frozen_types + gradients

    @functools.cached_property
    def stored_types(self) -> dict[Tier, list[PlaneType]]:
        """The planes of the master weights and of the moments, in the order of the leaves."""
        types: dict[Tier, list[PlaneType]] = {Tier.STILL: [], Tier.MOMENTS: [], Tier.MASTER: []}
        for leaf, own in zip(self.model.trained, self.encodings, strict=True):
            moments = [dtype for _, codec in own.moments for dtype in codec.planes]
            types[own.master_tier] += [
                PlaneType(leaf.partition, x) for x in own.stored_master_planes
            ]
            types[Tier.MOMENTS] += [PlaneType(leaf.partition, dtype) for dtype in moments]
        return types

    @functools.cached_property
    def spillable(self) -> dict[Tier, list[PlaneType]]:
        """What may lie on the disk, coldest first."""
        frozen: dict[Tier, list[PlaneType]] = {Tier.IN_FILES: [], Tier.FROZEN: []}
        for leaf, plane in zip(self.model.frozen, self.frozen_types, strict=True):
            if leaf.is_streamed:
                tier = Tier.IN_FILES if leaf.in_files and self.reads_files else Tier.FROZEN
                frozen[tier].append(plane)
        types = {Tier.IN_FILES: frozen[Tier.IN_FILES]} if self.reads_files else {}
        if self.options.state_dir:
            types |= self.stored_types
        if self.spills_staged:
            types[Tier.GRADIENTS] = [plane for planes in self.sum_types for plane in planes]
            types[Tier.FROZEN] = frozen[Tier.FROZEN]
            types[Tier.WEIGHTS] = self.copies * self.weight_types
        return types

    @property
    def links_to_disk(self) -> bool:
        return self.spills_staged or self.reads_files

    @property
    def rings(self) -> Rings:
        trained = sum(piece_bytes(self.weight_types))
        streamed = trained + sum(piece_bytes(self.streamed_frozen_types))
        most = None
        if self.model.platform == "cpu" and self.links_to_disk:  # Nothing overlaps there anyway.
            most = self.options.host_memory // (CPU_RING_SHARE * self.model.mesh.size)
        return self.route_type.rings(trained, streamed if self.options.stream_params else 0, most)

    @property
    def link_buffer_bytes(self) -> int:
        """Through which each device's link reads and writes the disk."""
        return link.disk_buffer_bytes(max(self.rings)) if self.links_to_disk else 0

    @property
    def handover_bytes(self) -> int:
        """In which each link takes new weights from an update, so as not to read them again."""
        is_used = self.spills_staged and self.options.stream_params
        return link.handover_bytes(self.rings.up) if is_used else 0

    def sweep_buffer_bytes(self, store: Store) -> int:
        def stored(own: Encoding) -> int:
            moments = [dtype for _, codec in own.moments for dtype in codec.planes]
            return sum(dtype.itemsize for dtype in (*own.stored_master_planes, *moments))

        widest = max(map(stored, self.encodings))
        if self.spills_staged:
            widest += self.sum_types[0][0].dtype.itemsize + self.options.compute_dtype.itemsize
        return store.buffer_bytes(self.model.parameters, widest)

    def _choose_store(self) -> Store:
        if not self.options.state_dir:
            return Store()
        store, budget = DiskStore(self.options.state_dir), self.options.host_memory
        while budget and self.sweep_buffer_bytes(store) > budget // SWEEP_SHARE:
            if store.batch_elements <= CHUNK_ELEMENTS:
                break
            store.batch_elements //= 2
        return store


def _choose_encodings(fused: Fused, options: Options) -> tuple[list[Encoding], PyTree]:
    """Interprets `state_dtype`. Also returns the types with which the state then reads."""
    names = list(_trees.by_name(fused.state_types))
    types, tree = jax.tree.flatten(fused.state_types)

    def plain(index: int) -> Codec:
        dtype = types[index].dtype if options.state_dtype is None else options.state_dtype
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            raise ValueError(f"the kernel cannot keep opt_state{names[index]} in {dtype}")
        return Plain(dtype, is_stochastic=options.state_dtype == jnp.bfloat16)

    def encoding(leaf: FusedLeaf | None) -> Encoding:
        if leaf is None:
            return Encoding()  # It never moves, so it stays exactly as given.
        if options.state_dtype != jnp.int8:
            return Encoding(moments=[([index], plain(index)) for index in leaf.moments])
        # Two bytes for the moments, whether they are two or one.
        lone = Plain(np.float32, jnp.bfloat16, is_stochastic=True)
        moments = [(leaf.moments, PackedMoments() if len(leaf.moments) == 2 else lone)]
        if options.compute_dtype != jnp.bfloat16:
            return Encoding(moments=moments)
        # With a delay, the device's weights are older than the master's and hold a forecast.
        return Encoding(PackedMaster(), moments, shares_weights=options.delay is None)

    encodings = list(map(encoding, fused.leaves))
    for indices, codec in (moment for own in encodings for moment in own.moments):
        for index, dtype in zip(indices, codec.fields, strict=True):
            types[index] = jax.ShapeDtypeStruct(types[index].shape, dtype)
    return encodings, tree.unflatten(types)
