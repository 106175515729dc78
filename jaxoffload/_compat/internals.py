"""Everything that reaches past JAX's public interface."""

import functools
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

ALIAS, KIND, DONE = "tf.aliasing_output", "mhlo.memory_kind", "jaxoffload.donations_paired"


@functools.cache
def let_pinned_cpu_arrays_be_sharded() -> None:
    """Mends `device_put` from one CPU device's pinned memory to several devices.

    jax 0.12 cuts the shards with a compiled function, then refuses to copy results that were
    computed into pinned memory. Only JAXOFFLOAD_PINNED=1 puts moments there on the CPU backend.
    """
    if jax.__version_info__ < (0, 12):
        return
    from jax._src.array import ArrayImpl

    cut = ArrayImpl._multi_slice  # type: ignore[attr-defined]

    def cut_copyably(array: Any, *indices: Any) -> list[Any]:
        shards = cut(array, *indices)
        if (array.sharding.memory_kind, array.device.platform) == ("pinned_host", "cpu"):
            return [np.array(shard) for shard in shards]
        return shards

    ArrayImpl._multi_slice = cut_copyably  # type: ignore[attr-defined]


def callback_sharding(ctx: Any) -> Any:
    """The sharding that JAX gives its own callbacks when it lowers them."""
    from jax._src.callback import _callback_op_sharding

    return _callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)


def outside_any_trace() -> AbstractContextManager[None]:
    """Lets a signal handler compute, though it has interrupted the tracing of a function."""
    from jax._src.core import eval_context

    return eval_context()


def coordination_client() -> Any:
    """The key-value store and barriers of `jax.distributed`."""
    from jax._src.distributed import global_state

    return global_state.client


def lower_with_devices(primitive: Any) -> None:
    """Lets the primitive's lowering use `custom_partitioning`, which must know the devices."""
    from jax._src.dispatch import prim_requires_devices_during_lowering

    prim_requires_devices_during_lowering.add(primitive)


def compile_module(module: Any, devices: list[Any], flags: dict[str, Any]) -> Any:
    """Compiles StableHLO for devices that need not exist. Lowering for them drops memory kinds."""
    from jax._src import compiler
    from jax._src.lib import xla_client

    count = len(devices)
    options = compiler.get_compile_options(
        1, count, np.arange(count).reshape(1, count), env_options_overrides=dict(flags)
    )
    options.executable_build_options.use_spmd_partitioning = count > 1
    options.executable_build_options.use_shardy_partitioner = True
    return devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)


def accept_packed_arguments(program: jax.stages.Compiled) -> None:
    """Mends a compiled program that takes an array of under 8 bits an element.

    Such an array leaves that width out of its layout, so the program would refuse it.
    """
    executable: Any = program._executable
    executable._xla_in_layouts = [
        None if layout and layout.sub_byte_element_size_in_bits else layout
        for layout in executable._xla_in_layouts
    ]


def pair_within_memory_kinds(module: Any) -> None:
    """Mends a module that is being lowered, so that a donated buffer keeps its kind of memory.

    Unless `jit` is given `out_shardings`, JAX hands each donated argument to the first free result
    of its shape, wherever that should be. A step that donates only its optimizer state would get
    its new weights in the moments' pinned buffers, and a copy of the moments besides.
    """
    if DONE in module.operation.attributes:
        return
    module.operation.attributes[DONE] = ir.UnitAttr.get()
    main: Any = ir.SymbolTable(module.operation)["main"]
    if not all(name in main.attributes for name in ("arg_attrs", "res_attrs")):
        return
    arguments, results = _dicts(main.arg_attrs), _dicts(main.result_attrs)
    pairs = {i: int(attrs[ALIAS]) for i, attrs in enumerate(arguments) if ALIAS in attrs}
    if all(_kind(arguments[i]) == _kind(results[j]) for i, j in pairs.items()):
        return

    free = defaultdict(list)
    for j, result_type in enumerate(main.type.results):
        free[result_type, _kind(results[j])].append(j)
    argument_types = main.type.inputs
    for i in pairs:
        del arguments[i][ALIAS]
        if fitting := free[argument_types[i], _kind(arguments[i])]:
            arguments[i][ALIAS] = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), fitting.pop(0)
            )
    main.arg_attrs = ir.ArrayAttr.get(list(map(ir.DictAttr.get, arguments)))


def _dicts(attributes: Any) -> list[dict[str, Any]]:
    return [{named.name: named.attr for named in entry} for entry in attributes]


def _kind(attributes: dict[str, Any]) -> str:
    return attributes[KIND].value if KIND in attributes else "device"
