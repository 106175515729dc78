"""The native side of the direct route. cpp/direct/link.h describes how it works."""

from typing import NamedTuple

from jaxoffload._native import Device, Link, Pin

__all__ = ["FETCH", "Addition", "Device", "Link", "Pin", "Transfer"]

FETCH = -1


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
