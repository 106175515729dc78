"""Putting a partitioned leaf back together on every process."""

import math
from collections.abc import Iterator

import numpy as np
from jax.experimental import multihost_utils

from jaxoffload._types import Device
from jaxoffload.state import boxes
from jaxoffload.state.layout import Layout
from jaxoffload.state.tensor import Tensor

ROUND_BYTES = 128 << 20  # What one all-gather may put on a device.


def collect(tensor: Tensor) -> np.ndarray:
    """A new array of the whole leaf. With several processes, a collective: main thread only."""
    leaf, layout = tensor.assemble(), tensor.layout
    if layout is None or not layout.mesh.is_multi_process or layout.size == 0:
        return leaf

    processes = sorted({device.process_index for device in layout.mesh.devices.flat})
    owners = [[d for d in layout.mesh.devices.flat if d.process_index == p] for p in processes]

    for slot, device in enumerate(layout.mesh.local_devices):
        piece = np.zeros(math.prod(layout.piece_shape), tensor.dtype)
        for in_leaf, in_piece in _stretches(layout, device):
            piece[in_piece] = leaf[in_leaf].ravel()
        rounds = np.array_split(piece.view(np.uint8), -(-piece.nbytes * len(owners) // ROUND_BYTES))
        pieces = np.concatenate(list(map(multihost_utils.process_allgather, rounds)), axis=1)
        for devices, theirs in zip(owners, pieces.view(tensor.dtype), strict=True):
            for in_leaf, in_piece in _stretches(layout, devices[slot]):
                leaf[in_leaf] = theirs[in_piece].reshape(leaf[in_leaf].shape)
    return leaf


def _stretches(layout: Layout, device: Device) -> Iterator[tuple[tuple, slice]]:
    """Each box of a device's piece: its place in the leaf, and in the piece."""
    end = 0
    for box in layout.boxes(device):
        yield boxes.index(box), slice(end, end := end + boxes.volume(box))
