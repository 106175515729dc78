"""The toolkit for jaxprs: how JAX spells them, a flat graph to read them as, and edits in place.

JAX promises to keep neither the names of its primitives nor their parameters, so all are here.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import mlir

# A jaxpr with or without its constants. They are two classes in jax 0.10, and one from 0.11 on.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any  # A JaxprEqn, whose annotations hide the shapes of its atoms.
Atom: TypeAlias = Any  # A variable or a literal.
Aval: TypeAlias = Any  # The type of an atom.

SCAN = "scan"
LOOPS = (SCAN, "while")
MATRIX_PRODUCT = "dot_general"
SHARDING_CONSTRAINT = "sharding_constraint"
SCATTER_ADD = "scatter-add"
UPDATE_SLICE = "dynamic_update_slice"
ADD_GRADIENTS = "add_any"
KERNEL = "pallas_call"
ADD, SUBTRACT, MULTIPLY, NEGATE, LESS, SELECT = "add", "sub", "mul", "neg", "lt", "select_n"
BROADCAST, CONVERT = "broadcast_in_dim", "convert_element_type"
COPIES = ("copy", "device_put")
BROADCASTING = (BROADCAST, ADD, SUBTRACT, MULTIPLY, "div", MATRIX_PRODUCT)
EXPONENTIALS = ("sin", "cos", "exp")
# Each plain call's parameter that holds its body.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
CALLS["eval_jaxpr"] = "call_jaxpr"  # In the place of closed_call, from jax 0.12 on.
_CHECKPOINT = "remat2"


class Scan(NamedTuple):
    """A scan's parameters. Its operands are the constants, the carry, then the stacked inputs."""

    body: Jaxpr
    constant_count: int
    carry_count: int
    length: int
    reverse: bool
    unroll: int

    @classmethod
    def of(cls, eqn: Equation) -> "Scan":
        params = eqn.params
        if "num_consts" in params:  # jax 0.10
            counts = params["num_consts"], params["num_carry"]
        else:
            constants, carried, _ = params["ft_in"].unpack()
            counts = len(constants), len(carried)
        return cls(params["jaxpr"], *counts, params["length"], params["reverse"], params["unroll"])

    @property
    def order(self) -> range:
        """The stacked inputs' indices, as the iterations take them."""
        return range(self.length)[:: -1 if self.reverse else 1]

    def run(self, body: Callable[..., Any], carry: Any, xs: Any) -> Any:
        """Traces a scan like this one, with another body."""
        return jax.lax.scan(body, carry, xs, self.length, reverse=self.reverse, unroll=self.unroll)


class Scatter(NamedTuple):
    """A scatter's parameters. Its operands are the array, the indices and the updates."""

    dimensions: jax.lax.ScatterDimensionNumbers
    is_sorted: bool
    is_unique: bool
    mode: jax.lax.GatherScatterMode

    @classmethod
    def of(cls, eqn: Equation) -> "Scatter":
        names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
        return cls(*(eqn.params[name] for name in names))


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations and variables, and the values of the constants among those."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_variable(atom: Atom) -> bool:
    return not isinstance(atom, core.Literal)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Those at every depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params):
            yield from equations(body)


def is_product(eqn: Equation) -> bool:
    """Whether it sums products, as an outer product does not, or is a kernel that may."""
    if (name := eqn.primitive.name) != MATRIX_PRODUCT:
        return "dot" in name or name in ("conv_general_dilated", "ffi_call", KERNEL)
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return any(eqn.invars[0].aval.shape[axis] > 1 for axis in contracted)


def callee(eqn: Equation) -> Jaxpr | None:
    """The body of a call that means nothing more once derivatives have been taken."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
            return None
    return params.get((CALLS | {"custom_vjp_call": "call_jaxpr", _CHECKPOINT: "jaxpr"}).get(name))


# Reading a jaxpr as a graph.


@dataclass(eq=False, repr=False)
class Value:
    """An array in a graph: an input, a constant, or one of a node's outputs."""

    aval: Aval
    producer: "Node | None" = None
    constant: Any = None
    reads_data: bool = False  # Set on an input, it marks all that is computed from that.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def operation(self) -> str | None:
        return self.producer.name if self.producer else None

    @property
    def operands(self) -> tuple["Value", ...]:
        return self.producer.inputs if self.producer else ()


