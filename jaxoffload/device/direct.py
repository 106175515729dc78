"""The direct route: our own copies, through memory that we own. See docs/design.md."""

import collections
import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import numpy as np
from jax.stages import Wrapped
from numpy.typing import DTypeLike

from jaxoffload._compat.xla_gpu import jit_for
from jaxoffload._host import format_bytes
from jaxoffload._types import Device, PyTree
from jaxoffload.device.launch import Launch
from jaxoffload.device.route import ByTeam, Fence, GradientBuffer, Gradients, Rings, Route, Staged
from jaxoffload.device.schedule import DirectTransport, TransferSchedule
from jaxoffload.device.transport import Streamed
from jaxoffload.ffi import calls
from jaxoffload.kernel import link
from jaxoffload.kernel.pages import private_pages
from jaxoffload.spec.leaves import Leaf, ModelTree
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.block_file import BLOCK
from jaxoffload.state.partition import Partition
from jaxoffload.state.stores import Lease, Order

# Transfers overlap with compute if a ring holds one layer, so it takes this share of the weights.
RING_SHARE = 16
LEAST_RING_BYTES, MOST_RING_BYTES = 64 << 10, 512 << 20
UPLOAD_RING_BYTES = 32 << 20  # Enough to keep the link busy, where nothing is prefetched.
# Memory is pinned in blocks of this size, as some Linux 6.11 kernels refuse over 2 GiB a call.
PIN_BYTES = 1 << 30

ABSENT = np.zeros(0, np.float32)  # What a program takes in place of a streamed leaf.

# A custom call finds its link by its device, so Trainers on several threads take turns there.
_turns: dict[Device, threading.Lock] = collections.defaultdict(threading.Lock)


