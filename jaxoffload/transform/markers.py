"""Stand-ins for our rules and their schedules, for the trace that `jaxoffload.fusion` reads.

A marker says what a step is instead of computing it. It can be traced, but never run.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Primitive

from jaxoffload.kernel.rules import Rule

# Unlike a context variable, this is part of `jit`'s cache key. So if a user has jitted `update`,
# its marked trace is never taken for the real one.
marking = jax.make_user_context(default_value=False)

# No operands and no results: one of our transformations was initialized here.
init_p = Primitive("jaxoffload_init")
init_p.multiple_results = True
init_p.def_abstract_eval(lambda: [])

# (gradient, *moments, *the rule's traced numbers) -> (direction, *moments), for one leaf.
rule_p = Primitive("jaxoffload_rule")
rule_p.multiple_results = True
rule_p.def_abstract_eval(lambda *operands, rule, traced: operands[: 1 + len(rule.moments)])

# count -> the schedule's value.
schedule_p = Primitive("jaxoffload_schedule")
schedule_p.def_abstract_eval(lambda count, schedule: count.update(dtype=np.dtype(np.float32)))


class RuleMarker:
    """Marks the leaves of one update. Numbers that are known now keep Python's precision."""

    def __init__(self, rule: Rule, count: jax.Array | None) -> None:
        fields = vars(rule)
        self.traced: dict[str, jax.Array] = {
            name: x for name, x in fields.items() if isinstance(x, jax.core.Tracer)
        }
        known = {n: None if n in self.traced else np.asarray(x).item() for n, x in fields.items()}
        self.rule = type(rule)(**known)
        if count is not None:
            self.traced["count"] = count

    def __call__(
        self, path: jax.tree_util.KeyPath, grad: jax.Array | None, moments: Sequence[jax.Array]
    ) -> Sequence[jax.Array | None]:
        if grad is None:
            return [None] * (1 + len(moments))
        operands = (grad, *moments, *self.traced.values())
        return rule_p.bind(*operands, rule=self.rule, traced=tuple(self.traced))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A schedule as a marker's parameter. It compares by identity: not every callable hashes."""

    function: optax.Schedule = dataclasses.field(compare=False)
    identity: int
    is_traceable: bool


def markable(value: optax.ScalarOrSchedule) -> optax.ScalarOrSchedule:
    """`value`, except that a schedule leaves a marker, so that it may be plain Python."""
    # A schedule made during the trace, under `inject_hyperparams`, may hold traced values.
    if not callable(value) or marking.value:
        return value

    def schedule(count: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        if not marking.value:
            return value(count)
        try:
            shape = jax.eval_shape(lambda count: jnp.asarray(value(count)), count).shape
        except Exception:  # If tracing is not the cause, the first real call raises it again.
            shape = None
        if shape:  # An array of rates, which the kernel cannot take.
            return value(count)
        return schedule_p.bind(count, schedule=Schedule(value, id(value), shape is not None))

    return schedule
