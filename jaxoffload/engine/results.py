"""What a step reports."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoffload._types import PyTree


class Phase(NamedTuple):
    """A stretch of a step."""

    name: str  # "device", "transfer", "update" or "wait"
    start: float  # On the clock of `time.perf_counter`.
    end: float


@dataclass(frozen=True)
class StepResult:
    """What one call of `Trainer.step` found.

    `grad_norm`, `grad_norms` and `skipped` describe the update that ended since the last call
    returned: the one that this call started or, with a delay, the one before.

    Attributes:
        loss: This call's, a scalar on the device.
        aux: The second result of `loss_fn`, or None without `has_aux`.
        grad_norm: The global norm before clipping, or None if no update ended.
        skipped: Whether that update was left out because its gradient was not finite.
        loss_scale: What this call's loss was multiplied by. It is 1 unless computing in float16.
        phases: When the device, the transfers, the update and the waits started and ended.
        grad_norms: A float for each trained leaf, in the tree of `params` with None for the other
            leaves. None when `grad_norm` is.
    """

    loss: jax.Array
    aux: PyTree
    grad_norm: float | None
    skipped: bool
    loss_scale: float
    phases: tuple[Phase, ...]
    grad_norms: PyTree = None

    @property
    def metrics(self) -> dict[str, float]:
        """A flat dict of Python numbers, for any logger.

        It has "loss", "loss_scale" and the four times; "grad_norm" and "skipped" if an update
        ended; and each real scalar of `aux`, as "aux/accuracy" for `aux["accuracy"]`.
        """
        metrics = {"loss": float(self.loss), "loss_scale": self.loss_scale}
        if self.grad_norm is not None:
            metrics |= {"grad_norm": self.grad_norm, "skipped": int(self.skipped)}
        for name in ("device", "transfer", "update", "wait"):
            metrics[f"{name}_time"] = self._seconds(name)
        for path, leaf in jax.tree.leaves_with_path(self.aux):
            kinds = (jnp.floating, jnp.integer, jnp.bool_)
            if leaf.shape == () and any(jax.dtypes.issubdtype(leaf.dtype, kind) for kind in kinds):
                name = jax.tree_util.keystr(path, simple=True, separator="/")
                metrics[f"aux/{name}".rstrip("/")] = float(leaf)
        return metrics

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
