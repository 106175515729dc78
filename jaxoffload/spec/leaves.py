"""The shape of a user's parameter tree: which leaves train, and how each is laid out."""

import functools
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import KeyPath

from jaxoffload import _trees
from jaxoffload._types import PyTree
from jaxoffload.spec import sharding
from jaxoffload.spec.options import Options
from jaxoffload.state.in_files import InFiles
from jaxoffload.state.partition import Partition


@dataclass(frozen=True)
class Leaf:
    """One array among the weights: its name, type and partition, but not its values."""

    position: int  # Among all the leaves of the tree.
    name: str
    type: jax.ShapeDtypeStruct  # As given.
    partition: Partition
    is_streamed: bool
    offset: int  # How many trained elements come before it.
    in_files: InFiles | None = None  # If it is borrowed, and may be streamed from there.

    @functools.cached_property
    def row_starts(self) -> list[np.ndarray]:
        """Where in the model the rows of each local piece start, which keys random rounding."""
        devices = self.partition.mesh.local_devices
        return [self.partition.positions(x) + np.uint64(self.offset) for x in devices]

    @property
    def is_float(self) -> bool:
        return jax.dtypes.issubdtype(self.type.dtype, jnp.floating)


class ModelTree:
    """Describes the user's tree of weights. It holds no array, and never changes once built.

    Attributes:
        mesh: The user's, with automatic axes, or else one of a single device.
        trained: The floating-point arrays that `trainable` selects.
        frozen: All other arrays.
        parameters: How many elements train.
        own: The `arrays` that are not borrowed. They come first.
        constants: The leaves that are no arrays, like Equinox's functions, by name.
    """

    def __init__(self, params: PyTree, options: Options) -> None:
        self.mesh = sharding.working_mesh(options.mesh)
        self.trained: list[Leaf] = []
        self.frozen: list[Leaf] = []
        self.constants: dict[str, object] = {}
        self.parameters = 0

        leaves, self._tree = jax.tree.flatten_with_path(params)
        self._names = [jax.tree_util.keystr(path) for path, _ in leaves]
        specs = [jax.P()] * len(leaves)
        if options.mesh is not None:
            specs = sharding.leaf_specs(params, options.param_specs, self.mesh)
        wanted = _trainable_flags(options.trainable, params)

        for position, (path, value) in enumerate(leaves):
            name = self._names[position]
            if not _is_array(path, value):
                self.constants[name] = value
                continue
            if getattr(getattr(value, "dtype", None), "kind", None) in tuple("OSUMm"):
                raise TypeError(f"params{name} has dtype {value.dtype}, which JAX does not take")
            given, stored = _trees.type_of(value), _trees.stored_type(value)
            if wanted[position] and jax.dtypes.issubdtype(given.dtype, jnp.complexfloating):
                raise TypeError(f"params{name} is complex, but the Trainer trains real weights")
            trains = wanted[position] and jax.dtypes.issubdtype(given.dtype, jnp.floating)
            spec = sharding.fit_spec(name, specs[position], given.shape, self.mesh)
            # A streamed frozen leaf lies in pinned memory as given, so JAX must have its dtype.
            streamable = trains or stored.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)
            partition = Partition(stored.shape, self.mesh, spec)
            is_streamed = options.stream_params and streamable
            is_borrowed = options.borrow_frozen and is_streamed and not trains
            in_files = (
                value if is_borrowed and getattr(value, "extents", None) is not None else None
            )
            leaf = Leaf(position, name, given, partition, is_streamed, self.parameters, in_files)
            self.parameters += partition.size * trains
            (self.trained if trains else self.frozen).append(leaf)
        if not self.trained:
            selected = "" if options.trainable is None else " among those that trainable selects"
            raise ValueError(f"params has no trainable floating-point arrays{selected}")
        self.own = self.trained if options.borrow_frozen else self.arrays
        _refuse_shared_nnx_weights(params, [leaves[leaf.position][0] for leaf in self.trained])
        _warn_of_nnx_state(params, {leaf.name for leaf in self.trained})

    @property
    def arrays(self) -> list[Leaf]:
        """The trained leaves, then the frozen ones: the order of every list of weights."""
        return self.trained + self.frozen

    @property
    def platform(self) -> str | None:
        """None for a mesh that is only planned for."""
        return self.mesh.devices.flat[0].platform if isinstance(self.mesh, Mesh) else None

    def tree(self, arrays: Iterable[Any]) -> PyTree:
        """The user's tree, from values in the order of `self.arrays`."""
        return self._unflatten(self.arrays, arrays, list(map(self.constants.get, self._names)))

    def trained_tree(self, trained: Iterable[Any]) -> PyTree:
        """The tree that the optimizer sees, with None for all that does not train."""
        return self._unflatten(self.trained, trained, [None] * len(self._names))

    def master_types(self) -> PyTree:
        """The optimizer's tree, with the shapes of the trained leaves in float32."""
        return self.trained_tree(
            jax.ShapeDtypeStruct(leaf.type.shape, np.float32) for leaf in self.trained
        )

    def values(self, params: PyTree) -> list[Any]:
        """The arrays of a tree like the first, in the order of `self.arrays`."""
        for name, new in _trees.by_name(params).items():
            old = self.constants.get(name)
            if isinstance(old, int | float | str) and not np.array_equal(old, new):
                raise ValueError(
                    f"params{name} is {new!r}, but it is compiled in as {old!r}; only arrays can "
                    "change without a new Trainer"
                )
        expected = {leaf.name: leaf.type for leaf in self.arrays}
        return _trees.match("params", params, expected, ignore=self.constants.__contains__)

    def require_exact_frozen(self, values: list[Any]) -> None:
        """A frozen leaf keeps its first dtype, which must hold the new values as they are."""
        for leaf, value in [*zip(self.own, values, strict=False)][len(self.trained) :]:
            dtype = _trees.stored_type(leaf.type).dtype
            if _trees.stored_type(value).dtype == dtype:  # A lazy one need not be read.
                continue
            if ((new := _trees.to_numpy(value)).astype(dtype) != new).any():
                raise TypeError(f"params{leaf.name} is frozen as {dtype}, not as {new.dtype}")

    def _unflatten(self, leaves: list[Leaf], values: Iterable[Any], rest: list[Any]) -> PyTree:
        for leaf, value in zip(leaves, values, strict=True):
            rest[leaf.position] = value
        return self._tree.unflatten(rest)


