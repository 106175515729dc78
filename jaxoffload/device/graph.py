"""A jaxpr as one flat list of operations, with nested `jit` and `checkpoint` calls opened up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal


@dataclass(eq=False)
class Value:
    aval: Any
    producer: "Node | None" = None


@dataclass(eq=False)
class Node:
    """An equation or, without one, the barrier that makes a checkpoint recompute."""

    eqn: JaxprEqn | None
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else "barrier"

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params if self.eqn else {}

    def bind(self, *operands: Any) -> Sequence[Any]:
        if self.eqn is None:
            return jax.lax.optimization_barrier(operands)
        primitive, source = self.eqn.primitive, self.eqn.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            self.eqn.ctx.manager,
        ):
            results = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return results if primitive.multiple_results else [results]


class Graph:
    def __init__(self, closed: Any) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, Any] = {}
        self.inputs = [Value(aval) for aval in closed.in_avals]
        self.outputs = self._add(closed, self.inputs)
        self.uses = Counter(self.outputs + [value for node in self.nodes for value in node.inputs])

    def _add(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = self._constant(var.aval, constant)

        def read(atom: Any) -> Value:
            return (
                self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            if eqn.primitive.name == "remat2":
                outputs = self._add(eqn.params["jaxpr"], self._behind_barrier(eqn.params, inputs))
            elif (callee := _plain_callee(eqn)) is not None:
                outputs = self._add(callee, inputs)
            else:
                outputs = self._node(eqn, inputs, [var.aval for var in eqn.outvars])
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, aval: Any, constant: Any) -> Value:
        self.constants[value := Value(aval)] = constant
        return value

    def _node(self, eqn: JaxprEqn | None, inputs: list[Value], avals: list[Any]) -> list[Value]:
        self.nodes.append(node := Node(eqn, inputs))
        node.outputs = [Value(aval, node) for aval in avals]
        return node.outputs

    def _behind_barrier(self, params: dict[str, Any], inputs: list[Value]) -> list[Value]:
        flags = params["prevent_cse"]
        flags = flags if isinstance(flags, tuple) else (flags,) * len(inputs)
        held = [value for value, flag in zip(inputs, flags, strict=True) if flag]
        if not (held and params["differentiated"]):
            return inputs
        released = iter(self._node(None, held, [value.aval for value in held]))
        return [next(released) if flag else v for v, flag in zip(inputs, flags, strict=True)]


def _plain_callee(eqn: JaxprEqn) -> Any:
    """The body of a call that means nothing more once derivatives have been taken."""
    if eqn.primitive.name in ("closed_call", "custom_jvp_call", "custom_vjp_call"):
        return eqn.params.get("call_jaxpr")
    if eqn.primitive.name != "jit":
        return None
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    constrains = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return None if constrains else eqn.params["jaxpr"]
