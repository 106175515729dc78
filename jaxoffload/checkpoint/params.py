"""A checkpoint's weights, without a Trainer."""

import math
import operator
import os
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxoffload import _host, _trees
from jaxoffload._types import PyTree
from jaxoffload.checkpoint import manifest
from jaxoffload.checkpoint.directory import newest
from jaxoffload.checkpoint.reader import Checkpoint
from jaxoffload.state.boxes import Box

GROUP = "params"


class StoredArray:
    """An array in a checkpoint. `np.asarray` reads and checks all of it, and an index only a part.

    It holds no values, so each use reads the disk again.
    """

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._name = checkpoint, name
        self.shape, self.dtype = checkpoint.types[name].shape, checkpoint.types[name].dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"{self._name} is on the disk, so reading it makes a copy")
        return self._checkpoint.read(self._name, dtype=dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        """Takes integers, slices and an ellipsis, as NumPy does."""
        items = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = [slice(None)] * (self.ndim - len(items) + (at < len(items)))
        if len(items) > self.ndim:
            raise IndexError(f"{self._name} has only {self.ndim} axes")
        axes = [self._select(item, length) for item, length in zip(items, self.shape, strict=True)]
        values = self._checkpoint.read(self._name, tuple(span for span, _ in axes))
        return values[tuple(rest for _, rest in axes)]

    def read_box(self, box: Box) -> np.ndarray:
        return self._checkpoint.read(self._name, box)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._name} is a scalar, which has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self._name}: {self.dtype}{self.shape} in {self._checkpoint.path}>"

    def _select(self, item: Any, length: int) -> tuple[tuple[int, int], int | slice]:
        """The span of one axis to read, and what to take from that."""
        if isinstance(item, slice):
            chosen = range(length)[item]
            first, last = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
            return (first, last + 1), slice(None, None, chosen.step)
        if np.ndim(item) or np.asarray(item).dtype.kind not in "iu":
            raise TypeError(f"{self._name} takes integers and slices; np.asarray reads all of it")
        if not -length <= (position := operator.index(item)) < length:
            raise IndexError(f"{self._name} has shape {self.shape}, so {position} is out of range")
        return (position % length, position % length + 1), 0


def read_params(directory: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """The weights in a Trainer's checkpoint, each of which is read only when it is used.

        weights = jaxoffload.read_params("run")
        first_layer = weights["['layers']"][0]

        params = jaxoffload.read_params("run", like=jax.eval_shape(init))
        trainer = jaxoffload.Trainer(loss_fn, params, another_optimizer)

    A leaf has `shape` and `dtype`: float32 if it was trained, and as it was given if frozen.
    `np.asarray(leaf)` reads it, and integers and slices read a part of it. Either checks what it
    reads, and raises `CheckpointError` if that is damaged.

    Args:
        directory: A checkpoint, or a directory whose newest checkpoint is meant.
        like: A tree of the weights or of some of them, with arrays or `jax.ShapeDtypeStruct`s of
            the right shapes. Its other leaves, such as functions, come back as they are.

    Returns:
        A tree like `like`. Without one, a flat dict by path, as `jax.tree_util.keystr` spells it.

    Raises:
        FileNotFoundError: There is no checkpoint.
        CheckpointError: It is damaged, or lacks a leaf of `like`, or has it in another shape.
    """
    checkpoint = manifest.read(newest(_host.local_path(directory, "checkpoints")), uncached=True)
    names = [name for name in checkpoint.types if name.startswith(GROUP)]
    checkpoint.hold(names)
    if like is None:
        return {name.removeprefix(GROUP): StoredArray(checkpoint, name) for name in names}

    # NNX boxes some arrays and not others, so a box's own field is not part of a name.
    unboxed = {name.removesuffix(".value"): name for name in names}
    problems = []

    def find(path: tuple[Any, ...], leaf: Any) -> Any:
        name = GROUP + jax.tree_util.keystr(path)
        if name not in checkpoint.types:
            name = unboxed.get(name.removesuffix(".value"), name)
        is_array = isinstance(leaf, _trees.ARRAYS)
        if name not in checkpoint.types or not (is_array or isinstance(leaf, float)):
            problems.extend([f"it lacks {name}"] * is_array)
            return leaf
        stored, shape = StoredArray(checkpoint, name), _trees.stored_type(leaf).shape
        if stored.shape != shape:
            problems.append(f"{name} has shape {stored.shape} there, but {shape} here")
            return leaf
        return _trees.from_numpy(np.asarray(stored), leaf) if _trees.is_key(leaf) else stored

    params = jax.tree.map_with_path(find, like)
    checkpoint.refuse(problems)
    return params
