"""Has XLA launch a kernel from its PTX, through a custom call that it has but does not document."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir


class Kernel(NamedTuple):
    """Its parameters are pointers: to the operands, and then to the results."""

    name: str
    ptx: str
    threads: int
    shared_bytes: int

    def __repr__(self) -> str:
        return self.name


def launch(
    kernel: Kernel,
    grid: Sequence[int],
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
) -> list[jax.Array]:
    """Traced, and only for CUDA. Every array lies in row-major order."""
    types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
    grid, pairs = (*grid, 1, 1)[:3], tuple(aliases.items())
    return _launch_p.bind(*operands, kernel=kernel, grid=grid, types=types, aliases=pairs)


def _lower(
    context: Any, *operands: Any, kernel: Kernel, grid: Sequence[int], types: Any, aliases: Any
) -> Any:
    sizes = dict(zip(("grid_x", "grid_y", "grid_z"), grid, strict=True))
    sizes |= {"block_x": kernel.threads, "block_y": 1, "block_z": 1}
    sizes["shared_mem_bytes"] = kernel.shared_bytes
    texts = {"name": kernel.name, "kernel_type": "ptx", "kernel_data": kernel.ptx}
    config = {key: mlir.i32_attr(size) for key, size in sizes.items()}
    config |= {key: ir.StringAttr.get(text) for key, text in texts.items()}
    options: dict[str, Any] = {"backend_config": str(ir.DictAttr.get(config)), "api_version": 2}
    options["operand_output_aliases"] = dict(aliases)
    return jax.ffi.ffi_lowering("__gpu$xla.gpu.ptx", **options)(context, *operands)


def _refuse(context: Any, *operands: Any, kernel: Kernel, **_: Any) -> Any:
    raise ValueError(f"the fused kernel {kernel.name} runs only on an NVIDIA GPU")


def _run(*operands: Any, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_launch_p.bind, **params))(*operands)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    """Under `vmap`, one launch after another."""
    batched = {
        i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    one = lambda own: _launch_p.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)
    results = jax.lax.map(one, batched)
    return results, [0] * len(results)


_launch_p = core.Primitive("jaxoffload_dot_kernel")  # The "dot" is for `jaxprs.is_product`.
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *_, types, **__: list(types))
_launch_p.def_impl(_run)
batching.primitive_batchers[_launch_p] = _batch
mlir.register_lowering(_launch_p, _lower, platform="cuda")
mlir.register_lowering(_launch_p, _refuse)
