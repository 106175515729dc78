"""What a step reports."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax


class Phase(NamedTuple):
    name: str  # "device", "transfer", "update" or "wait"
    start: float  # On the clock of `time.perf_counter`.
    end: float


@dataclass(frozen=True)
class StepResult:
    """`loss` and `aux` are this call's.

    `grad_norm` and `skipped` describe the update that ended since the last call returned: the one
    that this call started or, with a delay, the one before. If there is none, `grad_norm` is None.
    """

    loss: jax.Array
    aux: Any
    grad_norm: float | None  # Before clipping.
    skipped: bool
    loss_scale: float
    phases: tuple[Phase, ...]

    @property
    def device_time(self) -> float:
        """Seconds of forward and backward, during which the gradients leave."""
        return self._seconds("device")

    @property
    def transfer_time(self) -> float:
        """Seconds of uploading weights, and of collecting gradients after backward."""
        return self._seconds("transfer")

    @property
    def update_time(self) -> float:
        """Seconds that the host spent on accumulation, the norm and the optimizer."""
        return self._seconds("update")

    @property
    def wait_time(self) -> float:
        """Seconds that the device stood idle for the host."""
        return self._seconds("wait")

    def _seconds(self, name: str) -> float:
        return sum(phase.end - phase.start for phase in self.phases if phase.name == name)


@contextlib.contextmanager
def timed(name: str, phases: list[Phase]) -> Iterator[None]:
    """Records a phase, in `phases` and in any running `jax.profiler` trace."""
    start = time.perf_counter()
    with jax.profiler.TraceAnnotation(f"jaxoffload.{name}"):
        yield
    phases.append(Phase(name, start, time.perf_counter()))
