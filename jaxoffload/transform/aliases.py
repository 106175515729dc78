"""The drop-in optimizers. Their arguments and state trees are those of their Optax namesakes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxoffload.kernel import rules
from jaxoffload.transform.markers import markable
from jaxoffload.transform.moments import scale_by_rule


@dataclass(frozen=True, eq=False)
class Recipe:
    """An optimizer's `update`, which also says what it is made of so that it can be fused."""

    update: Callable[..., tuple[Any, Any]]
    rule: rules.Rule
    learning_rate: optax.ScalarOrSchedule
    weight_decay: optax.ScalarOrSchedule | None  # None if the chain has no such link.
    mask: Any

    def __call__(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        return self.update(updates, state, params, **extra_args)


def _optimizer(
    scale: optax.GradientTransformation,
    rule: rules.Rule,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    # Only the moments need the host. These links run on the device, so the weights never cross.
    decay = (
        [] if weight_decay is None else [optax.add_decayed_weights(markable(weight_decay), mask)]
    )
    init, update = optax.chain(scale, *decay, optax.scale_by_learning_rate(markable(learning_rate)))
    return optax.GradientTransformationExtraArgs(
        init, Recipe(update, rule, learning_rate, weight_decay, mask)
    )


def scale_by_cpu_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """`optax.scale_by_adam`, with the moments kept and updated on the host."""
    twin = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return scale_by_rule(rules.Adam(b1, b2, eps, eps_root, nesterov), twin)


def cpu_adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam` (Kingma and Ba, 2014), with the moments kept and updated on the host.

    Donate the state to your jitted step, and the moments are updated in place:

        optimizer = jaxoffload.cpu_adam(3e-4)
        opt_state = optimizer.init(params)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, opt_state, batch):
            updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state)
            return optax.apply_updates(params, updates), opt_state
    """
    scale = scale_by_cpu_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return _optimizer(scale, rules.Adam(b1, b2, eps, eps_root, nesterov), learning_rate)


def cpu_adamw(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw` (Loshchilov and Hutter, 2017): `cpu_adam` with decoupled weight decay."""
    scale = scale_by_cpu_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    rule = rules.Adam(b1, b2, eps, eps_root, nesterov)
    return _optimizer(scale, rule, learning_rate, weight_decay, mask)


def cpu_lion(
    learning_rate: optax.ScalarOrSchedule = 1e-4,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.lion` (Chen et al., 2023), with its moment kept and updated on the host."""
    rule = rules.Lion(b1, b2)
    scale = scale_by_rule(rule, optax.scale_by_lion(b1, b2, mu_dtype))
    return _optimizer(scale, rule, learning_rate, weight_decay, mask)


def cpu_adagrad(
    learning_rate: optax.ScalarOrSchedule = 1e-2,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adagrad` (Duchi et al., 2011), with its sums kept and updated on the host."""
    rule = rules.Adagrad(initial_accumulator_value, eps)
    scale = scale_by_rule(rule, optax.scale_by_rss(initial_accumulator_value, eps))
    return _optimizer(scale, rule, learning_rate)
