"""Putting a partitioned leaf back together on every process."""

import math

import numpy as np
from jax.experimental import multihost_utils

from jaxoffload.state import boxes
from jaxoffload.state.host_array import HostArray, views_of

ROUND_BYTES = 128 << 20  # What one all-gather may put on a device.


def collect(array: HostArray) -> np.ndarray:
    """A new array of the whole leaf. With several processes, a collective: main thread only."""
    leaf, layout = array.assemble(), array.layout
    if layout is None or not layout.mesh.is_multi_process or layout.size == 0:
        return leaf

    processes = sorted({device.process_index for device in layout.mesh.devices.flat})
    owners = [[d for d in layout.mesh.devices.flat if d.process_index == p] for p in processes]
    for slot, piece in enumerate(array.pieces):
        own = piece.reshape(-1).view(np.uint8)
        rounds = math.ceil(own.size * len(processes) / ROUND_BYTES)
        parts = [multihost_utils.process_allgather(part) for part in np.array_split(own, rounds)]
        for devices, theirs in zip(owners, np.concatenate(parts, axis=1), strict=True):
            for box, view in views_of(theirs.view(array.dtype), layout.boxes(devices[slot])):
                leaf[boxes.index(box)] = view
    return leaf
