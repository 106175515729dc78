"""Compiles so that transfers inside a step are fast and right."""

import functools
from collections.abc import Callable

import jax

from jaxoffload._compat import xla_gpu

GPU_COMPILER_OPTIONS = xla_gpu.COMPILER_OPTIONS


def jit_for(platform: str | None) -> Callable[..., jax.stages.Wrapped]:
    """`jax.jit`, with the options that the platform needs."""
    options = GPU_COMPILER_OPTIONS if platform == "gpu" else None
    return functools.partial(jax.jit, compiler_options=options)
