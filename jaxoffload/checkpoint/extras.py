"""`extra`: the user's own state, as a description in JSON and the arrays that it names.

In a description, None, booleans, strings, floats, 64-bit integers and lists stand for themselves.
All else is an object: {"int": hex}, {"tuple": items}, {"dict": entries} or {"array": name}, which
for a random key has "key": its implementation. An entry is [step, key, value], where the step is
the key as it reads in a path. A pytree node of any other class is described as the dict of its
children, unless it passes for the one array that it holds, as a Variable of NNX does.
"""

import reprlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload import _trees
from jaxoffload._types import PyTree
from jaxoffload.checkpoint.reader import Checkpoint, Json
from jaxoffload.state.arrays import HostArray

ROOT = "extra"
DEEPEST = 64  # Far within Python's own limit, which the JSON parser shares.
SCALARS = (bool, int, float, str)
ABSENT = object()

Child = tuple[str, Any, PyTree]  # Its step in a path, its key, and itself.


def describe(extra: PyTree) -> tuple[Json, dict[str, HostArray]]:
    """Raises for what cannot be stored. With several processes, a collective."""
    arrays: dict[str, HostArray] = {}

    def visit(value: PyTree, name: str, depth: int) -> Json:
        if type(value) in (type(None), bool, float, str):
            return value
        if type(value) is int:
            return value if value.bit_length() < 64 else {"int": hex(value)}
        if depth > DEEPEST:
            raise TypeError(f"{name} lies over {DEEPEST} levels deep. Does it contain itself?")
        if _is_box(value):
            return visit(jax.tree.leaves(value)[0], name, depth)
        if _is_array(value):
            arrays[name] = HostArray([_to_numpy(value, name)])
            impl = {"key": str(jax.random.key_impl(value))} if _trees.is_key(value) else {}
            return {"array": name, **impl}
        if isinstance(value, SCALARS):  # A subclass, such as an enum.
            return visit(_as_builtin(value), name, depth)
        if type(value) in (list, tuple):
            items = [visit(item, f"{name}[{i}]", depth + 1) for i, item in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        if (node := _open_node(value)) is None:
            raise TypeError(
                f"{name} must be an array, a number, a string, None, or a pytree of those, not "
                f"{reprlib.repr(value)}"
            )
        entries = [
            [step, visit(_plain_key(key), name, depth + 1), visit(child, name + step, depth + 1)]
            for step, key, child in node[0]
        ]
        return {"dict": entries}

    return visit(extra, ROOT, 0), arrays


def read(checkpoint: Checkpoint, like: PyTree = None) -> PyTree:
    """What was saved as `extra`: as it was described, or in the tree of `like`."""
    rebuilder, description = _Rebuilder(checkpoint), checkpoint.extra_description
    value = rebuilder.rebuild(like, ABSENT if description is None else description, ROOT)
    checkpoint.refuse(rebuilder.problems)
    return value


class _Rebuilder:
    """Turns a description back into values, and collects the ways in which a template differs.

    Format 1 has no descriptions: there, a template's leaves are found by their names alone.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._types, self._read = checkpoint.types, checkpoint.read
        self.problems: list[str] = []

    def _plain(self, stored: Json) -> PyTree:
        match stored:
            case list():
                return list(map(self._plain, stored))
            case {"int": digits}:
                return int(digits, 16)
            case {"tuple": items}:
                return tuple(map(self._plain, items))
            case {"dict": entries}:
                return {self._plain(key): self._plain(value) for _, key, value in entries}
            case {"array": name, "key": impl}:
                return jax.random.wrap_key_data(jnp.asarray(self._read(name)), impl=impl)
            case {"array": name}:
                return self._read(name)
        return stored

    def rebuild(self, like: PyTree, stored: Json, name: str) -> PyTree:
        if like is None or (type(like) in (dict, list, tuple) and not like):
            return like if stored is ABSENT else self._plain(stored)
        if _is_box(like) and not _stored_children(stored) and f"{name}.value" not in self._types:
            return jax.tree.map(lambda leaf: self._leaf(leaf, stored, name), like)
        if (node := _open_node(like)) is None:
            return self._leaf(like, stored, name)
        if stored is None:
            return None

        children, close = node
        found = _stored_children(stored)
        if type(like) is list and isinstance(stored, list) and len(stored) != len(like):
            return self._plain(stored)  # A list may have any length.
        return close(
            [self.rebuild(x, found.get(step, ABSENT), name + step) for step, _, x in children]
        )

    def _leaf(self, like: PyTree, stored: Json, name: str) -> PyTree:
        if not (_is_array(like) or isinstance(like, SCALARS)):
            raise TypeError(
                f"{name} must be an array, a number, a string or None, not {reprlib.repr(like)}"
            )
        if stored is ABSENT and name not in self._types:
            self.problems.append(f"it lacks {name}")
            return like
        value = self._read(name) if name in self._types else self._plain(stored)
        if value is None:
            return None

        if _is_array(like):
            wanted: PyTree = _trees.stored_type(like)
            if isinstance(value, int | float):
                value = np.asarray(value)
            if _describe_type(value) == _describe_type(wanted):
                return _trees.from_numpy(value, like)
        else:
            wanted = _as_builtin(like)
            if isinstance(value, np.ndarray) and value.shape == () and jnp.isrealobj(value):
                value = value.item()
            if type(value) is type(wanted):
                return type(like)(value)
        self.problems.append(
            f"{name} is {_describe_type(value)} there, but {_describe_type(wanted)} here"
        )
        return like


def _to_numpy(leaf: Any, name: str) -> np.ndarray:
    _trees.require_values(name, leaf)
    array = np.asarray(_trees.to_numpy(leaf), order="C")
    if array.dtype.kind in "OSUTMm" or array.dtype.type is np.void:
        raise TypeError(f"{name} has dtype {array.dtype}; an array must hold numbers or booleans")
    return array


def _open_node(node: PyTree) -> tuple[list[Child], Callable[[list[PyTree]], PyTree]] | None:
    """A node's children, and the function that makes one like it from others. None for a leaf."""
    is_leaf = jax.tree_util.all_leaves([node])
    if type(node) is dict or (is_leaf and isinstance(node, dict)):  # JAX would sort the keys.
        close = lambda values: dict(zip(node, values, strict=True))
        return [(f"[{key!r}]", key, child) for key, child in node.items()], close
    if is_leaf:
        return None
    pairs, tree = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(str(step), _key_of(step), child) for (step,), child in pairs], tree.unflatten


