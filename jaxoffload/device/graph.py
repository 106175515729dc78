"""A jaxpr as one flat list of operations, with nested `jit` and `checkpoint` calls opened up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
from jax.extend.core import Literal
from jax.typing import ArrayLike

from jaxoffload._compat import primitives
from jaxoffload._compat.primitives import Atom, Aval, Equation, Jaxpr, Scan


@dataclass(eq=False)
class Value:
    """An array in the graph. Inputs and constants have no producer."""

    aval: Aval
    producer: "Node | None" = None


@dataclass(eq=False)
class Node:
    """An equation or, without one, the barrier that makes a checkpoint recompute."""

    eqn: Equation | None
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str | None:
        return self.eqn.primitive.name if self.eqn else None

    @property
    def is_barrier(self) -> bool:
        return self.eqn is None

    @property
    def axis_order(self) -> tuple[int, ...] | None:
        """The operand's axes as the result has them, if this can be applied to any slice."""
        return primitives.axis_order(self.eqn) if self.eqn else None

    @property
    def works_by_layer(self) -> bool:
        """Whether this can be applied to each slice of its operand's first axis alone."""
        return (order := self.axis_order) is not None and order[:1] in ((), (0,))

    @property
    def scan(self) -> Scan | None:
        """The parameters, if this is a scan."""
        return Scan.of(self.eqn) if self.eqn and self.name == primitives.SCAN else None

    def bind(self, *operands: ArrayLike) -> Sequence[jax.Array]:
        """Traces the operation on these operands."""
        if self.eqn is None:
            return jax.lax.optimization_barrier(operands)
        return primitives.bind(self.eqn, operands)


class Graph:
    """The operations of a jaxpr in their order. Nothing changes it once it is built.

    Attributes:
        nodes: The operations. The bodies of loops and branches stay closed.
        constants: The arrays behind the values that are constant.
        inputs, outputs: As in the jaxpr.
        uses: How often each value is read, by a node or as an output.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, ArrayLike] = {}
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.outputs = self._add(jaxpr, self.inputs)
        self.uses = Counter(self.outputs + [value for node in self.nodes for value in node.inputs])

    def _add(self, jaxpr: Jaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = primitives.opened(jaxpr)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = self._constant(var.aval, constant)

        def read(atom: Atom) -> Value:
            return (
                self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            if (callee := primitives.callee(eqn)) is not None:
                outputs = self._add(callee, self._hide(inputs, primitives.behind_barrier(eqn)))
            else:
                outputs = self._node(eqn, inputs, [var.aval for var in eqn.outvars])
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, aval: Aval, constant: ArrayLike) -> Value:
        self.constants[value := Value(aval)] = constant
        return value

    def _node(self, eqn: Equation | None, inputs: list[Value], avals: list[Aval]) -> list[Value]:
        self.nodes.append(node := Node(eqn, inputs))
        node.outputs = [Value(aval, node) for aval in avals]
        return node.outputs

    def _hide(self, inputs: list[Value], flags: Sequence[bool]) -> list[Value]:
        """Passes the flagged inputs through one barrier."""
        held = [value for value, flag in zip(inputs, flags, strict=True) if flag]
        if not held:
            return inputs
        released = iter(self._node(None, held, [value.aval for value in held]))
        return [next(released) if flag else v for v, flag in zip(inputs, flags, strict=True)]
