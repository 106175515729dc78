"""The codecs of `state_dtype=jnp.int8`. cpp/kernel/codecs.h describes their bits."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from jaxoffload.kernel import chunks
from jaxoffload.state.codecs import Codec

FLOAT32 = np.dtype(np.float32)

# Stochastic rounding lets a stored nu stray from the exact one, which is what the bound covers.
HEADROOM = 16


class _Packed(Codec):
    """A codec that the kernel converts, and rounds stochastically when it updates."""

    is_stochastic = True

    def decode(self, planes: Sequence[np.ndarray], bound: float) -> Sequence[np.ndarray]:
        fields = [np.empty(planes[0].shape, dtype) for dtype in self.fields]
        chunks.decode(planes, fields, self.scale(bound))
        return fields

    def encode(
        self, fields: Sequence[np.ndarray], planes: Sequence[np.ndarray], bound: float
    ) -> None:
        contiguous = [np.ascontiguousarray(field, FLOAT32) for field in fields]
        chunks.encode(contiguous, planes, self.scale(bound))


class PackedMaster(_Packed):
    """A weight in 24 bits: the bfloat16 that the device computes with, and a signed byte more."""

    fields = (FLOAT32,)
    planes = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.int8))


class PackedMoments(_Packed):
    """Adam's mu and nu in one 16-bit word. Zeroed words are zero, whatever the bound.

    The bound is the sum of the leaf's nu, which follows from the gradients' norms alone and which
    no single nu exceeds. A word holds a nu down to about 2**-58 of it. A smaller one is raised to
    that, unless it is zero, and so takes smaller steps than it would in float32.
    """

    fields = (FLOAT32, FLOAT32)
    planes = (np.dtype(np.uint16),)
    has_bound = True

    def bound_of(self, fields: Sequence[np.ndarray]) -> float:
        # One element that has overflowed must not push all the others out of range.
        return float(np.sum(fields[1], dtype=np.float64, where=np.isfinite(fields[1])))

    def bound_after(self, bound: float, coefficients: Sequence[float], squares: float) -> float:
        # In the kernel's precision: float32's b2 and 1 - b2 need not add up to 1.
        b2, one_minus_b2 = (float(np.float32(x)) for x in coefficients[2:4])
        return b2 * bound + one_minus_b2 * squares

    def scale(self, bound: float) -> int:
        if bound <= 0:
            return 0
        if not math.isfinite(top := HEADROOM * bound):
            return chunks.MAX_SCALE
        _, exponent = math.frexp(top)  # The least scale with top < 2**(2 * scale - 63).
        return min(max((exponent + 64) // 2, 0), chunks.MAX_SCALE)
