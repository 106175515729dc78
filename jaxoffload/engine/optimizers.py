"""The two ways to update: one pass of the kernel, or any Optax transformation, jitted.

Both hold the optimizer's state in `groups`, and update in three stages, of which only the last
changes anything: `prepare` reads the schedules, `Update.compute` takes the gradient, and the
`Write` that it returns stores the results.
"""

import functools
import itertools
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoffload import _trees
from jaxoffload._types import Optimizer, PyTree
from jaxoffload.engine.accumulator import WindowGradient
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.fusion.fused import Advance, Fused, FusedLeaf, LeafStep
from jaxoffload.kernel import chunks
from jaxoffload.kernel.pages import private_zeros
from jaxoffload.spec.leaves import ModelTree
from jaxoffload.state.arrays import HostArray, collect
from jaxoffload.state.codecs import Encoded
from jaxoffload.state.stores import Lease, Order, Store, Use
from jaxoffload.transform.placement import on_cpu_device

# It writes as it is iterated. A fused one keeps to any order, and yields the chunks that are done.
Write: TypeAlias = Callable[[Order | None], Iterable[list[Lease]]]


class Update(NamedTuple):
    """One update, with its schedules already read."""

    max_norm: float | None  # Of a clip that leads the chain, which the caller applies.
    compute: Callable[[WindowGradient, list[HostArray]], Write]  # The arrays go to the device.


class StateGroup(NamedTuple):
    """Leaves of Optax's state that are stored together, by their numbers in its flattened tree."""

    indices: Sequence[int]
    encoded: Encoded


class _MovingLeaf(NamedTuple):
    """A trained leaf that the optimizer changes."""

    fused: FusedLeaf
    master: Encoded
    moments: list[Encoded]


class FusedOptimizer:
    """The moments lie in the store. The rest of the state, such as counts, is small and in RAM."""

    def __init__(
        self,
        fused: Fused,
        model: ModelTree,
        master: list[Encoded],
        moments: list[list[StateGroup]],
        store: Store,
        cores: CoreTeams,
    ) -> None:
        self._fused, self._model, self._store, self._cores = fused, model, store, cores
        self._scalars = {i: HostArray([np.array(x)]) for i, x in fused.initial_scalars().items()}
        self.groups = [StateGroup([i], Encoded.plain(x)) for i, x in self._scalars.items()]
        self.groups += itertools.chain(*moments)
        self._leaves = {
            i: _MovingLeaf(rule, master[i], [group.encoded for group in moments[i]])
            for i, rule in enumerate(fused.leaves)
            if rule is not None
        }

    def initialize(self) -> None:
        """Gives the zeroed state the values of the optimizer's `init`."""
        for rule, _, moments in self._leaves.values():
            for field in (moment.fields[0] for moment in moments if rule.initial_moment):
                field.assign(np.broadcast_to(np.float32(rule.initial_moment), field.shape))

    def prepare(self, updates: int, forecasts: bool) -> Update:
        """With `forecasts`, the device's weights will include one more step on this gradient."""
        now = self._fused.advance({i: x.pieces[0].copy() for i, x in self._scalars.items()})
        ahead = self._fused.advance(now.scalars) if forecasts else None
        write = functools.partial(self._write, now, ahead, updates + 1)
        return Update(now.max_norm, lambda gradient, out: functools.partial(write, gradient, out))

    def _write(
        self,
        now: Advance,
        ahead: Advance | None,
        number: int,
        gradient: WindowGradient,
        out: list[HostArray],
        order: Order | None,
    ) -> Iterator[list[Lease]]:
        steps = {i: step for i, step in enumerate(now.leaves) if step}
        planes, bounds = {}, {}
        for i, (_, master, moments) in self._leaves.items():
            first, norm = moments[0], gradient.norms.leaves[i]
            planes[i] = [Use(gradient.leaves[i], writes=False)]
            planes[i] += [Use(plane) for encoded in (master, *moments) for plane in encoded.planes]
            if out[i] is not master.planes[0]:
                planes[i].append(Use(out[i], reads=False))
            bounds[i] = first.codec.bound_after(first.bound, steps[i].coefficients, norm * norm)

        def task(lease: Lease) -> chunks.Task:
            i, chunk, (grads, *arrays) = lease
            step, leaf, master = steps[i], self._model.trained[i], self._leaves[i].master
            moment = self._leaves[i].moments[0]
            weights = None if out[i] is master.planes[0] else arrays.pop()
            positions = None
            if master.codec.is_stochastic or moment.codec.is_stochastic:
                rows = leaf.row_starts[chunk.slot]
                row_length = math.prod(leaf.partition.piece_shape) // len(rows)
                positions = chunks.Positions(rows, row_length, chunk.begin)
            return chunks.Task(
                grads=grads,
                master=arrays[: len(master.planes)],
                moments=arrays[len(master.planes) :],
                out=weights,
                scalars=_scalars(step),
                forecast=_scalars(ahead.leaves[i]) if ahead else None,
                count=number if step.count is None else step.count,
                positions=positions,
                scales=(moment.codec.scale(moment.bound), moment.codec.scale(bounds[i])),
            )

        def run_kernel(leases: list[Lease], slots: list[int]) -> None:
            by_rule = defaultdict(list)
            for lease in leases:
                if lease.chunk.slot in slots:
                    by_rule[self._leaves[lease.leaf].fused.rule].append(task(lease))
            for rule, tasks in by_rule.items():
                chunks.update(rule, tasks, gradient.scale)

        def visit(leases: list[Lease]) -> None:
            self._cores.run(functools.partial(run_kernel, leases))

        def written(lease: Lease) -> Lease:
            i, chunk, arrays = lease
            if chunk.end <= out[i].pieces[chunk.slot].size:
                return lease._replace(arrays=[])
            return lease._replace(arrays=[arrays[[x.plane for x in planes[i]].index(out[i])]])

        still = (i for i in range(len(out)) if i not in self._leaves)
        yield [Lease(i, chunk, []) for i in still for chunk in out[i].chunks(sys.maxsize)]
        for leases in self._store.sweeping(planes, visit, order):
            yield list(map(written, leases))
        for i, bound in bounds.items():
            self._leaves[i].moments[0].bound = bound
        for index, value in now.scalars.items():
            self._scalars[index].pieces[0][...] = value


