"""Dynamic loss scaling, which keeps float16 gradients within range."""

from typing import NamedTuple, Self

INITIAL = 2.0**15  # The largest power of two in float16, which the loss itself may be.
LOWEST, HIGHEST = 2.0**-14, 2.0**24
GROWTH_INTERVAL = 2000

# A bad batch looks like an overflow, and a few of them would lower the scale until every gradient
# is zero. So a scale that leaves the gradient's norm this far under float16's limit soon returns.
FAINT_NORM = 2.0**4
RECOVERY_INTERVAL = 3


class LossScale(NamedTuple):
    """The factor for the next loss."""

    value: float = INITIAL
    streak: int = 0  # Finite updates since the value last changed.

    def after_overflow(self, used: float) -> Self:
        # With a delay, `used` may already have been found too high and lowered.
        return type(self)(max(min(self.value, used / 2), LOWEST))

    def after_update(self, norm: float) -> Self:
        """`norm` is that of the finite gradient, unscaled."""
        is_faint = self.value < INITIAL and norm * self.value < FAINT_NORM
        if self.streak + 1 < (RECOVERY_INTERVAL if is_faint else GROWTH_INTERVAL):
            return type(self)(self.value, self.streak + 1)
        return type(self)(min(2 * self.value, HIGHEST))
