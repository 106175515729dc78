"""Reading a user's leaf box by box, without a whole copy where the leaf allows."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxoffload import _trees
from jaxoffload.state import boxes
from jaxoffload.state.tensor import Reader

SLICED_FROM = 1 << 22  # Elements.


def reader(leaf: Any) -> Reader:
    """A large lazy leaf that can be sliced is read a few rows at a time. Any other is read once."""
    is_lazy = isinstance(leaf, _trees.Lazy) and not isinstance(leaf, jax.Array | np.ndarray)
    if is_lazy and hasattr(leaf, "__getitem__") and math.prod(leaf.shape) >= SLICED_FROM:
        rows = functools.lru_cache(1)(lambda start, stop: np.asarray(leaf[start:stop]))
        return lambda box: rows(*box[0])[:, *boxes.index(box[1:])]
    whole = _trees.to_numpy(leaf)
    return lambda box: whole[boxes.index(box)]
