"""Two ways to run an optimizer on the host: fused in the kernel, or jitted on the CPU device."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoffload import _trees, kernel
from jaxoffload.engine.cores import Crew
from jaxoffload.kernel import chunks
from jaxoffload.model.leaves import Model
from jaxoffload.state.collect import collect
from jaxoffload.state.host_array import HostArray, pieces_of
from jaxoffload.transform.aliases import Recipe
from jaxoffload.transform.placement import on_cpu_device


class Gradient(NamedTuple):
    leaves: list[HostArray]
    scale: float  # Undoes loss scaling and clips.
    loss: float


# Updates the master weights and the state, and writes the device's next weights to the given
# arrays, with the forecast added if the flag says so.
Update = Callable[[Gradient, list[HostArray], bool], None]


class HostOptimizer(Protocol):
    state: Any  # Optax's tree, of HostArrays.

    def prepare(self, updates: int) -> Update:
        """On the main thread, once `updates` updates have ended. The worker calls the result."""


def recipe_of(optimizer: Any) -> Recipe | None:
    return optimizer.update if isinstance(optimizer.update, Recipe) else None


def state_types(optimizer: Any, model: Model, state_dtype: Any) -> Any:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, like cpu_adam(1e-3), not {optimizer!r}"
        )
    with on_cpu_device():
        state = jax.eval_shape(optimizer.init, model.master_types())
    if state_dtype is None:
        return state
    if (recipe := recipe_of(optimizer)) is None:
        raise ValueError("state_dtype needs one of jaxoffload's own optimizers, not in a chain")
    retype = lambda moment: jax.ShapeDtypeStruct(moment.shape, state_dtype)
    moments = {name: jax.tree.map(retype, getattr(state[0], name)) for name in recipe.rule.moments}
    return (state[0]._replace(**moments), *state[1:])


def _whole(leaf: Any) -> HostArray:
    stored = _trees.stored_type(leaf)
    return HostArray([kernel.zeros(stored.shape, stored.dtype)])


class FusedOptimizer:
    """One pass of the kernel. The state is that of the recipe's chain: moments, decay, rate."""

    def __init__(
        self,
        recipe: Recipe,
        types: Any,
        model: Model,
        master: list[HostArray],
        crew: Crew,
        is_compact: bool,
    ) -> None:
        self.recipe, self.master, self.crew = recipe, master, crew
        # Hyperparameters may be arrays on the device, which the worker must not wait for.
        fields = {name: np.asarray(value).item() for name, value in vars(recipe.rule).items()}
        self.rule = type(recipe.rule)(**fields)
        layouts = [leaf.layout for leaf in model.trained]
        self.moments = {}
        for name in recipe.rule.moments:
            dtype = jax.tree.leaves(getattr(types[0], name))[0].dtype
            if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
                raise ValueError(f"the kernel cannot keep {name} in {dtype}")
            self.moments[name] = crew.zeros(layouts, dtype)
        if initial := self.rule.initial_moment:
            for piece in pieces_of(itertools.chain(*self.moments.values())):
                piece.fill(initial)

        counters = (types[0]._replace(**dict.fromkeys(self.moments)), *types[1:])
        self.counters = jax.tree.map(_whole, counters)
        moments = {name: model.trained_tree(arrays) for name, arrays in self.moments.items()}
        self.state = (self.counters[0]._replace(**moments), *self.counters[1:])
        self.decayed = _selected(recipe.mask, model)

        self.positions: list[list[np.ndarray]] = []
        if is_compact:
            offsets = itertools.accumulate((layout.size for layout in layouts), initial=0)
            self.positions = [
                [
                    layout.positions(device) + np.uint64(offset)
                    for device in model.mesh.local_devices
                ]
                for layout, offset in zip(layouts, offsets, strict=False)
            ]

    def prepare(self, updates: int) -> Update:
        recipe = self.recipe
        step = _count(self.counters[0], updates) + 1
        coefficients, following = self.rule.coefficients(step), self.rule.coefficients(step + 1)
        rate = _read_schedule(recipe.learning_rate, self.counters[-1], absent=-1.0)
        decay = _read_schedule(recipe.weight_decay, self.counters[1], absent=0.0)

        def update(gradient: Gradient, out: list[HostArray], lookahead: bool) -> None:
            def update_team(slots: list[int]) -> None:
                tasks = [
                    chunks.Task(
                        gradient.leaves[i].pieces[slot],
                        [self.master[i].pieces[slot]],
                        [arrays[i].pieces[slot] for arrays in self.moments.values()],
                        out[i].pieces[slot],
                        chunks.Scalars(coefficients, rate, decay * decayed),
                        chunks.Scalars(following, rate, decay * decayed) if lookahead else None,
                        step,
                        self._positions(i, slot),
                    )
                    for i, decayed in enumerate(self.decayed)
                    for slot in slots
                ]
                chunks.update(recipe.rule.name, tasks, gradient.scale)

            self.crew.run(update_team)
            for count in pieces_of(jax.tree.leaves(self.counters)):
                count += count < np.iinfo(count.dtype).max

        return update

    def _positions(self, leaf: int, slot: int) -> chunks.Positions | None:
        if not self.positions:
            return None
        rows = self.positions[leaf][slot]
        return chunks.Positions(rows, self.master[leaf].pieces[slot].size // max(len(rows), 1), 0)


def _count(link: Any, default: int) -> int:
    counts = jax.tree.leaves(link)
    return int(counts[0].pieces[0]) if counts else default


def _read_schedule(schedule: Any, link: Any, absent: float) -> float:
    if callable(schedule):
        with on_cpu_device():
            return float(schedule(jnp.asarray(np.int32(_count(link, 0)))))
    return absent if schedule is None else float(schedule)


def _selected(mask: Any, model: Model) -> list[bool]:
    """Asks Optax which leaves a mask selects, so that every form it accepts works."""
    if mask is None:
        return [True] * len(model.trained)
    probe = optax.masked(
        optax.GradientTransformation(lambda tree: tree, optax.identity().update), mask
    )
    kept = _trees.by_name(jax.eval_shape(probe.init, model.master_types()).inner_state)
    return [leaf.name in kept for leaf in model.trained]


class JittedOptimizer:
    """Any Optax transformation. It may need whole leaves, so its state is not partitioned."""

    def __init__(self, optimizer: Any, types: Any, model: Model, master: list[HostArray]) -> None:
        self.optimizer, self.types, self.model, self.master = optimizer, types, model, master
        self.state = jax.tree.map(_whole, types)
        self._step = jax.jit(self._advance, static_argnames="lookahead")
        if model.mesh.is_multi_process:
            warnings.warn(
                "jaxoffload: only jaxoffload's own optimizers are partitioned among processes. "
                "Each process will keep this one's whole state and run its whole update.",
                stacklevel=1,
            )

    def initialize(self) -> None:
        params = self._tree(self.master)
        with on_cpu_device():
            self._store(jax.jit(self.optimizer.init)(params))

    def prepare(self, updates: int) -> Update:
        return self._update

    def _update(self, gradient: Gradient, out: list[HostArray], lookahead: bool) -> None:
        params, grads = self._tree(self.master), self._tree(gradient.leaves)
        scale, loss = np.float32(gradient.scale), np.float32(gradient.loss)
        with on_cpu_device():
            state = jax.tree.map(
                lambda x, like: _trees.from_numpy(x.pieces[0], like), self.state, self.types
            )
            # Nothing is written until all is computed, so a failure leaves the state as it was.
            params, ahead, state = jax.block_until_ready(
                self._step(params, state, grads, scale, loss, lookahead=lookahead)
            )
            self._store(state)
        for arrays, tree in ((self.master, params), (out, ahead if lookahead else params)):
            for array, leaf in zip(arrays, jax.tree.leaves(tree), strict=True):
                array.assign(np.asarray(leaf))

    def _advance(
        self, params: Any, state: Any, grads: Any, scale: Any, loss: Any, lookahead: bool
    ) -> tuple[Any, Any, Any]:
        grads = jax.tree.map(lambda grad: grad.astype(jnp.float32) * scale, grads)
        takes_loss = isinstance(self.optimizer, optax.GradientTransformationExtraArgs)

        def advance(params: Any, state: Any) -> tuple[Any, Any]:
            extra = {"value": loss} if takes_loss else {}
            updates, state = self.optimizer.update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        params, state = advance(params, state)
        return params, advance(params, state)[0] if lookahead else None, state

    def _tree(self, arrays: list[HostArray]) -> Any:
        return self.model.trained_tree(
            collect(array) if array.is_partitioned else array.pieces[0] for array in arrays
        )

    def _store(self, state: Any) -> None:
        jax.tree.map(lambda array, leaf: array.assign(_trees.to_numpy(leaf)), self.state, state)