def _is_array(path: KeyPath, value: object) -> bool:
    if isinstance(value, type):  # np.float32 has all the attributes of a lazy array.
        return False
    # A Python float in a dict or list is a weight; in a module's field, a setting like a drop rate.
    in_field = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    return isinstance(value, _trees.ARRAYS) or (isinstance(value, float) and not in_field)


def _refuse_shared_nnx_weights(params: PyTree, trained: list[KeyPath]) -> None:
    """NNX ties weights by identity, which a pytree loses: each place would train its own copy."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    holders = {path[:length] for path in trained for length in range(len(path) + 1)}
    seen: dict[int, tuple[KeyPath, object]] = {}  # The node is kept so that its id stays its own.

    def visit(path: KeyPath, node: object) -> bool:
        if isinstance(node, nnx.Variable | nnx.Module):
            first, _ = seen.setdefault(id(node), (path, node))
            if first != path and (first in holders or path in holders):
                names = " and ".join(f"params{jax.tree_util.keystr(p)}" for p in (first, path))
                raise ValueError(
                    f"{names} are one shared {type(node).__name__}, which would train as two. To "
                    "keep it tied, give the Trainer the state from `graph, state = "
                    "nnx.split(model)`, and call `nnx.merge(graph, state)` in the loss."
                )
        return False

    jax.tree.flatten_with_path(params, is_leaf=visit, is_leaf_takes_path=True)


def _warn_of_nnx_state(params: PyTree, trained: set[str]) -> None:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    is_state = lambda node: isinstance(node, nnx.BatchStat | nnx.RngCount)
    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_state):
        name = jax.tree_util.keystr(path)
        if isinstance(node, nnx.RngCount) or (is_state(node) and f"{name}.value" in trained):
            warnings.warn(
                f"jaxoffload: params{name} is an nnx.{type(node).__name__}, but what the forward "
                "pass writes to params is lost. Give the Trainer the nnx.Params alone; pass the "
                "rest to step, and return it with has_aux=True.",
                stacklevel=1,
            )
            return


def _trainable_flags(trainable: PyTree, params: PyTree) -> list[bool]:
    """For each leaf, whether the Trainer's `trainable` option selects it."""
    if isinstance(trainable, type):
        kind = trainable
        is_kind = lambda node: isinstance(node, kind)
        trainable = jax.tree.map(is_kind, params, is_leaf=is_kind)
    # A module full of booleans may be callable too.
    elif callable(trainable) and all(map(callable, jax.tree.leaves(trainable))):
        trainable = trainable(params)
    try:
        flags = jax.tree.broadcast(True if trainable is None else trainable, params)
    except ValueError as error:
        raise ValueError(f"trainable does not match params: {error}") from None
    for name, flag in _trees.by_name(flags).items():
        if np.shape(flag) != () or np.asarray(flag).dtype != bool:
            raise TypeError(f"trainable{name} must be True or False, not {flag!r}")
    return list(map(bool, jax.tree.leaves(flags)))
