"""The Python half of each formula in cpp/kernel/rules.h.

Only arithmetic operators are used here, so the same code serves Python floats and JAX tracers.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol


class Rule(Protocol):
    moments: ClassVar[tuple[str, ...]]  # As Optax's state names them.

    @property
    def name(self) -> str: ...

    @property
    def initial_moment(self) -> Any: ...

    def coefficients(self, step: Any) -> tuple[Any, ...]:
        """The C++ rule's fields for update number `step`, counted from 1."""


@dataclass(frozen=True)
class Adam:
    moments: ClassVar[tuple[str, ...]] = ("mu", "nu")
    initial_moment: ClassVar[float] = 0.0

    b1: Any
    b2: Any
    eps: Any
    eps_root: Any = 0.0
    nesterov: bool = False

    @property
    def name(self) -> str:
        return "nadam" if self.nesterov else "adam"

    def coefficients(self, step: Any) -> tuple[Any, ...]:
        b1, b2 = self.b1, self.b2
        if self.nesterov:
            mu_weight, grad_weight = b1 / (1 - b1 * b1**step), (1 - b1) / (1 - b1**step)
        else:
            mu_weight, grad_weight = 1 / (1 - b1**step), 0.0
        nu_weight = 1 / (1 - b2**step)
        return b1, 1 - b1, b2, 1 - b2, mu_weight, grad_weight, nu_weight, self.eps_root, self.eps


@dataclass(frozen=True)
class Lion:
    name: ClassVar[str] = "lion"
    moments: ClassVar[tuple[str, ...]] = ("mu",)
    initial_moment: ClassVar[float] = 0.0

    b1: Any
    b2: Any

    def coefficients(self, step: Any) -> tuple[Any, ...]:
        return self.b1, 1 - self.b1, self.b2, 1 - self.b2


@dataclass(frozen=True)
class Adagrad:
    name: ClassVar[str] = "adagrad"
    moments: ClassVar[tuple[str, ...]] = ("sum_of_squares",)

    initial_moment: Any
    eps: Any

    def coefficients(self, step: Any) -> tuple[Any, ...]:
        return (self.eps,)
