"""What an object holds, at any depth, in a form that shows later whether it has changed."""

import array
import collections
import contextlib
import enum
import functools
import hashlib
import logging
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype)
# Code and services, whose insides are no more the caller's data than a global variable is.
_CLOSED = (type, types.ModuleType, types.FunctionType, logging.Logger, jax.sharding.Mesh)
_BUFFERS = (np.ndarray, bytearray, memoryview, array.array)


@dataclass(frozen=True)
class Part:
    """Something inside an object. Two are equal if nothing has changed at this level."""

    mark: object
    is_array: bool = False
    alive: object = field(default=None, compare=False)  # Keeps an id in `mark` from being reused.


def contents(value: object) -> dict[str, Part]:
    """Every part of the value, by a path like ".inputs['mask']". NumPy's arrays are hashed."""
    return {path: _part(part) for path, part in walk(value)}


def walk(value: object) -> Iterator[tuple[str, object]]:
    """The value and all that it holds, with their paths. Each container is entered once."""
    pending, entered = collections.deque([("", value)]), set()
    while pending:
        path, part = pending.popleft()
        yield path, part
        if not (isinstance(part, PLAIN) or _is_array(part) or id(part) in entered):
            entered.add(id(part))
            pending += ((path + step, child) for step, child in _children(part))


def attributes(value: object) -> dict[str, object]:
    """Those in `__dict__` and those in `__slots__`."""
    state = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, (jax.Array, *_BUFFERS)) or hasattr(type(value), "__dlpack__")


def _children(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, _CLOSED) or _is_trainer(value):
        return
    if isinstance(value, dict | types.MappingProxyType):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple | set | frozenset | collections.deque | np.ndarray):
        items = value.flat if isinstance(value, np.ndarray) else value
        yield from ((f"[{i}]", item) for i, item in enumerate(list(items)))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
        return
    yield from ((f".{name}", item) for name, item in attributes(value).items())


def _is_trainer(value: object) -> bool:
    """Its state is the size of the model, and changes with every step."""
    return any(kind.__module__ == "jaxoffload.trainer" for kind in type(value).__mro__)


def _part(value: object) -> Part:
    if isinstance(value, float | complex | np.generic):
        return Part((type(value), repr(value)))  # A NaN differs from itself, and -0.0 equals 0.0.
    if isinstance(value, PLAIN):
        return Part((type(value), value))
    if not _is_array(value):
        is_data = isinstance(value, dict | list | tuple | set) or (
            not callable(value) and bool(attributes(value))
        )
        return Part(type(value)) if is_data else Part(id(value), alive=value)
    if not isinstance(value, jax.Array):  # Those never change.
        # Another library's tensor may refuse to be read, on a GPU for example.
        with contextlib.suppress(TypeError, RuntimeError):
            data = np.asarray(value)
            digest = hashlib.sha1(data.tobytes(), usedforsecurity=False).digest()
            return Part((data.shape, data.dtype, digest), is_array=data.ndim > 0)
    return Part(id(value), is_array=getattr(value, "ndim", 0) > 0, alive=value)
