"""Adapters as weights: how they start, and the whole matrices that they stand for."""

import functools
import math
import threading

import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.llm import lazy
from jaxoffload.llm.config import FACTORS
from jaxoffload.llm.model import Model


def first_params(model: Model, seed: int) -> PyTree:
    """Lazy, in a tree of the adapters alone. As in `peft`, they add nothing at first."""
    shapes, params = model.shapes(), dict[str, PyTree]()
    for number, stack in enumerate(model.config.stacks):
        for index, (module, leaves) in enumerate(sorted(shapes[stack].items())):
            if not module.endswith(FACTORS):
                continue
            shape = leaves["weight"].shape
            weight = lazy.constant(shape, np.float32, 0)
            if module.endswith(FACTORS[0]):
                deviation = (3 * shape[-1]) ** -0.5
                weight = lazy.uniform(shape, np.float32, [seed, number, index], deviation)
            params.setdefault(stack, {})[module] = {"weight": weight}
    return params


class Merged:
    """Lazy weights for `model.base`, which compute what `params` do in `model`.

    Args:
        dtype: That to which their reader rounds them.
    """

    def __init__(self, model: Model, params: PyTree, dtype: np.dtype) -> None:
        self._config, self._dtype = model.config, dtype
        self._squares, self._lock = np.zeros(2), threading.Lock()
        self.params = dict(params)
        for stack in model.config.stacks:
            own = params[stack]
            self.params[stack] = {x: self._module(own, x) for x in own if not x.endswith(FACTORS)}

    @property
    def rounding(self) -> float:
        """In what has been read: the norm of its errors over that of what the adapters add."""
        errors, added = self._squares
        return math.sqrt(errors / added) if added else 0.0

    def _module(self, modules: PyTree, name: str) -> PyTree:
        if name + FACTORS[0] not in modules:
            return modules[name]
        key = "kernel" if "kernel" in modules[name] else "weight"
        base = modules[name][key]
        factors = [modules[name + ending]["weight"] for ending in FACTORS]
        inputs_first = self._config.experts_inputs_first if base.ndim == 4 else key == "kernel"

        @functools.lru_cache(2)
        def of_layer(layer: int) -> tuple[np.ndarray, np.ndarray]:
            """[matrices, rows, rank] and [matrices, rank, columns]."""
            a, b = (x[layer].reshape(-1, *x.shape[-2:]) for x in factors)
            b = b * np.float32(self._config.tuning.scale)
            return (a.swapaxes(1, 2), b.swapaxes(1, 2)) if inputs_first else (b, a)

        (height, width), each = base.shape[-2:], math.prod(base.shape[1:-2])

        def rows(matrix: int, first: int, last: int) -> np.ndarray:
            left, right = (x[matrix % each] for x in of_layer(matrix // each))
            stored = base.read((matrix * height + first) * width, (matrix * height + last) * width)
            return self._sum(stored.reshape(-1, width), left[first:last] @ right)

        matrices = range(base.shape[0] * each)
        parts = [lazy.by_rows(width, functools.partial(rows, x)) for x in matrices]
        return modules[name] | {key: lazy.join(base.shape, np.float32, parts)}

    def _sum(self, stored: np.ndarray, added: np.ndarray) -> np.ndarray:
        total = stored.astype(np.float32) + added
        error = total.astype(self._dtype).astype(np.float32) - total
        with self._lock:
            self._squares += [np.vdot(error, error), np.vdot(added, added)]
        return total
