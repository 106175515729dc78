"""What the device runs: forward and backward, or a function to evaluate."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Wrapped

from jaxoffload import _trees
from jaxoffload._compat import ordering
from jaxoffload._compat.xla_gpu import jit_for
from jaxoffload._types import LossFn, PyTree
from jaxoffload.device import frozen, lookups, rewrite
from jaxoffload.device.arguments import Compilations, Constants, unwrap_arguments, wrap_arguments
from jaxoffload.device.launch import Launch
from jaxoffload.device.route import Route
from jaxoffload.spec import sharding
from jaxoffload.spec.leaves import Leaf, ModelTree
from jaxoffload.spec.options import Options

EVALUATORS_KEPT = 16


class Program:
    """Owns the compiled functions of one Trainer, and no training state. Use it from one thread.

    The functions take the weights in the order of `model.arrays`; for streamed ones, the route's
    handles. `find_exact` comes first. They donate nothing, so a call that fails leaves its operands
    as they were.

    Attributes:
        step: `step(weights, loss_scale, args)` returns what the route made of each gradient, the
            loss, and the loss function's `aux`.
        late: Once `step` is traced, the names of the gradients that a loop builds up whole.
    """

    def __init__(self, loss_fn: LossFn, model: ModelTree, options: Options, route: Route) -> None:
        self.loss_fn, self.model, self.options, self.route = loss_fn, model, options, route
        self.late: list[str] = []
        self._jit = jit_for(model.platform)
        results = [route.result_sharding(i) for i in range(len(model.trained))]
        # That of the receipt keeps a program on the mesh even if no operand lies there.
        self._replicated = replicated = jax.NamedSharding(model.mesh, jax.P())
        self.step = self._jit(self._step, out_shardings=((results, replicated, None), replicated))
        self._evaluators: dict[Hashable, Wrapped] = {}
        self._constants = Constants()
        self._found: dict[Hashable, dict[Hashable, frozen.Leaves]] = {}  # By function and args.
        self._exact = frozen.Leaves()  # For the call that is being prepared.
        self._step_compilations = Compilations("the step")
        self._evaluate_compilations: dict[object, Compilations] = {}

    def prepare(self, jitted: Wrapped, *operands: PyTree, args: PyTree) -> Launch:
        """A call of `step` or an evaluator, with the user's `args` last. Run it in `scope`."""
        place = functools.partial(sharding.place_argument, mesh=self.model.mesh)
        args = wrap_arguments(args, place, self._constants)
        with self.scope():
            return self.route.prepare(jitted, *operands, args)

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Lets the user's code name the mesh's axes."""
        mesh = self.model.mesh if self.options.mesh is not None else None
        if isinstance(mesh, jax.sharding.AbstractMesh):
            return jax.sharding.use_abstract_mesh(mesh)
        return jax.set_mesh(mesh)

    def evaluator(self, fn: LossFn) -> Wrapped:
        """`fn` compiled as `evaluator(weights, args)`. The most recently used ones are kept."""
        key = _key(fn)
        evaluator = self._evaluators.pop(key, None) or self._jit(
            lambda weights, args: self._evaluate(fn, weights, args),
            out_shardings=(None, self._replicated),
        )
        self._evaluators[key] = evaluator
        if len(self._evaluators) > EVALUATORS_KEPT:
            del self._evaluators[oldest := next(iter(self._evaluators))]
            if oldest != _key(self.loss_fn):
                self._found.pop(oldest, None)
        return evaluator

    def find_exact(self, fn: LossFn, args: PyTree) -> frozen.Leaves:
        """The frozen leaves that `fn` is to see in float32, when it is called with such `args`."""
        dtype = self.options.compute_dtype
        if dtype == jnp.float32 or not frozen.wide_leaves(self.model):
            return frozen.Leaves()
        abstract = functools.partial(sharding.argument_type, mesh=self.model.mesh)
        args = wrap_arguments(args, abstract, self._constants)

        def trace(exact: frozen.Leaves) -> PyTree:
            types = [self.device_type(leaf, exact) for leaf in self.model.arrays]
            run = lambda weights, args: fn(self._params(weights), *unwrap_arguments(args))
            with self.scope():
                return jax.make_jaxpr(run)(types, args)

        # A flag or a shape may decide what the function reads.
        leaves, tree = jax.tree.flatten(args)
        types = [x if isinstance(x, jax.ShapeDtypeStruct) else type(x) for x in leaves]
        signature: Any = tree, *types
        known = self._found.setdefault(_key(fn), {})
        if signature not in known:
            known[signature] = frozen.find_constants(self.model, trace, dtype)
        self._exact = known[signature]
        return self._exact

    def device_type(self, leaf: Leaf, exact: frozen.Leaves | None = None) -> jax.ShapeDtypeStruct:
        """The leaf as a function sees it, by default the latest. Random keys travel as bits."""
        is_exact = leaf.position in (self._exact if exact is None else exact)
        dtype = self.options.compute_dtype if leaf.is_float else _trees.stored_type(leaf.type).dtype
        return jax.ShapeDtypeStruct(
            leaf.partition.shape,
            jax.dtypes.canonicalize_dtype(jnp.float32 if is_exact else dtype),
            sharding=leaf.partition.device_sharding,
            weak_type=is_exact,
        )

    def _step(self, weights: list[jax.Array], scale: jax.Array, args: PyTree) -> PyTree:
        count = len(self.model.trained)

        def gradients(weights: list[jax.Array], scale: jax.Array, args: PyTree) -> PyTree:
            def scaled_loss(trained: list[jax.Array]) -> tuple[jax.Array, PyTree]:
                params = self._params(trained + weights[count:])
                result = self.loss_fn(params, *unwrap_arguments(args))
                loss, aux = _split_result(result, self.options.has_aux)
                scaled = loss.astype(jnp.float32) * scale if self.options.scales_loss else loss
                return scaled, (loss, aux)

            grads, (loss, aux) = jax.grad(scaled_loss, has_aux=True)(weights[:count])
            return grads, loss, aux

        with self._step_compilations.tracing(args):
            results, late = self._emit(gradients, weights, (scale, args), count)
        self.late = [self.model.trained[i].name for i in late]
        return results

    def _evaluate(self, fn: LossFn, weights: list[jax.Array], args: PyTree) -> PyTree:
        # Counted by their code, so that a lambda that is made anew for each call is noticed.
        code = getattr(fn, "__code__", type(fn))
        name = f"the function {getattr(fn, '__name__', type(fn).__name__)} given to evaluate"
        run = lambda weights, args: fn(self._params(weights), *unwrap_arguments(args))
        with self._evaluate_compilations.setdefault(code, Compilations(name)).tracing(args):
            return self._emit(run, weights, (args,), 0)[0]

    def _params(self, weights: Sequence[jax.Array]) -> PyTree:
        leaves = self.model.arrays
        return self.model.tree(map(_trees.from_numpy, weights, (leaf.type for leaf in leaves)))

    def _emit(
        self,
        fn: Callable[..., PyTree],
        weights: list[jax.Array],
        rest: tuple[PyTree, ...],
        gradients: int,
    ) -> tuple[PyTree, list[int]]:
        """Traces `fn(weights, *rest)` with its transfers.

        Its first results may be gradients. Returns the results with the route's receipt, and the
        numbers of the late gradients.
        """
        leaves, late, trees = self.model.arrays, list[int](), []
        types = [self.device_type(leaf) for leaf in leaves]
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(types, *rest)
        jaxpr = lookups.sum_in_float32(traced)
        offloads = self.options.offload_activations and gradients > 0

        def emit(*operands: jax.Array) -> list[jax.Array]:
            transport = self.route.transport()
            results, late[:] = rewrite.emit(jaxpr, operands, leaves, gradients, transport, offloads)
            values, tree = jax.tree.flatten((results, transport.receipt()))
            trees.append(tree)
            return values

        operands = jax.tree.leaves((weights, rest))
        is_ordered = ordering.has_ordered_effects(jaxpr)
        values = ordering.call(emit, *operands) if is_ordered else emit(*operands)
        results, receipt = trees.pop().unflatten(values)
        return (jax.tree.structure(shapes).unflatten(results), receipt), late


def _key(fn: LossFn) -> Hashable:
    try:
        return hash(fn), fn
    except TypeError:
        return id(fn), id  # The evaluator keeps `fn` alive, so its id stays its own.


def _split_result(result: PyTree, has_aux: bool) -> tuple[jax.Array, PyTree]:
    """The loss and the `aux` in what the loss function returned."""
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
