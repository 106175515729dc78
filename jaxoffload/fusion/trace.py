"""An optimizer's `init` and `update`, traced on shapes and read as terms."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
import optax

from jaxoffload._compat.terms import Term, Terms
from jaxoffload._types import Optimizer, PyTree
from jaxoffload.transform import markers
from jaxoffload.transform.placement import on_cpu_device

SCALAR = jax.ShapeDtypeStruct((), np.float32)


class NotFusable(Exception):
    """Ends the analysis. Its message is the reason that the user is given."""


def author(term: Term) -> str:
    """Who computed `term`, as the subject of a sentence."""
    if term.call is None or term.operation == markers.rule_p.name:
        return "a transformation"
    return term.call.author() or "a transformation"


class Trace:
    """What goes into an optimizer and what comes out, each as a flat list of terms.

    Creating it traces `init`. `updates` and `new_state` exist after `trace_update`.
    """

    def __init__(self, optimizer: Optimizer, master_types: PyTree) -> None:
        self.optimizer, self.master_types, self.terms = optimizer, master_types, Terms()
        self.weights, self.grads = _inputs(master_types, True), _inputs(master_types, True)
        init, self.state_types = _program(lambda params: optimizer.init(params), master_types)
        self.initial_state = self.terms.apply(init, self.weights)
        self.state = _inputs(self.state_types, False)
        self.is_ours = any(call.name == markers.init_p.name for call in self.terms.calls)
        self.leaf_names = _names("params", master_types)
        self.state_names = _names("opt_state", self.state_types)

    def trace_update(self) -> None:
        takes_loss = isinstance(self.optimizer, optax.GradientTransformationExtraArgs)

        def update(grads: PyTree, state: PyTree, params: PyTree, loss: jax.Array) -> PyTree:
            extra = {"value": loss} if takes_loss else {}
            return self.optimizer.update(grads, state, params, **extra)

        types = (self.master_types, self.state_types, self.master_types, SCALAR)
        try:
            program, results = _program(update, *types)
        except Exception as error:  # The unfused path will raise it, with the real traceback.
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            raise NotFusable(f"its update could not be traced ({summary})") from error
        if jax.tree.structure(tuple(results)) != jax.tree.structure(types[:2]):
            raise NotFusable("its update changes the structure of the updates or of the state")
        inputs = [*self.grads, *self.state, *self.weights, *_inputs(SCALAR, True)]
        outputs = self.terms.apply(program, inputs)
        if self.terms.has_effects:
            raise NotFusable("it has a side effect, such as printing or a callback")
        self.updates, self.new_state = outputs[: len(self.grads)], outputs[len(self.grads) :]

    def clipper(self) -> Callable[[Term], Sequence[Term]]:
        """A function from `max_norm` to the gradients as Optax's own clip leaves them."""
        clip = lambda grads, limit: optax.clip_by_global_norm(limit).update(grads, ())[0]
        program, _ = _program(clip, self.master_types, SCALAR)
        return lambda max_norm: self.terms.apply(program, [*self.grads, max_norm])


def _program(function: Callable[..., PyTree], *types: PyTree) -> tuple[PyTree, PyTree]:
    with on_cpu_device(), markers.marking(True):
        return jax.make_jaxpr(function, return_shape=True)(*types)


def _inputs(types: PyTree, are_data: bool) -> list[Term]:
    return [Term(leaf.shape, leaf.dtype, are_data) for leaf in jax.tree.leaves(types)]


def _names(root: str, tree: PyTree) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
