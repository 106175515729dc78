"""A fused optimizer: the numbers that the kernel needs for each leaf at each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxoffload._compat.terms import Term
from jaxoffload._types import PyTree
from jaxoffload.fusion.linear import Linear, Product
from jaxoffload.fusion.scalars import ScalarProgram
from jaxoffload.kernel.rules import Rule

# The kernel takes decay that follows the rate as their quotient. Past this, its product with a
# weight could overflow float32.
MAX_DECAY_QUOTIENT = 2.0**24
# Where Adam's coefficients have `mu_weight` and `grad_weight`. Its direction is linear in them.
ADAM_DIRECTION_WEIGHTS = (4, 5)


@dataclass(frozen=True)
class FusedLeaf:
    """What does not change about a leaf's update."""

    rule: str  # The kernel's name for it.
    moments: tuple[int, ...]  # Indices into the state's leaves, in the rule's order.
    initial_moment: float


@dataclass(frozen=True)
class LeafStep:
    """One update of a leaf: `w - learning_rate * (direction + weight_decay * w)`."""

    coefficients: tuple[float, ...]
    learning_rate: float
    weight_decay: float
    count: int | None  # This update's number by the rule's own count, if it keeps one.


@dataclass(frozen=True)
class Advance:
    """One update of the whole model."""

    leaves: list[LeafStep | None]
    max_norm: float | None  # Bounds the norm of all gradients, those of unmoving leaves included.
    scalars: dict[int, np.ndarray]  # The small state after this update.


@dataclass(frozen=True)
class Formula:
    """How to work out a `LeafStep`. Leaves that are treated alike have equal formulas."""

    rule: Rule  # Its traced fields are None.
    traced: tuple[tuple[str, Term], ...]  # Those fields, and "count" if the rule keeps one.
    update: Linear

    @property
    def scalars(self) -> list[Term]:
        return [*dict(self.traced).values(), *self.update.factors]

    def evaluate(self, values: Mapping[Term, np.ndarray]) -> LeafStep:
        def product(factors: Product) -> float:
            return math.prod([values[factor].item() for factor in factors], start=1.0)

        fields = {name: values[term].item() for name, term in self.traced}
        count = fields.pop("count", None)
        rule = type(self.rule)(**vars(self.rule) | fields) if fields else self.rule
        coefficients = rule.coefficients(count)
        rate, decay = -product(self.update.rate), sum(map(product, self.update.early_decay), 0.0)
        late_decay = -sum(map(product, self.update.late_decay))
        if abs(late_decay) > abs(rate) * MAX_DECAY_QUOTIENT:
            # As at the start of a warm-up. The rate moves into the direction, which is exact.
            coefficients = tuple(
                x * rate if i in ADAM_DIRECTION_WEIGHTS else x for i, x in enumerate(coefficients)
            )
            return LeafStep(coefficients, 1.0, rate * decay + late_decay, count)
        if late_decay:
            decay += late_decay / rate if rate else math.nan
        return LeafStep(coefficients, rate, decay, count)


class Fused:
    """An optimizer that the kernel can run. It holds no state: the caller keeps that.

    Attributes:
        state_types: Optax's state tree, of `jax.ShapeDtypeStruct`s. An index into its leaves names
            either a moment of one of `leaves` or one of the small arrays called scalars here.
        leaves: One entry for each trained leaf, in order. None if the leaf never moves.
    """

    def __init__(
        self,
        state_types: PyTree,
        leaves: list[FusedLeaf | None],
        formulas: Sequence[Formula | None],
        max_norm: Term | None,
        initial_scalars: Mapping[int, np.ndarray],
        new_scalars: Mapping[int, Term],
        program: ScalarProgram,
    ) -> None:
        self.state_types, self.leaves = state_types, leaves
        places = {formula: i for i, formula in enumerate(dict.fromkeys(formulas))}
        self._formulas, self._places = list(places), [places[formula] for formula in formulas]
        self._max_norm, self._program = max_norm, program
        self._initial_scalars, self._new_scalars = initial_scalars, new_scalars

    def initial_scalars(self) -> dict[int, np.ndarray]:
        """Fresh copies of every leaf of the initial state that is not a moment, by index."""
        return {index: np.array(value) for index, value in self._initial_scalars.items()}

    def advance(self, scalars: Mapping[int, np.ndarray]) -> Advance:
        """The update that follows the state `scalars`, which is left as it is."""
        values = self._program(scalars)
        steps = [formula and formula.evaluate(values) for formula in self._formulas]
        return Advance(
            [steps[place] for place in self._places],
            float(values[self._max_norm].item()) if self._max_norm else None,
            {
                index: np.array(values[term], self._initial_scalars[index].dtype)
                for index, term in self._new_scalars.items()
            },
        )
