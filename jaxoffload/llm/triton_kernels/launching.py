"""Compiles a kernel with Triton, with or without a GPU, and calls it from JAX."""

import functools
import importlib
import importlib.util
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxoffload._compat import ptx
from jaxoffload.spec.sharding import DATA_AXIS

# One PTX serves every card from Ampere on, since the driver compiles it for its own.
CAPABILITY, PTX_VERSION = 80, 80
MOST_SHARED_BYTES = 99 << 10  # For a block, on a consumer card.
LEAST_BLOCK = 16  # Of a tensor core's operands.
POINTERS = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32", "int32": "*i32"}


class Variant(NamedTuple):
    """A function of a `*_source` module, and what is compiled into it."""

    module: str
    function: str
    warps: int
    stages: int  # Of the pipeline that loads ahead of its loop.
    constants: tuple[tuple[str, Any], ...]


def obstacle(dtype: np.dtype) -> str | None:
    """Why no kernel of ours can take such arrays, on any card."""
    if dtype.name not in ("bfloat16", "float16"):
        return f"it does not compute in {dtype}"
    if importlib.util.find_spec("triton") is None:
        return 'it needs Triton: pip install "jaxoffload[cuda]"'
    return None


def block_for(size: int) -> int:
    """Triton's arrays have a power of two along each axis."""
    return max(1 << (size - 1).bit_length(), LEAST_BLOCK)


def call(
    variant: Variant,
    grid: Sequence[int],
    operands: Sequence[Any],
    results: Sequence[jax.Array | jax.ShapeDtypeStruct],
    aliases: Mapping[int, int] | None = None,
) -> list[jax.Array]:
    """The kernel must write every element of arrays like `results`.

    `aliases` gives, for an operand's number, that of the result which takes over its memory.
    """
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    dtypes = tuple(x.dtype.name for x in (*operands, *types))
    kernel = build(variant, dtypes)
    # Triton appends pointers to scratch memory, which these kernels do not use.
    parameters = len(set(re.findall(rf"{kernel.name}_param_\d+", kernel.ptx)))
    unused = [jax.ShapeDtypeStruct((16,), np.uint8)] * (parameters - len(dtypes))
    return ptx.launch(kernel, grid, operands, types + unused, aliases or {})[: len(types)]


@functools.cache
def build(variant: Variant, dtypes: tuple[str, ...]) -> ptx.Kernel:
    import triton  # That takes a second, and only a GPU's step needs it.
    from triton.backends.compiler import GPUTarget

    function = getattr(importlib.import_module(f"{__package__}.{variant.module}"), variant.function)
    constants = dict(variant.constants)
    signature = {name: POINTERS[x] for name, x in zip(function.arg_names, dtypes, strict=False)}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(dtypes))}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "ptx_version": PTX_VERSION}
    options["enable_fp_fusion"] = True
    built = triton.compile(source, GPUTarget("cuda", CAPABILITY, 32), options)
    if (shared := built.metadata.shared) > MOST_SHARED_BYTES:
        raise ValueError(f"{variant.function} would need {shared:,} bytes of shared memory")
    return ptx.Kernel(
        built.metadata.name, _without_paths(built.asm["ptx"]), 32 * variant.warps, shared
    )


def _without_paths(text: str) -> str:
    """Its table of source lines would tie the compiled step to where we are installed."""
    code = re.split(r"^\s*\.file\b", text, maxsplit=1, flags=re.MULTILINE)[0]
    return re.sub(r"^\s*\.loc\b.*\n|//.*", "", code, flags=re.MULTILINE)


def on_each_device(fn: Callable[..., Any], rows: int, heads: int) -> Callable[..., Any]:
    """XLA cannot split a kernel. `fn` takes and returns arrays of [rows, length, heads, ...].

    An operand of two axes has no heads, and a vector goes to all. A tile's rows are split already.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 1:
        return fn
    others = tuple(axis for axis in mesh.auto_axes if axis != DATA_AXIS)
    splits_rows = DATA_AXIS in mesh.auto_axes and rows % mesh.shape[DATA_AXIS] == 0
    splits_heads = others and heads % math.prod(mesh.shape[axis] for axis in others) == 0
    spec = (DATA_AXIS if splits_rows else None, None, others if splits_heads else None)

    def split(*operands: jax.Array) -> Any:
        specs = tuple(jax.P(*spec[: x.ndim] if x.ndim > 1 else ()) for x in operands)
        options: dict[str, Any] = {"axis_names": set(mesh.auto_axes), "check_vma": False}
        return jax.shard_map(fn, in_specs=specs, out_specs=jax.P(*spec), **options)(*operands)

    return split


def on_every_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel that cannot be split further: each device runs all of it."""
    mesh = jax.sharding.get_abstract_mesh()
    if math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 1:
        return fn
    axes = set(mesh.auto_axes)
    return jax.shard_map(fn, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes, check_vma=False)
