"""Dynamic loss scaling, which keeps float16 gradients within range."""

from typing import NamedTuple, Self

INITIAL = 2.0**15  # The largest power of two in float16, which the loss itself may be.
LOWEST, HIGHEST = 2.0**-14, 2.0**24
GROWTH_INTERVAL = 2000


class LossScale(NamedTuple):
    value: float = INITIAL
    streak: int = 0  # Finite updates since the value last changed.

    def after(self, finite: bool, used: float) -> Self:
        """The scale after an update whose gradient was made with the scale `used`."""
        if not finite:
            # With a delay, `used` may already have been found too high and lowered.
            return type(self)(max(min(self.value, used / 2), LOWEST))
        if self.streak + 1 < GROWTH_INTERVAL:
            return type(self)(self.value, self.streak + 1)
        return type(self)(min(2 * self.value, HIGHEST))
