"""Whether a run is ruining its model. Pure functions of a state that its checkpoints store."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

PATIENCE = 5  # Bad updates in a row, after which the run has diverged.
BAD_LOSS = 1.5  # Times the larger of the first loss and that of guessing at random.


class Health(NamedTuple):
    """All that the rule needs to remember.

    Attributes:
        first_step: The first update that was not skipped, or 0. It saw the model as it came.
        first_loss: The cross-entropy of that update's rows.
        bad_streak: How many of the latest updates were skipped, or had a loss beyond all reason.
    """

    first_step: int = 0
    first_loss: float = 0.0
    bad_streak: int = 0

    @property
    def has_diverged(self) -> bool:
        return self.bad_streak >= PATIENCE

    def after(self, record: Mapping[str, Any], watched: Sequence[str], vocabulary: int) -> Self:
        """With one more update. In its record, None stands for a number that is not finite."""
        if record["grad_norm"] is None:
            return self._replace(bad_streak=self.bad_streak + 1)
        health = self
        if not self.first_step:
            health = self._replace(first_step=record["step"], first_loss=record[watched[-1]] or 0.0)
        worst = BAD_LOSS * max(health.first_loss, math.log(vocabulary))
        is_bad = any(record[key] is None or record[key] > worst for key in watched)
        return health._replace(bad_streak=self.bad_streak + 1 if is_bad else 0)

    def grade(self, is_harmed: bool) -> int:
        """Of a checkpoint: 1 if it is far worse than the start, and 2 if it is diverging too."""
        if not is_harmed:
            return 0
        return 2 if self.bad_streak else 1


def is_far_worse(loss: float | None, before: float) -> bool:
    """By half, but by at least 0.1 nats, and by 1 in any case. NaN is worse than anything."""
    return loss is None or not loss - before <= np.clip(before / 2, 0.1, 1)
