"""Tells a model's frozen constants, which keep float32, from its frozen weights, which do not.

A weight's elements go into a matrix product. A constant's are first spread over the activations,
as a norm's scale is, or pass through a sine or an exponential, as rotary frequencies do.

A constant is weakly typed, like a Python float: it takes the dtype of a 16-bit array that it meets,
and stays float32 beside integers and float32. So it does not widen the activations.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxoffload._compat import jaxprs
from jaxoffload._compat.jaxprs import Atom, Jaxpr
from jaxoffload.spec.leaves import Leaf, ModelTree

Leaves = frozenset[int]  # By their positions.


def wide_leaves(model: ModelTree) -> list[Leaf]:
    """Those that may be constants."""
    return [leaf for leaf in model.frozen if leaf.is_float and leaf.type.dtype.itemsize > 2]


def find_constants(model: ModelTree, trace: Callable[[Leaves], Jaxpr], dtype: np.dtype) -> Leaves:
    """`trace` gives a jaxpr that takes `model.arrays`, with the given ones as constants."""
    trace = functools.cache(trace)
    found = _find_constants(model, trace)
    return found and found - _rounded_anyway(trace(found), model, dtype)


def _find_constants(model: ModelTree, trace: Callable[[Leaves], Jaxpr]) -> Leaves:
    wide = wide_leaves(model)
    rounded, _ = jaxprs.opened(trace(Leaves()))
    inputs = {leaf.position: x for leaf, x in zip(model.arrays, rounded.invars, strict=False)}
    read = _variables([*rounded.outvars, *(x for eqn in rounded.eqns for x in eqn.invars)])

    def constants(follows_spreading: bool) -> Leaves:
        others = read - _factors(rounded, [], follows_spreading)
        return Leaves(leaf.position for leaf in wide if inputs[leaf.position] in others)

    # A model may still take its activations' dtype from a scale or a bias. Then those are weights.
    with contextlib.suppress(TypeError, ValueError):
        if not (found := constants(False)) or _dtypes(trace(found)) == _dtypes(rounded):
            return found
    found = constants(True)
    names = ", ".join(f"params{leaf.name}" for leaf in wide if leaf.position in found)
    try:
        if _dtypes(trace(found)) == _dtypes(rounded):
            return found
        notice = f"float32 spreads from {names} to matrix products. Cast what is computed from it."
    except (TypeError, ValueError) as error:
        found, notice = Leaves(), f"{names} will be rounded, as the loss refuses float32: {error}"
    warnings.warn(f"jaxoffload: {notice}", stacklevel=1)
    return found


def _factors(jaxpr: Jaxpr, results: Sequence[Atom], follows_spreading: bool) -> set[Atom]:
    """The variables whose elements go into a matrix product, or into one of `results`."""
    found = _variables(results)
    for eqn in reversed(jaxpr.eqns):
        name, needed = eqn.primitive.name, [x in found for x in eqn.outvars]
        if jaxprs.is_product(eqn):
            found |= _variables(eqn.invars)
        elif bodies := list(jaxprs_in_params(eqn.params)):
            for body in bodies:
                wanted = [*itertools.compress(body.outvars, needed)]
                inner = _factors(body, wanted, follows_spreading)
                if name == jaxprs.SCAN:  # What one iteration carries out, the next takes in.
                    scan = jaxprs.Scan.of(eqn)
                    carried = body.invars[scan.constant_count :][: scan.carry_count]
                    wanted += itertools.compress(body.outvars, (x in inner for x in carried))
                    inner = _factors(body, wanted, follows_spreading)
                # A cond's index and a while's other constants come first.
                pairs = zip(eqn.invars[::-1], body.invars[::-1], strict=False)
                found |= _variables([outer for outer, own in pairs if own in inner])
        elif any(needed) and name not in jaxprs.EXPONENTIALS:
            may_spread = name in jaxprs.BROADCASTING and not follows_spreading
            least = eqn.outvars[0].aval.size if may_spread else 0
            found |= _variables([x for x in eqn.invars if getattr(x.aval, "size", 0) >= least])
    return found


def _variables(atoms: Sequence[Atom]) -> set[Atom]:
    return set(filter(jaxprs.is_variable, atoms))


def _dtypes(jaxpr: Jaxpr) -> list[object]:
    products = filter(jaxprs.is_product, jaxprs.equations(jaxpr))
    return [getattr(x.aval, "dtype", None) for eqn in products for x in eqn.invars]


def _rounded_anyway(jaxpr: Jaxpr, model: ModelTree, dtype: np.dtype) -> Leaves:
    """The leaves that are only ever cast to `dtype`, as an anchor is where it meets its weight."""
    graph, inputs = jaxprs.Graph(), [jaxprs.Value(x.aval) for x in jaxprs.opened(jaxpr)[0].invars]
    needed = set(graph.add(jaxpr, inputs))
    for node in graph.nodes:
        if node.name != jaxprs.CONVERT or node.outputs[0].dtype != dtype:
            needed.update(node.inputs)
    pairs = zip(model.arrays, inputs, strict=False)
    return Leaves(leaf.position for leaf, value in pairs if value not in needed)
