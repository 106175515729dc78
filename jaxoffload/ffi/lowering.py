"""Chooses between the C++ kernel and plain JAX when a program is lowered for a platform."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxoffload import _host
from jaxoffload._compat import internals, xla_gpu
from jaxoffload.ffi import calls, plain
from jaxoffload.ffi.spaces import Space
from jaxoffload.kernel.rules import Adam

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
KERNEL_CALLS = {"cpu": calls.on_cpu, "cuda": calls.on_cuda}


def lower(ctx: Any, *operands: Any, platform: str | None, **params: Any) -> Any:
    internals.pair_within_memory_kinds(ctx.module_context.module)
    is_offloaded = all(moment.memory_space == Space.Host for moment in ctx.avals_in[2:])
    form: Any = plain.advance if is_offloaded or platform == "cpu" else _plain_wherever_they_are
    # Moments that are already on an accelerator are best updated there; `update` has warned.
    if is_offloaded or platform == "cpu":
        others = {str(x.dtype) for x in ctx.avals_in if x.dtype not in KERNEL_DTYPES}
        reason = f"the C++ kernel does not take {min(others)}" if others else obstacle(platform)
        if reason is None:
            form = KERNEL_CALLS[str(platform)]
        elif is_offloaded:
            warnings.warn(
                f"jaxoffload: {reason}. The moments stay in host memory, but the update runs in "
                "plain JAX on the device, which copies them there and back every step.",
                stacklevel=1,
            )
    return mlir.lower_fun(functools.partial(form, **params))(ctx, *operands)


def _plain_wherever_they_are(coefficients: Any, grad: Any, *moments: Any, **params: Any) -> Any:
    """Orbax restores pinned arrays that JAX types as the device's, and XLA will not guess."""
    return plain.advance(coefficients, grad, *jax.device_put(moments, Space.Device), **params)


def obstacle(platform: str | None) -> str | None:
    """Why the kernel cannot be used on `platform`, if it cannot."""
    if _host.switch("JAXOFFLOAD_PLAIN"):
        return "JAXOFFLOAD_PLAIN=1 is set"
    if platform not in KERNEL_CALLS:
        return "the C++ kernel has no handler for this platform"
    if platform == "cuda" and not xla_gpu.CALLS_KERNEL_ON_HOST_OPERANDS:
        return "on a GPU the C++ kernel needs jax 0.11 or newer"
    return _cuda_failure() if platform == "cuda" else None


@functools.cache
def _cuda_failure() -> str | None:
    """XLA tolerates host operands but does not promise to, so each GPU gets a trial."""
    try:
        calls.register_for_cuda()
        with ThreadPoolExecutor(1) as thread:  # Away from the trace that is being lowered.
            list(thread.map(self_test, _gpus()))
    except Exception as error:  # Whatever went wrong, the plain form still works.
        return f"the C++ kernel failed its self-test on this GPU ({error})"
    return None


def _gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]


def self_test(device: Any) -> None:
    """Raises unless a small update by the kernel agrees with plain JAX."""
    with jax.set_mesh(None):
        rng = np.random.default_rng(0)
        grad, *moments = rng.uniform(0.1, 1, (3, 7, 111)).astype(np.float32)
        coefficients = np.array(Adam(0.9, 0.99, 1e-8).coefficients(3), np.float32)
        options: dict[str, Any] = {"rule": "adam", "dtype": jnp.dtype(jnp.float32)}
        on_device = jax.device_put((coefficients, grad, *moments), device)
        want = jax.jit(functools.partial(plain.advance, **options))(*on_device)

        call = KERNEL_CALLS["cpu" if device.platform == "cpu" else "cuda"]
        sharding = on_device[1].sharding
        pinned = sharding.with_memory_kind("pinned_host")
        step = jax.jit(
            functools.partial(call, **options),
            donate_argnums=(2, 3),
            out_shardings=[sharding, pinned, pinned],
        )
        results = step(*on_device[:2], *jax.device_put(moments, pinned))
        for got, expected in zip(results, want, strict=True):
            if not np.allclose(np.asarray(got), np.asarray(expected), rtol=1e-5, atol=0):
                raise RuntimeError("its result differs from plain JAX's")
