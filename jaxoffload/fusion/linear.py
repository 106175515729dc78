"""Reads a leaf's update as multiples of a rule's direction and of the weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxoffload._compat import terms
from jaxoffload._compat.terms import Call, Term
from jaxoffload.fusion.trace import NotFusable, author

Product = tuple[Term, ...]  # Of scalars. The empty product is 1.

_ZERO, _MINUS_ONE = (Term((), np.dtype("f"), constant=np.array(x, "f")) for x in (0, -1))


@dataclass(frozen=True)
class Linear:
    """`rate * (direction + sum(early_decay) * weight) + sum(late_decay) * weight`."""

    rate: Product = (_ZERO,)
    early_decay: tuple[Product, ...] = ()
    late_decay: tuple[Product, ...] = ()

    @property
    def has_direction(self) -> bool:
        return _ZERO not in self.rate

    @property
    def factors(self) -> list[Term]:
        return [x for part in (self.rate, *self.early_decay, *self.late_decay) for x in part]

    def evaluate(self, numbers: Mapping[Term, float]) -> tuple[float, float, float]:
        """The rate, the early decay and the late decay."""
        number, early, late = numbers.__getitem__, 0.0, 0.0
        for product in self.early_decay:
            early += math.prod(map(number, product))
        for product in self.late_decay:
            late += math.prod(map(number, product))
        return math.prod(map(number, self.rate), start=1.0), early, late

    def times(self, factor: Term) -> "Linear":
        late_decay = tuple((*product, factor) for product in self.late_decay)
        return Linear((*self.rate, factor), self.early_decay, late_decay)

    def plus(self, decay: tuple[Product, ...]) -> "Linear":
        if self.rate:
            return replace(self, late_decay=self.late_decay + decay)
        return replace(self, early_decay=self.early_decay + decay)


def read_update(update: Term, weight: Term, rule: Call | None, name: str) -> Linear:
    """`rule` is the call that advances the moments of this leaf, whose path is `name`."""

    def read(term: Term) -> Linear:
        if term is weight:
            return Linear(late_decay=((),))
        if rule and term is rule.results[0]:
            return Linear(rate=())
        if _is_zero(term):
            return Linear()

        match term.operation, term.operands:
            case terms.CONVERT, (x,) if term.dtype in (np.float32, np.float64):
                return read(x)
            case terms.NEGATE, (x,):
                return read(x).times(_MINUS_ONE)
            case terms.MULTIPLY, (x, y):
                factor, rest = (y, x) if x.reads_data else (x, y)
                if factor.scalar and not factor.reads_data:
                    return read(rest).times(factor.scalar)
            case terms.ADD | terms.SUBTRACT, (x, y) if all(
                z.reads_data or _is_zero(z) for z in (x, y)
            ):
                first = read(x)
                second = read(y) if term.operation == terms.ADD else read(y).times(_MINUS_ONE)
                if not second.has_direction:
                    return first.plus(second.late_decay)
                if not first.has_direction:
                    return second.plus(first.late_decay)
        raise NotFusable(
            f"{author(term)} does more to the update of {name} than to scale it or add weight "
            "decay, by numbers that depend only on the step"
        )

    if rule is None and not _is_zero(update):
        raise NotFusable(f"{name} is updated, but not by one of jaxoffload's transformations")
    if update.shape != weight.shape:
        raise NotFusable(f"the update of {name} does not have the shape of that leaf")
    return read(update)


def _is_zero(term: Term) -> bool:
    if term.reads_data:
        return False
    if term.operation in (terms.MULTIPLY, terms.NEGATE, terms.BROADCAST, terms.CONVERT):
        return any(map(_is_zero, term.operands))
    return term.constant is not None and not term.constant.any()
