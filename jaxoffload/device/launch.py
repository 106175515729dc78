"""One call of a program: lowered by the caller, then compiled and run on any thread."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax.stages import Compiled, Wrapped

from jaxoffload._compat import internals
from jaxoffload._types import PyTree


class Needs(NamedTuple):
    """The bytes that a program works in, for each device."""

    on_device: int = 0  # Beside its operands and results.
    pinned: int = 0  # Likewise, in XLA's pinned pool.
    activations: int = 0  # That wait on the host for backward.

    @classmethod
    def of(cls, program: Compiled, activations: int) -> "Needs":
        if (use := program.memory_analysis()) is None:
            return cls(activations=activations)
        return cls(use.temp_size_in_bytes, use.host_temp_size_in_bytes, activations)


@jax.tree_util.register_static
@dataclass(eq=False)
class Executables:
    """Those of one trace. As a part of its results, they are found again by JAX's own cache."""

    by_placement: dict[object, Compiled] = field(default_factory=dict)
    activation_bytes: int = 0  # That wait on the host, for each device.
    fetched_bytes: int = 0  # That each device gets from the host, if the route can tell.
    sent_bytes: int = 0  # That each device sends to the host, besides the results.


def executables_of(traced: jax.stages.Traced) -> Executables:
    """A program returns its results and a receipt, which is a ticket and these."""
    _, (_, executables) = traced.out_info
    return executables


class Launch:
    """It is lowered at once, under this thread's settings.

    Attributes:
        has_written: Whether its run, which may have failed, has changed a sum of gradients.
    """

    def __init__(self, jitted: Wrapped, operands: PyTree) -> None:
        traced = jitted.trace(*operands)
        self.executables, self.has_written = executables_of(traced), False
        self._operands = operands
        self._placement = tuple(getattr(x, "sharding", None) for x in jax.tree.leaves(operands))
        if self.is_new:
            self._lowered = traced.lower()

    @property
    def is_new(self) -> bool:
        """Whether `compile` and `accept` must come before the call."""
        return self._placement not in self.executables.by_placement

    def compile(self) -> Needs:
        self._compiled = self._lowered.compile()
        return Needs.of(self._compiled, self.executables.activation_bytes)

    def accept(self) -> None:
        """Keeps the program, now that there is room for what it needs."""
        internals.accept_packed_arguments(self._compiled)
        self.executables.by_placement[self._placement] = self._compiled

    def __call__(self) -> PyTree:
        """Waits for the results."""
        program = self.executables.by_placement[self._placement]
        results, _ = jax.block_until_ready(program(*self._operands))
        return results
