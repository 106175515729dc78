"""Which of a job's weights train, and how a Trainer holds the others."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.llm import lazy
from jaxoffload.llm.model import Model

IDLE = "idle"  # A Trainer needs some weight to train, even where it only evaluates.


class Roles(NamedTuple):
    """It repeats what two equal models may differ in, so that it can key a cache."""

    model: Model
    stored_dtype: np.dtype
    is_widened: bool
    is_evaluation: bool

    @classmethod
    def of(cls, model: Model, is_evaluation: bool) -> Self:
        return cls(model, model.stored_dtype, model.storage.is_widened, is_evaluation)

    @property
    def borrows(self) -> bool:
        """Whether the frozen weights are only read, and no checkpoint holds them."""
        return self.is_evaluation or bool(self.model.config.tuning.rank)

    @property
    def trained(self) -> int:
        """How many parameters are."""
        return _trained(self)

    def trains(self, params: PyTree) -> PyTree:
        if self.is_evaluation:
            return {key: key == IDLE for key in params}
        return self.model.trains(params)

    def held(self, params: PyTree, compute_dtype: str) -> PyTree:
        """From lazy weights as they are stored. A frozen one that an export passes on stays so."""

        def held(trains: bool, weight: lazy.LazyWeight) -> lazy.LazyWeight:
            if trains:
                return lazy.cast(weight, np.float32)
            is_too_wide = self.borrows and weight.dtype.itemsize > np.dtype(compute_dtype).itemsize
            return lazy.cast(weight, compute_dtype) if is_too_wide else weight

        if self.is_evaluation:
            params = params | {IDLE: lazy.constant((1,), np.float32, 0)}
        return jax.tree.map(held, jax.tree.broadcast(self.trains(params), params), params)

    def types(self, compute_dtype: str) -> PyTree:
        """What `held` will return, as far as config.json tells."""

        def stored(leaf: jax.ShapeDtypeStruct) -> lazy.LazyWeight:
            is_packed = self.is_widened and leaf.ndim == 4
            weight = lazy.constant(leaf.shape, self.stored_dtype, 0)
            return weight if is_packed else dataclasses.replace(weight, extents=())

        return self.held(jax.tree.map(stored, self.model.shapes()), compute_dtype)


@functools.lru_cache(16)
def _trained(roles: Roles) -> int:
    if roles.is_evaluation:
        return 0
    shapes = roles.model.shapes()
    sizes = jax.tree.map(lambda x, trains: x.size * trains, shapes, roles.trains(shapes))
    return sum(jax.tree.leaves(sizes))
