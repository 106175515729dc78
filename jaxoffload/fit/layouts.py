"""What the search must know of a job, and the layouts among which it chooses."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from jax.sharding import AbstractMesh, Mesh

from jaxoffload._types import LossFn
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fit.machine import Machine

Changes: TypeAlias = dict[str, Any]  # Other values for a job's settings.

STATE_DTYPES = ("float32", "bfloat16", "int8")  # From the most exact to the smallest.


class Layout(NamedTuple):
    """How a job runs. A checkpoint stores it, and older ones lack the fields with a default."""

    dtype: str
    state_dtype: str
    transfer: str
    stream_params: bool
    accumulate: int
    rows: int  # Of a micro-batch, on all devices together.
    offload_activations: bool = False

    @property
    def arithmetic(self) -> Self:
        """The part that can change a run's bits."""
        return self._replace(offload_activations=False)

    def continues(self, earlier: "Layout | None") -> bool:
        return earlier is not None and self.arithmetic == earlier.arithmetic

    def options(self) -> dict[str, Any]:
        """For `Trainer` and `plan`."""
        return {
            "compute_dtype": self.dtype,
            "state_dtype": self.state_dtype,
            "transfer": self.transfer,
            "stream_params": self.stream_params,
            "accumulate": self.accumulate,
            "offload_activations": self.offload_activations,
        }

    def __str__(self) -> str:
        return (
            f"{self.dtype} compute, state_dtype {self.state_dtype}, transfer {self.transfer}, "
            f"streaming {'on' if self.stream_params else 'off'}, "
            f"{'activations offloaded, ' * self.offload_activations}"
            f"{self.accumulate} x {self.rows} rows an update"
        )


class Estimate(NamedTuple):
    """Each device's bytes at the step's peak, by formula."""

    weights: int = 0
    activations: int = 0  # With the gradients that have not left yet. Only these are uncertain.
    logits: int = 0
    offloaded: int = 0  # They lie on the host.

    def on_device(self, scale: float = 1.0) -> int:
        return self.weights + self.logits + int(scale * self.activations)


class Job(Protocol):
    """Something to train. It never changes."""

    @property
    def has_disk(self) -> bool:
        """Whether `state_dir` takes what the host's memory cannot."""

    @property
    def limits_pool(self) -> bool:
        """Whether XLA's pinned pool may be given the limit that suits the job."""

    def layouts(self, machine: Machine, earlier: Layout | None = None) -> list[Layout]:
        """All that it allows, in order of preference among those that need no disk."""

    def blueprint(
        self, layout: Layout, mesh: Mesh | AbstractMesh | None, budget: int | None
    ) -> Blueprint:
        """With a `budget`, that of a Trainer which has the disk."""

    def estimate(self, layout: Layout, machine: Machine) -> Estimate:
        """It decides which layouts are worth a compilation."""

    def program(self, layout: Layout) -> Hashable:
        """Equal for all that compile to the same step."""

    def call(self, layout: Layout) -> tuple[LossFn, tuple[Any, ...]]:
        """The loss, and the shapes of its arguments."""

    def alternatives(self, earlier: Layout | None) -> Mapping[str, Sequence[Any]]:
        """For each setting that an adviser may change, its other values, from large to small."""

    def changed(self, changes: Changes) -> Self: ...

    def spell(self, changes: Changes, layout: Layout) -> str:
        """As the user would give them. `layout` is the one that they lead to."""


def smaller_states(state_dtype: str) -> Sequence[str]:
    return STATE_DTYPES[STATE_DTYPES.index(state_dtype) + 1 :]