@dataclass(eq=False, repr=False)
class Node:
    """An equation or, with None for that, the barrier that makes a checkpoint recompute."""

    eqn: Equation
    inputs: tuple[Value, ...]
    callers: tuple[Equation, ...] = ()  # The calls that were opened up around it, outermost first.
    outputs: list[Value] = field(default_factory=list)

    @property
    def is_barrier(self) -> bool:
        return self.eqn is None

    @property
    def name(self) -> str:
        return "optimization_barrier" if self.is_barrier else self.eqn.primitive.name

    @property
    def scan(self) -> Scan | None:
        """The parameters, if this is a scan."""
        return Scan.of(self.eqn) if self.name == SCAN else None

    @property
    def axis_order(self) -> tuple[int, ...] | None:
        """The operand's axes as the result has them, if this can be applied to any slice."""
        if self.name == "transpose":
            return tuple(self.eqn.params["permutation"])
        if self.name in (CONVERT, "copy", "name", "stop_gradient", SHARDING_CONSTRAINT):
            return tuple(range(len(self.inputs[0].shape)))
        return None

    def bind(self, *operands: Any) -> Sequence[jax.Array]:
        """Traces the operation on other operands, keeping its source location and context."""
        if self.is_barrier:
            return jax.lax.optimization_barrier(operands)
        eqn, source = self.eqn, self.eqn.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]


class Graph:
    """Operations in their order. Calls are opened up, while loops and branches stay closed."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(
        self, jaxpr: Jaxpr, arguments: Sequence[Value], callers: tuple[Equation, ...] = ()
    ) -> list[Value]:
        """Appends the jaxpr's operations on these arguments, and returns its results."""
        jaxpr, constants = opened(jaxpr)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = self.constant(var.aval, constant)

        def read(atom: Atom) -> Value:
            return values[atom] if is_variable(atom) else self.constant(atom.aval, atom.val)

        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            if (body := self.callee(eqn)) is None:
                outputs = self.apply(Node(eqn, inputs, callers), [x.aval for x in eqn.outvars])
            else:
                outputs = self.add(body, self._behind_barrier(eqn, inputs), (*callers, eqn))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def uses(self, results: Sequence[Value]) -> Counter[Value]:
        """How often each value is read, by a node or as one of the `results`."""
        return Counter([*results, *(value for node in self.nodes for value in node.inputs)])

    # A subclass may simplify the graph as it is built, through these three.

    def callee(self, eqn: Equation) -> Jaxpr | None:
        return callee(eqn)

    def constant(self, aval: Aval, constant: Any) -> Value:
        return Value(aval, constant=constant)

    def apply(self, node: Node, avals: Sequence[Aval]) -> Sequence[Value]:
        reads_data = any(value.reads_data for value in node.inputs)
        node.outputs = [Value(aval, node, reads_data=reads_data) for aval in avals]
        self.nodes.append(node)
        return node.outputs

    def _behind_barrier(self, eqn: Equation, inputs: Sequence[Value]) -> Sequence[Value]:
        """A checkpoint hides some of its operands from XLA, in order to recompute from them."""
        recomputes = eqn.primitive.name == _CHECKPOINT and eqn.params["differentiated"]
        flags = recomputes and eqn.params["prevent_cse"]
        flags = flags if isinstance(flags, tuple) else (flags,) * len(inputs)
        if not (hidden := tuple(itertools.compress(inputs, flags))):
            return inputs
        released = iter(self.apply(Node(None, hidden), [value.aval for value in hidden]))
        return [next(released) if flag else x for x, flag in zip(inputs, flags, strict=True)]


# Editing a jaxpr in place, since tracing it again would need each nested body's context.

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


def replaced(jaxpr: Jaxpr, **parts: Any) -> Jaxpr:
    """With other `eqns`, `invars` or `outvars`, and the same constants."""
    inner, constants = opened(jaxpr)
    edited = inner.replace(debug_info=inner.debug_info, **parts)
    return edited if inner is jaxpr else core.ClosedJaxpr(edited, constants)


def with_bodies(eqn: Equation, edit: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """Edits each jaxpr that the equation runs. Returns `eqn` itself if none of them changes."""

    def visit(param: Any) -> Any:
        if isinstance(param, (core.Jaxpr, core.ClosedJaxpr)):
            return edit(param)
        if type(param) is tuple:  # The branches of a cond.
            items = tuple(map(visit, param))
            return (
                param if all(new is old for new, old in zip(items, param, strict=True)) else items
            )
        return param

    if eqn.primitive.name == KERNEL:  # Its body is not for XLA.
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
