"""Edits jaxprs in place of tracing them again, which would need each nested body's context."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxoffload._compat import primitives
from jaxoffload._compat.primitives import Atom, Aval, Equation, Jaxpr

_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)

# Stands for a pure function of arrays, and traces it only when it is lowered.
_apply_p = core.Primitive("jaxoffload_apply")
_apply_p.def_abstract_eval(lambda *operands, fn, aval: aval)
mlir.register_lowering(
    _apply_p,
    lambda ctx, *operands, fn, aval: mlir.lower_fun(fn, multiple_results=False)(ctx, *operands),
)


def applying(
    fn: Callable[..., jax.Array], operands: Sequence[Atom], result: Atom, like: Equation
) -> Equation:
    """The equation `result = fn(*operands)`, with the source location and context of `like`."""
    return like.replace(
        primitive=_apply_p,
        invars=list(operands),
        outvars=[result],
        params={"fn": fn, "aval": result.aval},
        effects=core.no_effects,
    )


def variable(aval: Aval) -> Atom:
    return core.Var(aval)


def is_variable(atom: Atom) -> bool:
    return not isinstance(atom, core.Literal)


def replaced(jaxpr: Jaxpr, **parts: Any) -> Jaxpr:
    """With other `eqns`, `invars` or `outvars`, and the same constants."""
    inner, constants = primitives.opened(jaxpr)
    edited = inner.replace(debug_info=inner.debug_info, **parts)
    return edited if inner is jaxpr else core.ClosedJaxpr(edited, constants)


def with_bodies(eqn: Equation, edit: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """Edits each jaxpr that the equation runs. Returns `eqn` itself if none of them changes."""

    def visit(param: Any) -> Any:
        if isinstance(param, _JAXPRS):
            return edit(param)
        if type(param) is tuple:  # The branches of a cond.
            items = tuple(map(visit, param))
            return (
                param if all(new is old for new, old in zip(items, param, strict=True)) else items
            )
        return param

    if eqn.primitive.name == primitives.KERNEL:  # Its body is not for XLA.
        return eqn
    params = {name: visit(param) for name, param in eqn.params.items()}
    unchanged = all(params[name] is param for name, param in eqn.params.items())
    return eqn if unchanged else eqn.replace(params=params)


def substitute(jaxpr: Jaxpr, rule: Callable[[Equation], list[Equation]]) -> Jaxpr:
    """Puts `rule(eqn)` in the place of every equation at every depth, outer ones first."""
    done: dict[Jaxpr, Jaxpr] = {}  # A body that is called many times stays one body.

    def visit(jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr not in done:
            old = jaxpr.eqns
            new = [with_bodies(eqn, visit) for original in old for eqn in rule(original)]
            unchanged = list(map(id, new)) == list(map(id, old))
            done[jaxpr] = jaxpr if unchanged else replaced(jaxpr, eqns=new)
        return done[jaxpr]

    return visit(jaxpr)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Those at every depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params):
            yield from equations(body)
