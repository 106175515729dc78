"""What keeps a run from going wrong in silence: a careful resume, and a stop if it diverges."""

import math
from collections.abc import Callable
from pathlib import Path

import jaxoffload
import loop_checkpoints
from corpus import InputError
from optax_loop import OptaxLoop

MOST_SKIPPED = 50  # In a row. A float16 loss scale settles in half as many.
CEILING = 3  # Times the loss of a uniform guess, or of the starting weights if that is higher.


class DivergenceError(Exception):
    """The weights are no longer worth keeping. The message is one line."""


class Watchdog:
    """Judges the weights by `probe`, their loss on one held-out batch."""

    def __init__(self, probe: Callable[[], float], vocabulary: int) -> None:
        self._probe, self._skipped = probe, 0
        if not math.isfinite(start := probe()):
            raise DivergenceError(f"the weights that this run starts from give a loss of {start}")
        self._ceiling = CEILING * max(math.log(vocabulary), start)

    def check(self, step: int, loss: float, skipped: bool, will_be_kept: bool) -> None:
        """Raises if the run has diverged. One bad batch, which the Trainer skips, is not that."""
        self._skipped = self._skipped + 1 if skipped else 0
        if self._skipped >= MOST_SKIPPED:
            symptom = f"the last {self._skipped} gradients were not finite"
        elif will_be_kept or not math.isfinite(loss):
            if math.isfinite(held_out := self._probe()) and held_out <= self._ceiling:
                return
            symptom = f"the held-out loss is {held_out:.3g}"
        else:
            return
        raise DivergenceError(
            f"training diverged by step {step}: {symptom}; try a lower --learning-rate"
        )


def resume(
    trainer: jaxoffload.Trainer | OptaxLoop, directory: Path, data_order: dict[str, int]
) -> bool:
    """Restores the newest checkpoint, if there is one. One that cannot be resumed is an error."""
    if directory.is_file() or loop_checkpoints.is_orbax_folder(directory):
        raise InputError(f"--checkpoint takes the folder that holds checkpoints, not {directory}")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        saved = trainer.restore(directory, extra=data_order)
    except FileNotFoundError:
        if modes := _other_modes(trainer, directory):
            raise InputError(f"{directory} holds a checkpoint of --mode {modes}") from None
        return False
    if changed := [flag for flag, value in data_order.items() if saved[flag] != value]:
        raise InputError(f"{directory} was trained with another {' and '.join(changed)}")
    return True


def _other_modes(trainer: jaxoffload.Trainer | OptaxLoop, directory: Path) -> str | None:
    """The modes that could resume from `directory`, where this one found nothing."""
    if not isinstance(trainer, OptaxLoop):
        return "optax or dropin" if loop_checkpoints.find(directory) else None
    folders = [directory, *directory.glob("checkpoint-*[0-9]")]
    return "offload or delayed" if any((f / "manifest.json").exists() for f in folders) else None