def _key_of(step: Any) -> Any:
    return next((getattr(step, a) for a in ("key", "name", "idx") if hasattr(step, a)), str(step))


def _plain_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    key = key.item() if isinstance(key, np.generic) else key
    return _as_builtin(key) if isinstance(key, SCALARS) else None if key is None else str(key)


def _stored_children(stored: Json) -> dict[str, Json]:
    match stored:
        case list(items) | {"tuple": items}:
            return {f"[{i}]": item for i, item in enumerate(items)}
        case {"dict": entries}:
            return {step: value for step, _, value in entries}
    return {}


def _as_builtin(value: bool | int | float | str) -> bool | int | float | str:
    if isinstance(value, str):
        return str.__str__(value)  # An enum's own `__str__` gives its name.
    return next(kind(value) for kind in SCALARS if isinstance(value, kind))


def _is_array(value: Any) -> bool:
    return isinstance(value, _trees.ARRAYS) and not isinstance(value, str)  # np.str_ is both.


def _is_box(value: Any) -> bool:
    return _is_array(value) and not jax.tree_util.all_leaves([value])


def _describe_type(value: Any) -> str:
    if isinstance(value, np.ndarray | jax.ShapeDtypeStruct):
        return f"{value.dtype.name}{value.shape}"
    return type(value).__name__