class DirectRoute(Route):
    """Writes gradients into the gradient buffer during backward, and can stream behind an update.

    Attributes:
        pin_bytes: The size of the blocks in which it pins memory.
    """

    name: ClassVar[str] = "direct"
    sums_gradients: ClassVar[bool] = True
    adopts_memory: ClassVar[bool] = True
    if_pinning_fails: ClassVar[str] = "Under WSL2, raise `memory` in .wslconfig."
    fence: "_LinkFence"

    def __init__(self, model: ModelTree, dtype: DTypeLike) -> None:
        self._model, self._dtype, self.pin_bytes = model, np.dtype(dtype), PIN_BYTES
        self._links: dict[int, link.Link] = {}  # By slot.
        self.fence = _LinkFence(model, self._links)
        self._pins = weakref.WeakKeyDictionary[link.Pin, int]()  # Their bytes, oldest first.
        self._bytes_to_pin = 0
        self._staged = weakref.WeakValueDictionary[int, _Pinned]()  # By their arrays' ids.
        self._activations: _Pinned | None = None  # As large as any program has needed.
        self._refusal: str | None = None  # The driver's, after which nothing more is pinned.
        self._sent = Gradients([])
        fetch_all = functools.partial(_fetch_all, model.trained, self._dtype)
        shardings = [leaf.partition.device_sharding for leaf in model.trained]
        self._upload = jit_for(model.platform)(fetch_all, out_shardings=(shardings, None))

    @classmethod
    def of(cls, model: ModelTree, dtype: DTypeLike) -> Self:
        return cls(model, dtype)

    @staticmethod
    def rings(trained: int, streamed: int, most: int | None) -> Rings:
        def ring(weights: int) -> int:
            size = min(-(-weights // RING_SHARE), MOST_RING_BYTES, most or MOST_RING_BYTES)
            return max(-(-size // LEAST_RING_BYTES), 1) * LEAST_RING_BYTES

        up = ring(streamed) if streamed else min(ring(trained), UPLOAD_RING_BYTES)
        return Rings(up, ring(trained))

    def connect(self, rings: Rings, disk_buffer_bytes: int, by_team: ByTeam) -> None:
        """Allocates the rings. Each device's memory and thread are on its own team's cores."""
        is_cuda, devices = self._model.platform != "cpu", self._model.mesh.local_devices
        calls.register_transfers(is_cuda)
        ordinals = [x.local_hardware_id if is_cuda else x.id for x in devices]
        self._devices = [link.Device(is_cuda, ordinal, self.pin_bytes) for ordinal in ordinals]
        self._by_team = by_team
        self._rings = [private_pages(rings.down, np.uint8) for _ in devices]
        pages = (private_pages(disk_buffer_bytes + BLOCK, np.uint8) for _ in devices)
        buffers = [x[-x.ctypes.data % BLOCK :][:disk_buffer_bytes] for x in pages]
        self._ring_pins = self._pin(self._rings) + self._pin(buffers)

        def open_links(slots: list[int]) -> None:
            for slot in slots:
                self._links[slot] = link.Link(
                    self._devices[slot], rings.up, self._rings[slot], buffers[slot]
                )

        try:
            by_team(open_links)
        except RuntimeError as error:
            raise MemoryError(
                f"transfer='direct' needs {format_bytes(sum(rings))} of each GPU's memory outside "
                f"JAX's pool, but {error}. Lower XLA_CLIENT_MEM_FRACTION to leave that much."
            ) from None

    def stage(self, partition: Partition, dtype: DTypeLike) -> Staged:
        pieces = [private_pages(partition.piece_shape, dtype) for _ in self._devices]
        return self.adopt(HostArray(pieces, partition))

    def adopt(self, host: HostArray) -> Staged:
        self._staged[id(host)] = handle = _Pinned(host, self._pin(host.pieces))
        return Staged(host, handle)

    @contextlib.contextmanager
    def unpinned(self, plane: HostArray) -> Iterator[None]:
        if handle := self._staged.get(id(plane)):
            self._unpin(handle)
        try:
            yield
        finally:
            if handle:
                handle.pins = self._pin(plane.pieces)

    def notice(self) -> str | None:
        if self._refusal is None:
            return None
        unpinned = self._bytes_to_pin - sum(self._pins.values())
        return (
            f"{format_bytes(unpinned)} of the {format_bytes(self._bytes_to_pin)} that "
            f"transfer='direct' copies through is not pinned, because {self._refusal}. The results "
            "are the same, but those copies are slower and do not overlap with compute. WSL2 "
            "limits pinned memory: there, raise `memory` in .wslconfig."
        )

    def upload(self, buffers: Sequence[Staged]) -> list[jax.Array]:
        launch = self.prepare(self._upload, [staged.handle for staged in buffers])
        if launch.is_new:
            launch.compile()
            launch.accept()
        return self.run(launch)

    def streamed_type(self, partition: Partition, dtype: DTypeLike) -> np.ndarray:
        return ABSENT

    def transport(self) -> DirectTransport:
        frozen = [leaf.type.dtype for leaf in self._model.frozen]
        return DirectTransport([self._dtype] * len(self._model.trained) + frozen)

    def prepare(self, jitted: Wrapped, *operands: PyTree) -> Launch:
        return _DirectLaunch(jitted, operands)

    def run(self, launch: Launch) -> PyTree:
        return self.run_step(launch, None)

    def run_step(self, launch: Launch, buffer: GradientBuffer | None) -> PyTree:
        assert isinstance(launch, _DirectLaunch)
        buffer = buffer or GradientBuffer([], None, [], False)
        with contextlib.ExitStack() as stack:
            for device in sorted(self._model.mesh.local_devices, key=lambda device: device.id):
                stack.enter_context(_turns[device])
            activations = self._room_for_activations(launch.executables.activation_bytes)
            running: list[link.Link] = []
            stack.callback(self._abandon, running, launch)
            for slot, own in sorted(self._links.items()):
                own.begin(
                    launch.executables.transfers,
                    weights=[x.piece(slot) if x else link.Piece(ABSENT) for x in launch.sources],
                    sums=[x.piece(slot) for x in buffer.sums],
                    activations=activations[slot],
                    row_starts=buffer.row_starts[slot] if buffer.row_starts else [],
                    like=np.zeros(0, self._dtype),
                    addition=buffer.addition,
                    measures=buffer.measures,
                )
                running.append(own)
            launch.has_begun = True
            results = launch()
            squares = [running.pop(0).finish() for _ in self._links]
        if buffer.sums:
            self.fence.schedule = launch.executables
        self._sent = Gradients(buffer.sums, np.sum(squares, 0) if buffer.measures else None)
        return results

    def receive(self, results: Sequence[jax.Array]) -> Gradients:
        """They are in the buffer's sums already, which the next step writes again."""
        return self._sent

    def close(self) -> None:
        self._links.clear()
        self._rings, self._sent = [], Gradients([])
        for pin in list(self._pins):
            pin.close()
        self._ring_pins, self._activations = [], None

    def _abandon(self, running: list[link.Link], launch: "_DirectLaunch") -> None:
        """Ends runs that have failed. The error that is on its way already says why."""
        for own in running:
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                own.finish()
        if launch.has_begun:
            launch.has_written = any(own.has_written() for own in self._links.values())

    def _room_for_activations(self, size: int) -> list[np.ndarray]:
        """For each device."""
        if self._activations and self._activations.host.pieces[0].size < size:
            self._unpin(self._activations)
            self._activations = None
        if self._activations is None:
            pieces, refusal = [private_pages(size, np.uint8) for _ in self._devices], self._refusal
            self._activations = _Pinned(HostArray(pieces), self._pin(pieces))
            if self._refusal != refusal:
                warnings.warn(f"jaxoffload: {self.notice()}", stacklevel=1)
        return self._activations.host.pieces

    def _unpin(self, handle: "_Pinned") -> None:
        self._bytes_to_pin -= sum(piece.nbytes for piece in handle.host.pieces)
        for pin in handle.pins:
            self._pins.pop(pin, None)
            pin.close()

    def _pin(self, pieces: Sequence[np.ndarray]) -> list[link.Pin]:
        """Pins as much as the driver allows. No copy may be under way."""
        pins: dict[link.Pin, int] = {}

        def pin(slots: list[int]) -> None:
            for slot in slots:
                memory = pieces[slot].reshape(-1).view(np.uint8)
                borders = range(-memory.ctypes.data % self.pin_bytes, memory.size, self.pin_bytes)
                for block in filter(len, np.split(memory, borders)):
                    pins[link.Pin(self._devices[slot], block)] = block.size

        self._bytes_to_pin += (size := sum(piece.nbytes for piece in pieces))
        if self._refusal or not size:
            return []
        try:
            self._by_team(pin)
        except RuntimeError as error:
            self._refusal = str(error)
        self._pins.update(pins)
        # XLA pins memory too, for batches and results, so at the limit it gets a block's worth.
        owed = PIN_BYTES if self._refusal else 0
        for newest in reversed(list(self._pins)):
            if owed > 0:
                owed -= self._pins.pop(newest)
                newest.close()
        return list(pins)


@dataclass(eq=False)
class _Pinned:
    """A staged leaf's handle. Its memory stays pinned for as long as this lives."""

    host: HostArray
    pins: list[link.Pin]


class _DirectLaunch(Launch):
    """Its program takes nothing for a streamed leaf, which the link finds in `sources`."""

    executables: TransferSchedule

    def __init__(self, jitted: Wrapped, operands: PyTree) -> None:
        weights, *rest = operands
        self.sources = [x.host if isinstance(x, _Pinned) else None for x in weights]
        self.has_begun = False
        super().__init__(
            jitted, ([ABSENT if isinstance(x, _Pinned) else x for x in weights], *rest)
        )


class _LinkFence(Fence):
    """The fences of all the links.

    Attributes:
        schedule: Of the last step that sent gradients. The next is taken to be like it.
    """

    def __init__(self, model: ModelTree, links: dict[int, link.Link]) -> None:
        self._model, self._links = model, links
        self.schedule = TransferSchedule()

    def close(self) -> Order:
        trained = len(self._model.trained)
        for own in self._links.values():
            own.close_fence()
            for i, leaf in enumerate(self._model.frozen, trained):
                own.release(i, 0, leaf.partition.size + self._model.mesh.size)
        fetches = (x for x in self.schedule.transfers if x.term == link.FETCH)
        return [(x.leaf, x.first, x.end) for x in fetches if 0 <= x.leaf < trained]

    def release(self, batch: list[Lease]) -> None:
        for leaf, chunk, arrays in batch:
            own = self._links[chunk.slot]
            for weights in arrays:
                own.hand_over(leaf, chunk.begin * weights.itemsize, weights.view(np.uint8))
            own.release(leaf, chunk.begin, chunk.end)

    def open(self, failure: str | None = None) -> None:
        for own in self._links.values():
            if failure is None:
                own.open_fence()
            else:
                own.fail_fence(failure)


def _fetch_all(leaves: Sequence[Leaf], dtype: np.dtype, _: PyTree) -> PyTree:
    transport = DirectTransport([dtype] * len(leaves))
    weights = [
        transport.fetch(Streamed(i, x.partition, dtype=dtype, handle=None))
        for i, x in enumerate(leaves)
    ]
    return weights, transport.receipt()
