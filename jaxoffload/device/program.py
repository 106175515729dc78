"""What the device runs: forward and backward, or a function to evaluate."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxoffload import _trees
from jaxoffload.device import rewrite
from jaxoffload.device.compiling import jit_for
from jaxoffload.device.route import Route
from jaxoffload.model import sharding
from jaxoffload.model.leaves import Leaf, Model
from jaxoffload.model.options import Options

EVALUATORS_KEPT = 16


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any


def wrap_arguments(args: Any, place: Callable[[Any], Any]) -> Any:
    """Arrays and numbers are traced. Anything else, such as a flag or a string, is a constant."""

    def wrap(leaf: Any) -> Any:
        traced = isinstance(leaf, (*_trees.ARRAYS, int, float, complex)) and type(leaf) is not bool
        return place(leaf) if traced else _Static(leaf)

    return jax.tree.map(wrap, args)


def _unwrap_arguments(args: Any) -> Any:
    is_static = lambda x: isinstance(x, _Static)
    return jax.tree.map(lambda x: x.value if is_static(x) else x, args, is_leaf=is_static)


class Program:
    """Both functions take the weights in the order of `model.arrays`; streamed ones are pinned."""

    def __init__(self, loss_fn: Callable, model: Model, options: Options, route: Route) -> None:
        self.loss_fn, self.model, self.options, self.route = loss_fn, model, options, route
        self.late: list[str] = []  # Once traced: the gradients that a loop builds up whole.
        self._jit = jit_for(model.platform)
        results = [route.result_sharding(i) for i in range(len(model.trained))]
        replicated = jax.NamedSharding(model.mesh, jax.P())
        self.step = self._jit(self._step, out_shardings=(results, replicated, None))
        self._evaluators: dict[Any, Callable] = {}

    def run(self, jitted: Callable, *operands: Any, args: Any) -> Any:
        """Calls `step` or an evaluator, with the user's `args` last, and waits for it."""
        args = wrap_arguments(args, lambda leaf: sharding.place_argument(leaf, self.model.mesh))
        with self.scope():
            return jax.block_until_ready(jitted(*operands, args))

    def scope(self) -> Any:
        """Lets the user's code name the mesh's axes."""
        mesh = self.model.mesh if self.options.mesh is not None else None
        if isinstance(mesh, jax.sharding.AbstractMesh):
            return jax.sharding.use_abstract_mesh(mesh)
        return jax.set_mesh(mesh)

    def evaluator(self, fn: Callable) -> Callable:
        try:
            key = hash(fn), fn
        except TypeError:
            key = id(fn), id  # The evaluator keeps `fn` alive, so its id stays its own.
        evaluator = self._evaluators.pop(key, None) or self._jit(
            lambda weights, args: self._evaluate(fn, weights, args)
        )
        self._evaluators[key] = evaluator
        if len(self._evaluators) > EVALUATORS_KEPT:
            del self._evaluators[next(iter(self._evaluators))]
        return evaluator

    def device_type(self, leaf: Leaf) -> jax.ShapeDtypeStruct:
        """The leaf as the user's function sees it, but for random keys, which travel as bits."""
        dtype = self.options.compute_dtype if leaf.is_float else _trees.stored_type(leaf.type).dtype
        return jax.ShapeDtypeStruct(
            leaf.layout.shape,
            jax.dtypes.canonicalize_dtype(dtype),
            sharding=leaf.layout.device_sharding,
        )

    def _step(self, weights: list[jax.Array], scale: jax.Array, args: Any) -> tuple[Any, ...]:
        count = len(self.model.trained)

        def scaled_loss(trained: list[jax.Array], frozen: list[jax.Array]) -> tuple[Any, Any]:
            result = self.loss_fn(self._params(trained + frozen), *_unwrap_arguments(args))
            loss, aux = _split_result(result, self.options.has_aux)
            return loss.astype(jnp.float32) * scale if self.options.scales_loss else loss, (
                loss,
                aux,
            )

        def gradients(weights: list[jax.Array]) -> tuple[Any, ...]:
            grads, rest = jax.grad(scaled_loss, has_aux=True)(weights[:count], weights[count:])
            return grads, *rest

        sinks = {
            i: rewrite.Sink(functools.partial(self.route.send, i), not leaf.layout.splits_layers)
            for i, leaf in enumerate(self.model.trained)
        }
        results, late = self._emit(gradients, weights, sinks)
        self.late = [self.model.trained[i].name for i in late]
        return results

    def _evaluate(self, fn: Callable, weights: list[jax.Array], args: Any) -> Any:
        run = lambda weights: fn(self._params(weights), *_unwrap_arguments(args))
        return self._emit(run, weights, {})[0] if self.options.stream_params else run(weights)

    def _params(self, weights: Sequence[jax.Array]) -> Any:
        leaves = self.model.arrays
        return self.model.tree(map(_trees.from_numpy, weights, (leaf.type for leaf in leaves)))

    def _emit(
        self, fn: Callable, weights: list[jax.Array], sinks: dict[int, rewrite.Sink]
    ) -> tuple[Any, list[int]]:
        leaves = self.model.arrays
        closed, results = jax.make_jaxpr(fn, return_shape=True)(list(map(self.device_type, leaves)))
        arguments = [
            rewrite.Streamed(x, leaf.layout, self.options.compute_dtype) if leaf.is_streamed else x
            for leaf, x in zip(leaves, weights, strict=True)
        ]
        values, late = rewrite.emit(closed, arguments, sinks)
        return jax.tree.structure(results).unflatten(values), late


def _split_result(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError("with has_aux=True, loss_fn must return a pair (loss, aux)")
    loss, aux = result if has_aux else (result, None)
    if not isinstance(loss, (*_trees.ARRAYS, float)) or jnp.shape(loss) != ():
        hint = "; for a pair (loss, aux), pass has_aux=True" if is_pair and not has_aux else ""
        is_array = isinstance(loss, _trees.ARRAYS)
        found = f"one of shape {loss.shape}" if is_array else f"a {type(loss).__name__}"
        raise TypeError(f"loss_fn must return a scalar loss, not {found}{hint}")
    return jnp.asarray(loss), aux
