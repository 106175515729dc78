"""Chooses between the C++ kernel and plain JAX when a program is lowered for a platform."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxoffload import _native
from jaxoffload.ffi import plain
from jaxoffload.ffi.spaces import Space

TARGET = "jaxoffload_advance"
KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

jax.ffi.register_ffi_target(TARGET, _native.cpu_handler(), platform="cpu")


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, platform: str, **params: Any) -> Any:
    moments: Sequence[Any] = ctx.avals_in[2:]
    offloaded = any(moment.memory_space == Space.Host for moment in moments)
    obstacle = _obstacle(platform, [*ctx.avals_in, *ctx.avals_out])
    if obstacle and offloaded:
        warnings.warn(
            f"jaxoffload: {obstacle}. The moments stay in host memory, but the update runs in "
            "plain JAX on the device, which copies them there and back every step.",
            stacklevel=1,
        )
    route = plain.advance if obstacle else _on_cpu
    return mlir.lower_fun(functools.partial(route, **params))(ctx, *operands)


def _obstacle(platform: str, types: Sequence[Any]) -> str | None:
    for aval in types:
        if aval.dtype not in KERNEL_DTYPES:
            return f"the C++ kernel does not take {aval.dtype}"
    return None if platform == "cpu" else "the C++ kernel has no handler for this platform"


def _on_cpu(
    coefficients: jax.Array, grad: jax.Array, *moments: jax.Array, rule: str, dtype: jnp.dtype
) -> list[jax.Array]:
    formula = plain.FORMULAS[rule]
    if formula.directs_from_new_moments and all(m.dtype == jnp.float32 for m in moments):
        # XLA fuses this last division into whatever applies the update. Writing it out would take
        # a model-sized temporary, which the CPU backend maps and faults in afresh on every step.
        advanced = _call_kernel(coefficients, grad, moments, rule)
        direction = formula.direction(*plain.widen(coefficients, grad, *advanced))
        return [direction.astype(dtype), *advanced]
    *advanced, direction = _call_kernel(coefficients, grad, moments, rule, dtype)
    return [direction, *advanced]


def _call_kernel(
    coefficients: jax.Array,
    grad: jax.Array,
    moments: Sequence[jax.Array],
    rule: str,
    direction_dtype: jnp.dtype | None = None,
) -> list[jax.Array]:
    results = list(map(jax.typeof, moments))
    if direction_dtype is not None:
        results.append(jax.typeof(grad).update(dtype=direction_dtype))
    aliases = {2 + i: i for i in range(len(moments))}
    call = jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)
    return list(call(coefficients, grad, *moments, rule=rule))