def _scalars(step: LeafStep | None) -> chunks.Scalars:
    assert step is not None
    return chunks.Scalars(step.coefficients, step.learning_rate, step.weight_decay)


class JittedOptimizer:
    """Runs on the CPU device. It may need whole leaves, so its state is whole, and in RAM."""

    def __init__(
        self, optimizer: Optimizer, types: PyTree, model: ModelTree, master: list[HostArray]
    ) -> None:
        self._optimizer, self._types, self._model, self._master = optimizer, types, model, master
        stored = map(_trees.stored_type, jax.tree.leaves(types))
        self._arrays = [HostArray([private_zeros(leaf.shape, leaf.dtype)]) for leaf in stored]
        self.groups = [StateGroup([i], Encoded.plain(x)) for i, x in enumerate(self._arrays)]
        self._step = jax.jit(functools.partial(_advance, optimizer), static_argnames="forecasts")
        if model.mesh.is_multi_process:
            warnings.warn(
                "jaxoffload: only jaxoffload's own optimizers are partitioned among processes. "
                "Each process will keep this one's whole state and run its whole update.",
                stacklevel=1,
            )

    def initialize(self) -> None:
        params = self._whole(self._master)
        with on_cpu_device():
            self._store(jax.jit(self._optimizer.init)(params))

    def prepare(self, updates: int, forecasts: bool) -> Update:
        return Update(None, functools.partial(self._compute, forecasts))

    def _compute(self, forecasts: bool, gradient: WindowGradient, out: list[HostArray]) -> Write:
        params, grads = self._whole(self._master), self._whole(gradient.leaves)
        scale, loss = np.float32(gradient.scale), np.float32(gradient.loss)
        with on_cpu_device():
            state = _trees.tree_from_numpy((x.pieces[0] for x in self._arrays), self._types)
            params, ahead, state = jax.block_until_ready(
                self._step(params, state, grads, scale, loss, forecasts=forecasts)
            )

        def write(_: Order | None) -> list[list[Lease]]:
            with on_cpu_device():
                self._store(state)
            for arrays, values in ((self._master, params), (out, ahead if forecasts else params)):
                for array, leaf in zip(arrays, jax.tree.leaves(values), strict=True):
                    array.assign(np.asarray(leaf))
            return []

        return write

    def _whole(self, arrays: list[HostArray]) -> PyTree:
        return self._model.trained_tree(
            collect(array) if array.is_partitioned else array.pieces[0] for array in arrays
        )

    def _store(self, state: PyTree) -> None:
        leaves = jax.tree.structure(self._types).flatten_up_to(state)
        for array, leaf in zip(self._arrays, leaves, strict=True):
            array.assign(_trees.to_numpy(leaf))


def _advance(
    optimizer: Optimizer,
    params: PyTree,
    state: PyTree,
    grads: PyTree,
    scale: jax.Array,
    loss: jax.Array,
    forecasts: bool,
) -> tuple[PyTree, PyTree, PyTree]:
    """The new weights, those of one more step if `forecasts`, and the new state."""
    grads = jax.tree.map(lambda grad: grad.astype(jnp.float32) * scale, grads)
    takes_loss = isinstance(optimizer, optax.GradientTransformationExtraArgs)

    def advance(params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        extra = {"value": loss} if takes_loss else {}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = advance(params, state)
    return params, advance(params, state)[0] if forecasts else None, state
