"""The kernel's formulas in plain JAX: for derivatives, other dtypes and other platforms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxoffload.ffi.spaces import Space, to_space

Arrays = Sequence[jax.Array]


class Formula(NamedTuple):
    """Both halves take the coefficients, the gradient and the moments."""

    moments: Callable[..., Arrays]
    direction: Callable[..., jax.Array]
    directs_from_new_moments: bool = True


def _square(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def _adam_moments(coefficients: Arrays, grad: jax.Array, mu: jax.Array, nu: jax.Array) -> Arrays:
    b1, one_minus_b1, b2, one_minus_b2 = coefficients[:4]
    return b1 * mu + one_minus_b1 * grad, b2 * nu + one_minus_b2 * _square(grad)


def _adam_direction(
    coefficients: Arrays, grad: jax.Array, mu: jax.Array, nu: jax.Array, nesterov: bool = False
) -> jax.Array:
    mu_weight, grad_weight, nu_weight, eps_root, eps = coefficients[4:]
    momentum = mu_weight * mu + grad_weight * grad if nesterov else mu_weight * mu
    return momentum / (jnp.sqrt(nu_weight * nu + eps_root) + eps)


def _lion_moments(coefficients: Arrays, grad: jax.Array, mu: jax.Array) -> Arrays:
    b2, one_minus_b2 = coefficients[2:]
    return (b2 * mu + one_minus_b2 * grad,)


def _lion_direction(coefficients: Arrays, grad: jax.Array, mu: jax.Array) -> jax.Array:
    b1, one_minus_b1 = coefficients[:2]
    return jnp.sign(b1 * mu + one_minus_b1 * grad)


def _adagrad_moments(coefficients: Arrays, grad: jax.Array, squares: jax.Array) -> Arrays:
    return (squares + _square(grad),)


def _adagrad_direction(coefficients: Arrays, grad: jax.Array, squares: jax.Array) -> jax.Array:
    (eps,) = coefficients
    return grad * jnp.where(squares > 0, jax.lax.rsqrt(squares + eps), 0)


FORMULAS = {
    "adam": Formula(_adam_moments, _adam_direction),
    "nadam": Formula(_adam_moments, functools.partial(_adam_direction, nesterov=True)),
    "lion": Formula(_lion_moments, _lion_direction, directs_from_new_moments=False),
    "adagrad": Formula(_adagrad_moments, _adagrad_direction),
}


def advance(
    coefficients: jax.Array, grad: jax.Array, *moments: jax.Array, rule: str, dtype: jnp.dtype
) -> list[jax.Array]:
    """What the primitive means. Moments visit the device and return to where they were."""
    formula = FORMULAS[rule]
    columns, wide_grad, *before = widen(coefficients, grad, *moments)
    after = formula.moments(columns, wide_grad, *before)
    directing = after if formula.directs_from_new_moments else before
    return [
        formula.direction(columns, wide_grad, *directing).astype(dtype),
        *(
            to_space(new.astype(old.dtype), jax.typeof(old).memory_space)
            for new, old in zip(after, moments, strict=True)
        ),
    ]


def widen(coefficients: jax.Array, *arrays: jax.Array) -> list[Any]:
    """A formula's arguments: on the device, in the coefficients' precision, and of one rank."""
    trailing = (1,) * (arrays[0].ndim - coefficients.ndim + 1)
    columns = [c.reshape(c.shape + trailing) for c in jnp.unstack(coefficients, axis=-1)]
    wide = [_complex_or_real(x.dtype, coefficients.dtype) for x in arrays]
    return [
        columns,
        *(to_space(x, Space.Device).astype(w) for x, w in zip(arrays, wide, strict=True)),
    ]


def _complex_or_real(dtype: jnp.dtype, real: jnp.dtype) -> jnp.dtype:
    """The dtype of `real`'s precision that can hold values of `dtype`."""
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return real
    return jnp.dtype(jnp.complex128 if real == jnp.float64 else jnp.complex64)
