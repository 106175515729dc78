"""The direct route's transport: a custom call for each transfer, and the list of what they move.

The calls run in a known order, so the host can tell which layer each one means. It does the
indexing, the prefetching and the adding.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoffload._types import PyTree
from jaxoffload.device.launch import Executables
from jaxoffload.device.transport import Arrays, Crossing, Loop, Streamed, Term, Transport
from jaxoffload.ffi import calls
from jaxoffload.kernel.link import ACTIVATIONS, FETCH, Transfer
from jaxoffload.state.partition import Partition

# A layer that lies on the host in many short runs would take longer than the whole stack.
SHORT_RUN, MOST_SHORT_RUNS = 64, 1 << 16
ALIGNMENT = 256  # Of each activation on the host.


@jax.tree_util.register_static
@dataclass(eq=False)
class TransferSchedule(Executables):
    """All that one run of a program moves, in order. It is a static result of the program."""

    transfers: list[Transfer] = field(default_factory=list)


class _Site(NamedTuple):
    """A call in the program's text."""

    number: int
    leaf: int
    term: int
    partition: Partition
    axes: Sequence[int]  # Of which the loops around it each take an index.

    def transfer(self, indices: Sequence[int]) -> Transfer:
        """Its elements lie in rows, which run across the other axes before the last of `axes`."""
        shape = self.partition.piece_shape
        stride = lambda axis: math.prod(shape[axis + 1 :])
        first = sum(index * stride(axis) for index, axis in zip(indices, self.axes, strict=True))
        width, across = stride(max(self.axes, default=-1)), _axes_of_rows(self.axes)
        rows = math.prod(shape[axis] for axis in across)
        pitch = stride(across[-1]) if across else width
        return Transfer(self.number, self.leaf, self.term, first, rows, width, pitch)


class _Repeat(NamedTuple):
    """A loop in the program's text."""

    order: range
    body: list["_Site | _Repeat"]


def _axes_of_rows(axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(max(axes, default=0)) if axis not in axes]


class DirectTransport(Transport):
    """Each call takes the ticket that the one before it gave, which keeps them in order."""

    host_indexes_and_adds: ClassVar[bool] = True

    def __init__(self, dtypes: Sequence[DTypeLike]) -> None:
        self.schedule = TransferSchedule()
        self._dtypes = list(dtypes)  # Of the leaves on the host, and then of the activations.
        self._places: dict[int, int] = {}  # Where each activation's bytes begin on the host.
        self._ticket, self._sites = calls.first_ticket(), 0
        self._text: list[_Site | _Repeat] = []  # Of the program, or of the body being traced.
        self._terms = collections.Counter[int]()  # How many of each gradient's have been sent.

    def moves_layers(self, partition: Partition, axes: Sequence[int]) -> bool:
        if partition.is_flat or not partition.size:
            return False
        across = _axes_of_rows(axes)
        if across and across[-1] - across[0] >= len(across):  # The rows would need two pitches.
            return False
        first = _Site(0, 0, FETCH, partition, axes).transfer([0] * len(axes))
        is_quick = first.width >= SHORT_RUN or first.rows <= MOST_SHORT_RUNS
        return is_quick and all(partition.piece_shape[x] == partition.shape[x] for x in axes)

    def hold(self, partition: Partition, dtype: DTypeLike) -> int:
        size = math.prod(partition.piece_shape) * np.dtype(dtype).itemsize
        self._places[number := len(self._dtypes)] = self.schedule.activation_bytes
        self.schedule.activation_bytes += size + -size % ALIGNMENT
        self._dtypes.append(dtype)
        return number

    def fetch(self, weight: Streamed) -> jax.Array:
        partition = weight.partition
        if not partition.size:
            return jnp.zeros(partition.shape, weight.dtype)
        site = self._site(weight, FETCH)
        shape = [1 if axis in site.axes else n for axis, n in enumerate(partition.piece_shape)]
        like = jax.ShapeDtypeStruct(shape, self._dtypes[site.leaf])
        call = functools.partial(calls.fetch, site=site.number, like=like)
        fetch = _on_each_device(call, partition, jax.P(), (jax.P(), partition.host_spec))
        self._ticket, pieces = fetch(self._ticket)
        return partition.gather(pieces).astype(weight.dtype)

    def send(self, term: Term, grad: jax.Array) -> None:
        partition = term.partition
        if not partition.size:
            return
        site = self._site(term, self._terms[term.leaf])
        self._terms[term.leaf] += 1
        call = functools.partial(calls.send, site=site.number)
        send = _on_each_device(call, partition, (jax.P(), partition.host_spec), jax.P())
        if term.leaf in self._places and partition.mesh.size > 1:
            # Otherwise the host's finer split would spread back into forward's arithmetic.
            grad = jax.lax.with_sharding_constraint(grad, partition.device_sharding)
        self._ticket = send(self._ticket, partition.scatter(grad))

    def loop(self, loop: Loop) -> tuple[Arrays, PyTree, list[None]]:
        outer, terms = self._text, self._terms

        def body(state: PyTree, slices: PyTree) -> tuple[PyTree, PyTree]:
            self._text, self._terms = [], terms.copy()  # JAX may trace a body twice.
            self._ticket, carry = state
            carry, ys, _ = loop.body(carry, slices, [])
            return (self._ticket, carry), ys

        (self._ticket, carry), ys = loop.scan.run(body, (self._ticket, loop.carry), loop.resident)
        self._text = [*outer, _Repeat(loop.scan.order, self._text)]
        return carry, ys, []

    def barrier(self, values: list[Any]) -> list[Any]:
        arrays = [x for x in values if not isinstance(x, Streamed)]
        self._ticket, arrays = jax.lax.optimization_barrier((self._ticket, arrays))
        return [x if isinstance(x, Streamed) else arrays.pop(0) for x in values]

    def receipt(self) -> PyTree:
        self._book(self._text, ())
        return self._ticket, self.schedule

    def _site(self, crossing: Crossing, term: int) -> _Site:
        self._sites += 1
        site = _Site(self._sites, crossing.leaf, term, crossing.partition, crossing.axes)
        self._text.append(site)
        return site

    def _book(self, text: Sequence[_Site | _Repeat], indices: tuple[int, ...]) -> None:
        """Unrolls the loops."""
        for entry in text:
            if isinstance(entry, _Repeat):
                for index in entry.order:
                    self._book(entry.body, (*indices, index))
                continue
            transfer = entry.transfer(indices)
            size = transfer.rows * transfer.width * np.dtype(self._dtypes[entry.leaf]).itemsize
            if (place := self._places.get(entry.leaf)) is not None:
                first = place + sum(indices) * size
                transfer = Transfer(entry.number, ACTIVATIONS, entry.term, first, 1, size, size)
            self.schedule.transfers.append(transfer)
            if entry.term == FETCH:
                self.schedule.fetched_bytes += size
            else:
                self.schedule.sent_bytes += size


def _on_each_device(call: Callable, partition: Partition, operands: Any, results: Any) -> Callable:
    if partition.mesh.size == 1:
        return call
    return jax.shard_map(
        call, mesh=partition.mesh, in_specs=operands, out_specs=results, check_vma=False
    )
