"""The native side of the direct route. cpp/direct/link.h describes how it works."""

from typing import NamedTuple

import numpy as np

from jaxoffload._native import Device, Link, Pin, disk_buffer_bytes, handover_bytes

__all__ = ["Device", "Link", "Pin", "disk_buffer_bytes", "handover_bytes"]

FETCH = -1  # In place of a term.
ACTIVATIONS = -1  # In place of a leaf. Their elements are bytes.


class Piece(NamedTuple):
    """One device's share of a leaf. Its last `spilled` elements lie in a file."""

    in_ram: np.ndarray
    spilled: int = 0
    file: int = -1  # The descriptor.
    offset: int = 0  # Where the first element of all would lie.
    # In place of those two: rows of a begin in the piece, a size, a file and an offset, in bytes.
    extents: np.ndarray | None = None


class Transfer(NamedTuple):
    """One custom call. It moves `rows` runs of `width` elements, which start `pitch` apart."""

    site: int  # The call's number in the program's text. In a loop, it makes many transfers.
    leaf: int
    term: int  # FETCH, or which of the terms of the leaf's gradient is sent.
    first: int  # In the flattened piece of the leaf.
    rows: int
    width: int
    pitch: int

    @property
    def end(self) -> int:
        return self.first + (self.rows - 1) * self.pitch + self.width


class Addition(NamedTuple):
    """Adds `scale` times a gradient to its sum or, with `overwrite`, stores it there."""

    scale: float
    overwrite: bool
    key: int  # Of the stochastic rounding of a bfloat16 sum. Each addition needs another.
