"""Each function sets up one optimizer on leaves of the given shapes and returns its step."""

import ctypes
import functools
import itertools
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoffload import kernel

Shapes = Sequence[tuple[int, ...]]
Step = Callable[[], object]

RATE = 1e-4
CLIP_NORM = 1.0


def random_leaves(shapes: Shapes, dtype: Any = np.float32) -> list[np.ndarray]:
    pattern = np.random.default_rng(0).normal(0, 0.01, 100_003).astype(dtype)
    leaves = zero_leaves(shapes, dtype)
    for leaf in leaves:
        leaf[...] = np.resize(pattern, leaf.shape)
    return leaves


def zero_leaves(shapes: Shapes, dtype: Any = np.float32) -> list[np.ndarray]:
    return [kernel.zeros(shape, dtype) for shape in shapes]


def ours(shapes: Shapes) -> Step:
    arrays = random_leaves(shapes), random_leaves(shapes), zero_leaves(shapes), zero_leaves(shapes)
    steps = itertools.count(1)
    return lambda: kernel.adam_step(*arrays, step=next(steps), learning_rate=RATE)


def ours_mixed(shapes: Shapes, state_dtype: Any = np.float32) -> Step:
    """The norm, then one pass that clips, steps and narrows."""
    params, grads = random_leaves(shapes), random_leaves(shapes, jnp.bfloat16)
    mu, nu = zero_leaves(shapes, state_dtype), zero_leaves(shapes, state_dtype)
    out = zero_leaves(shapes, jnp.bfloat16)
    steps = itertools.count(1)

    def step() -> None:
        scale = min(1.0, CLIP_NORM / math.sqrt(kernel.squared_norm(grads)))
        kernel.adam_step(
            params, grads, mu, nu, step=next(steps), learning_rate=RATE, grad_scale=scale, out=out
        )

    return step


def memory_loop(shapes: Shapes, *, mixed: bool, prefetch: bool) -> Step:
    flat = [(sum(map(math.prod, shapes)),)]
    arrays = random_leaves(flat, jnp.bfloat16 if mixed else np.float32)
    for dtype in [np.float32] * 3 + [jnp.bfloat16] * mixed:
        arrays += zero_leaves(flat, dtype)
    loop = _memory_loops().mixed_step if mixed else _memory_loops().fp32_step
    size = ctypes.c_int64(arrays[0].size)
    return lambda: loop(size, prefetch, *(ctypes.c_void_p(a.ctypes.data) for a in arrays))


@functools.cache
def _memory_loops() -> ctypes.CDLL:
    source = Path(__file__).with_name("memory_loop.cc")
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/memory_loop.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def jitted(shapes: Shapes, optimizer: optax.GradientTransformation) -> Step:
    """A donated step on JAX's CPU backend."""

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carry: Any, grads: Any) -> Any:
        params, state = carry
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    cpu = jax.devices("cpu")[0]
    params, grads = ([jnp.array(x, device=cpu) for x in random_leaves(shapes)] for _ in range(2))
    carry = params, optimizer.init(params)

    def step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(advance(carry, grads))

    return step


def torch_parameters(shapes: Shapes) -> list[Any]:
    """In PyTorch's own memory, as its users have them."""
    import torch

    params = [torch.nn.Parameter(torch.tensor(leaf)) for leaf in random_leaves(shapes)]
    for param in params:
        param.grad = param.detach().clone()
    return params


def pytorch(params: list[Any], **options: Any) -> Any:
    import torch

    return torch.optim.Adam(params, lr=RATE, **options)


def deepspeed(params: list[Any], **options: Any) -> Any:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(params, lr=RATE, **options)


def peer(shapes: Shapes, build: Callable[..., Any], **options: Any) -> Step:
    return build(torch_parameters(shapes), **options).step
