"""Evaluates the part of an optimizer that sees no data: counts, schedules and hyperparameters."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload._compat.terms import IN_NUMPY, Call, Term
from jaxoffload.fusion.trace import NotFusable
from jaxoffload.transform import markers
from jaxoffload.transform.placement import on_cpu_device

# The rate and the decay of one optimizer are called as Python, which is how any schedule works.
# Each call takes up to a millisecond, so the schedules of many groups are compiled instead.
MAX_EAGER_SCHEDULES = 2
# Up to here NumPy is about as quick as one call of a compiled program, and needs no compiling.
MAX_NUMPY_CALLS = 64


class ScalarProgram:
    """Computes `outputs` from the small state, on the CPU.

    `inputs` are the state's terms by index. Each output comes with its name for a user, in case
    it turns out to need anything else, which raises `NotFusable`.
    """

    def __init__(self, inputs: Mapping[int, Term], outputs: Mapping[Term, str]) -> None:
        self._inputs = dict(inputs)
        known = set(inputs.values())
        calls = _calls_behind(outputs, known)
        schedules = [call for call in calls if call.name == markers.schedule_p.name]
        if any(call.operands[0] not in known for call in schedules):
            raise NotFusable("a transformation changes the count that a schedule is given")
        are_few = len({call.params["schedule"] for call in schedules}) <= MAX_EAGER_SCHEDULES
        self._eager = [c for c in schedules if are_few or not c.params["schedule"].is_traceable]
        self._calls = [call for call in calls if call not in self._eager]

        used = itertools.chain(outputs, *(call.operands for call in calls))
        self._constants = {term: term.constant for term in used if term.constant is not None}
        self._compiled: Callable[..., list[jax.Array]] | None = None
        if len(self._calls) > MAX_NUMPY_CALLS or any(c.name not in IN_NUMPY for c in self._calls):
            self._arguments = _Packing([*inputs.values(), *(c.results[0] for c in self._eager)])
            self._results = _Packing(term for term in outputs if term.call)
            self._compiled = jax.jit(self._run_packed)

    def __call__(self, scalars: Mapping[int, np.ndarray]) -> dict[Term, np.ndarray]:
        """The value of each output. The arrays may be read-only, or those that were given."""
        values = {term: np.asarray(scalars[i], term.dtype) for i, term in self._inputs.items()}
        values |= self._constants | self._call_schedules(values)
        if self._compiled:
            with on_cpu_device():
                packed = self._compiled(self._arguments.pack(values, np))
            return values | self._results.unpack(list(map(np.asarray, packed)))
        for call in self._calls:
            (result,) = call.results
            value = IN_NUMPY[call.name](*(values[operand] for operand in call.operands))
            values[result] = np.asarray(value, result.dtype)
        return values

    def _call_schedules(self, values: Mapping[Term, np.ndarray]) -> dict[Term, np.ndarray]:
        results, seen = {}, {}  # Groups often share a schedule, and then their counts agree.
        for call in self._eager:
            schedule, count = call.params["schedule"], values[call.operands[0]]
            if (key := (schedule, count.item())) not in seen:
                with on_cpu_device():
                    seen[key] = np.array(float(schedule.function(jnp.asarray(count))), np.float32)
            results[call.results[0]] = seen[key]
        return results

    def _run_packed(self, packed: list[jax.Array]) -> list[jax.Array]:
        values = self._constants | self._arguments.unpack(packed)
        for call in self._calls:
            operands = [values[operand] for operand in call.operands]
            if call.name == markers.schedule_p.name:
                value = call.params["schedule"].function(*operands)
                values[call.results[0]] = jnp.asarray(value, np.float32)
            else:
                values.update(zip(call.results, call.bind(*operands), strict=True))
        return self._results.pack(values, jnp)


def _calls_behind(outputs: Mapping[Term, str], inputs: set[Term]) -> list[Call]:
    """The calls that compute `outputs` from `inputs`, each after those that it needs."""
    calls: dict[Call, None] = {}
    for output, name in outputs.items():
        if output.reads_data:
            raise NotFusable(f"{name} depends on the gradients, the weights or the loss")
        pending = [(output, False)]
        while pending:
            term, is_ready = pending.pop()
            if not term.is_small:
                raise NotFusable(f"{name} needs a large array or a random key")
            if term.call is None:
                if term.constant is None and term not in inputs:
                    raise NotFusable(f"{name} depends on the moments")
            elif term.call.name == markers.rule_p.name:
                raise NotFusable(f"{name} depends on the moments")
            elif is_ready:
                calls[term.call] = None
            elif term.call not in calls:
                pending += [(term, True), *((operand, False) for operand in term.operands)]
    return list(calls)


class _Packing:
    """Lays terms end to end, one vector for each dtype: `jit` charges by the array."""

    def __init__(self, terms: Iterable[Term]) -> None:
        by_dtype: dict[np.dtype, list[Term]] = {}
        for term in terms:
            by_dtype.setdefault(term.dtype, []).append(term)
        self._groups = list(by_dtype.values())

    def pack(self, values: Mapping[Term, Any], library: Any) -> list[Any]:
        """`library` is `numpy` or `jax.numpy`."""
        return [library.concatenate([values[x].ravel() for x in group]) for group in self._groups]

    def unpack(self, vectors: Sequence[Any]) -> dict[Term, Any]:
        values = {}
        for group, vector in zip(self._groups, vectors, strict=True):
            start = 0
            for term in group:
                stop = start + math.prod(term.shape)
                values[term], start = vector[start:stop].reshape(term.shape), stop
        return values
