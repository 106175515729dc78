"""What crosses between the host and the device within a program, and what must move it.

A `Streamed` value stays on the host until an operation needs it. Only the transport looks at its
handle, so only the transport knows where on the host it lies. A `Term` leaves as soon as it exists.
An activation, which one scan stacks up for later ones, is both in turn.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoffload._compat import jaxprs
from jaxoffload._compat.jaxprs import Node, Scan
from jaxoffload._types import PyTree
from jaxoffload.state.partition import Partition

Arrays: TypeAlias = list[jax.Array]

SLICE = None  # In a path, for a scan that takes its operand apart or stacks its results.


@dataclass(frozen=True)
class Crossing(abc.ABC):
    """A leaf on the host, and a value of the program that is made of it or goes into it.

    Attributes:
        path: The operations and the scans between the two, from the leaf on.
    """

    leaf: int
    partition: Partition
    path: tuple[Node | None, ...] = ()

    def through(self, step: Node | None) -> Self:
        return replace(self, path=(*self.path, step))

    @property
    def axes(self) -> list[int]:
        """The leaf's axes across which the scans slice it, from the outermost in."""
        left, sliced = list(range(len(self.partition.shape))), []
        for step in self.path:
            if step is SLICE:
                sliced.append(left.pop(0))
            else:
                left = [left[axis] for axis in self._axis_order(step)]
        return sliced

    @abc.abstractmethod
    def _axis_order(self, node: Node) -> Sequence[int]:
        """The axes on the leaf's side of the node, as its other side has them."""

    def _steps(self) -> list[Node | None]:
        """A slice is sharded as its leaf's partition says, whatever constrained the stack."""
        return [
            step
            for i, step in enumerate(self.path)
            if not (step and step.name == jaxprs.SHARDING_CONSTRAINT and SLICE in self.path[i:])
        ]


@dataclass(frozen=True, kw_only=True)
class Streamed(Crossing):
    """A value that is still on the host. The operations of its path wait for its arrival."""

    dtype: DTypeLike  # On the device, before those.
    handle: Any  # What the program was given in the leaf's place.

    def value_of(self, fetched: jax.Array) -> jax.Array:
        for step in self._steps():
            fetched = fetched[0] if step is SLICE else step.bind(fetched)[0]
        return fetched

    def _axis_order(self, node: Node) -> Sequence[int]:
        return node.axis_order or ()


@dataclass(frozen=True)
class Term(Crossing):
    """A value that adds to a leaf's gradient."""

    def to_send(self, value: jax.Array) -> jax.Array:
        value = jnp.asarray(value)
        for step in reversed(self._steps()):
            value = value[None] if step is SLICE else step.bind(value)[0]
        return value

    def _axis_order(self, node: Node) -> Sequence[int]:
        return np.argsort(node.axis_order or ()).tolist()


class Loop(NamedTuple):
    """A scan that takes a layer of each of `fetches` and gives one of each of `sends`.

    `body(carry, slices, fetched)` returns the next carry, its other outputs, and the layers to
    send. A layer keeps its stack's dimensions, with a length of one along its first axis.
    """

    scan: Scan
    body: Callable[[Arrays, PyTree, Arrays], tuple[Arrays, PyTree, Arrays]]
    carry: Arrays
    resident: PyTree  # The stacked inputs that are on the device, of which `slices` are taken.
    fetches: list[Streamed]
    sends: list[Term]


class Transport(abc.ABC):
    """How one program's arrays cross. Its methods are traced, in the order of the program.

    What it fetches is in the dtype and the sharding that the devices compute with, and so is what
    it is given to send. For each gradient it returns a result, if it needs the step to return one.
    """

    # Whether a layer may lie across any axis, and a gradient may arrive in several terms. Then its
    # loops list no transfers: their bodies call `fetch` and `send` for slices, at any depth.
    host_indexes_and_adds: ClassVar[bool] = False

    @abc.abstractmethod
    def moves_layers(self, partition: Partition, axes: Sequence[int]) -> bool:
        """Whether a leaf can travel in slices across these axes, one for each loop."""

    def hold(self, partition: Partition, dtype: DTypeLike) -> int:
        """Sets host memory aside for an activation, and numbers it like a leaf."""
        raise NotImplementedError("only the direct route offloads activations")

    @abc.abstractmethod
    def fetch(self, weight: Streamed) -> jax.Array:
        """The leaf, with a length of one along each of `weight.axes`."""

    @abc.abstractmethod
    def send(self, term: Term, grad: jax.Array) -> jax.Array | None:
        """Sends a gradient, likewise."""

    @abc.abstractmethod
    def loop(self, loop: Loop) -> tuple[Arrays, PyTree, Sequence[jax.Array | None]]:
        """Returns the last carry, the other outputs stacked, and a result for each term."""

    @abc.abstractmethod
    def barrier(self, values: list[Any]) -> list[Any]:
        """An optimization barrier for arrays and `Streamed` values, which no fetch may overtake."""

    @abc.abstractmethod
    def receipt(self) -> PyTree:
        """What the finished program must return beside its results."""
