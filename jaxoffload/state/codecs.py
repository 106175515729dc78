"""How state is encoded: the Python half of cpp/kernel/codecs.h.

A *field* is an array as the user reads it: a master weight, or one moment. A *plane* is an array as
it is stored, with one entry for each element of the leaf.
"""

import abc
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike


class Codec(abc.ABC):
    """Turns flat chunks of some fields of a leaf into planes and back. It keeps no state.

    A narrow encoding may be relative to a *bound*: one number for the whole leaf, the same on every
    process. A master's first plane is the weights themselves, rounded to nearest.
    """

    fields: tuple[np.dtype, ...]
    planes: tuple[np.dtype, ...]
    is_stochastic: bool = False  # Whether the kernel rounds at random when it stores.
    has_bound: bool = False

    @abc.abstractmethod
    def decode(self, planes: Sequence[np.ndarray], bound: float) -> Sequence[np.ndarray]:
        """The fields, which may be views of the planes."""

    @abc.abstractmethod
    def encode(
        self, fields: Sequence[np.ndarray], planes: Sequence[np.ndarray], bound: float
    ) -> None:
        """Rounds to nearest. What `decode` returned gives the same planes again."""

    def bound_of(self, fields: Sequence[np.ndarray]) -> float:
        """A chunk's share of the bound, which is the sum of them all. Zeroed planes have none."""
        return 0.0

    def bound_after(self, bound: float, coefficients: Sequence[float], squares: float) -> float:
        """The bound after an update, from its coefficients and its gradient's squared norm."""
        return bound

    def scale(self, bound: float) -> int:
        """The bound as the kernel takes it."""
        return 0


class Plain(Codec):
    """One field in one plane, which may be narrower than the field reads."""

    def __init__(
        self, field: DTypeLike, plane: DTypeLike | None = None, *, is_stochastic: bool = False
    ) -> None:
        self.fields, self.planes = (np.dtype(field),), (np.dtype(plane or field),)
        self.is_stochastic = is_stochastic

    def decode(self, planes: Sequence[np.ndarray], bound: float) -> Sequence[np.ndarray]:
        return [planes[0].astype(self.fields[0], copy=False)]

    def encode(
        self, fields: Sequence[np.ndarray], planes: Sequence[np.ndarray], bound: float
    ) -> None:
        np.copyto(planes[0], fields[0], casting="unsafe")
