"""Traced programs as graphs of terms, in which equal computations are the same object."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

# The names of primitives.
ADD, SUBTRACT, MULTIPLY, NEGATE = "add", "sub", "mul", "neg"
BROADCAST, CONVERT = "broadcast_in_dim", "convert_element_type"
_COPIES = ("copy", "device_put")
_BODIES = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}

# Enough to count steps and flip signs. NumPy rounds each of these as XLA does.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    ADD: np.add,
    SUBTRACT: np.subtract,
    MULTIPLY: np.multiply,
    NEGATE: np.negative,
    CONVERT: np.asarray,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
}

# A larger constant is not a hyperparameter, and is never read.
MAX_SMALL_SIZE = 4096


@dataclass(eq=False, repr=False)
class Term:
    """An array in a traced program: an input, a constant or one result of a call."""

    shape: tuple[int, ...]
    dtype: np.dtype
    reads_data: bool = False  # Whether it depends on an input that was declared to be data.
    call: "Call | None" = None
    constant: np.ndarray | None = None

    @property
    def operation(self) -> str | None:
        return self.call.name if self.call else None

    @property
    def operands(self) -> tuple["Term", ...]:
        return self.call.operands if self.call else ()

    @property
    def is_small(self) -> bool:
        return isinstance(self.dtype, np.dtype) and math.prod(self.shape) <= MAX_SMALL_SIZE

    @property
    def scalar(self) -> "Term | None":
        """The one number that fills this array, if the trace shows that there is one."""
        if self.operation == BROADCAST:
            return self.operands[0].scalar
        return self if math.prod(self.shape) == 1 else None


@dataclass(eq=False, repr=False)
class Call:
    """A primitive applied to terms."""

    eqn: JaxprEqn
    operands: tuple[Term, ...]
    sites: tuple[JaxprEqn, ...]  # The equation, then the calls that enclose it.
    results: list[Term] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    def bind(self, *operands: jax.typing.ArrayLike) -> Sequence[jax.Array]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return results if primitive.multiple_results else [results]

    def author(self) -> str | None:
        """The Optax transformation, or the place in the user's code, that made the call."""
        jax_folder, optax_folder = (Path(module.__path__[0]) for module in (jax, optax))
        for site in reversed(self.sites):
            for frame in getattr(site.source_info.traceback, "frames", ()):
                file, name = Path(frame.file_name), frame.function_name
                if file.is_relative_to(optax_folder):
                    if ".update" in name or ".init" in name:
                        return "optax." + name.split(".")[0]
                elif not file.is_relative_to(jax_folder):
                    return f"the code at {file.name}, line {frame.line_num},"
        return None


class Terms:
    """Makes terms. Nested calls are opened up, and copies and idle conversions are dropped."""

    def __init__(self) -> None:
        self._constants: dict[Hashable, Term] = {}
        self._calls: dict[Hashable, Call] = {}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    @property
    def has_effects(self) -> bool:
        """If so, the terms mean nothing: a call may depend on more than its operands."""
        return any(call.eqn.effects for call in self._calls.values())

    def constant(self, value: Any, dtype: Any) -> Term:
        term = Term(np.shape(value), dtype)
        if not term.is_small:
            return term
        term.constant = np.asarray(value).astype(dtype)
        return self._constants.setdefault((term.shape, dtype, term.constant.tobytes()), term)

    def apply(
        self, program: ClosedJaxpr, arguments: Sequence[Term], sites: tuple[JaxprEqn, ...] = ()
    ) -> list[Term]:
        """The results of `program` for `arguments`."""
        jaxpr = getattr(program, "jaxpr", program)
        terms = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            terms[var] = self.constant(value, var.aval.dtype)

        def read(atom: Any) -> Term:
            is_literal = isinstance(atom, Literal)
            return self.constant(atom.val, atom.aval.dtype) if is_literal else terms[atom]

        for eqn in jaxpr.eqns:
            results = self._results(eqn, tuple(map(read, eqn.invars)), (eqn, *sites))
            terms.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(
        self, eqn: JaxprEqn, operands: tuple[Term, ...], sites: tuple[JaxprEqn, ...]
    ) -> Sequence[Term]:
        name = eqn.primitive.name
        if name in _BODIES:
            return self.apply(eqn.params[_BODIES[name]], operands, sites)
        if name in _COPIES or (name == CONVERT and operands[0].dtype == eqn.params["new_dtype"]):
            return operands
        if name == CONVERT and operands[0].constant is not None:
            return [self.constant(operands[0].constant, eqn.params["new_dtype"])]

        key = (eqn.primitive, operands, tuple(sorted(eqn.params.items())))
        if key not in self._calls:
            call = self._calls[key] = Call(eqn, operands, sites)
            reads_data = any(operand.reads_data for operand in operands)
            types: list[Any] = [var.aval for var in eqn.outvars]
            call.results = [Term(aval.shape, aval.dtype, reads_data, call) for aval in types]
        return self._calls[key].results
