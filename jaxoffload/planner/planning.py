"""Traces the Trainer's own step from shapes, and has it compiled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxoffload import _trees
from jaxoffload.device.pinned import PinnedRoute
from jaxoffload.device.program import Program, wrap_arguments
from jaxoffload.engine import footprint, optimizers
from jaxoffload.model import sharding
from jaxoffload.model.leaves import Leaf, Model
from jaxoffload.model.options import Options, require_count
from jaxoffload.planner import compiler, gpus
from jaxoffload.planner.report import Plan


def plan(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: Any,
    *args: Any,
    gpu: str = "h100",
    devices: int | None = None,
    quiet: bool = False,
    **trainer_options: Any,
) -> Plan:
    """Compiles the step of `Trainer(loss_fn, params, optimizer, **trainer_options)` on `args`, and
    prints what it needs. Only shapes are used, so all arrays may be `jax.ShapeDtypeStruct`s.

    Args:
        gpu: "h100", "a100", "a100-40gb", "rtx4090" or "rtx5090".
        devices: How many GPUs, all along the axis "data". For other layouts pass `mesh`, which here
            may also be a shape, such as `{"data": 2, "model": 8}`, or an `AbstractMesh`.
        quiet: Prints nothing. `str(result)` is the same table.
    """
    target = gpus.find(gpu)
    trainer_options.pop("opt_state", None)  # Its values change no size.
    mesh = _abstract_mesh(trainer_options.pop("mesh", None), devices)
    options = Options(**trainer_options, mesh=mesh)
    if options.transfer != "pinned":
        raise ValueError(
            "transfer='callback' cannot be planned: host callbacks compile only on a real GPU. "
            "Plan with transfer='pinned'; the host bytes are the same, with none of them pinned."
        )
    if problem := compiler.missing():
        raise ImportError(problem)

    with jax.set_mesh(None):
        model = Model(params, options)
        state = optimizers.state_types(optimizer, model, options.state_dtype)
        program = Program(loss_fn, model, options, PinnedRoute([x.layout for x in model.trained]))
        compiled = compiler.compile_for_gpu(_trace(program, args), gpu, model.mesh.size)
    needs = footprint.measure(model, options, state, optimizers.recipe_of(optimizer) is not None)
    result = _summarize(program, target, compiled, needs, footprint.nbytes(state))
    if not quiet:
        print(result)
    return result


def _abstract_mesh(mesh: Any, devices: int | None) -> AbstractMesh | None:
    if devices is not None:
        require_count("devices", devices, least=1)
        mesh = {sharding.DATA_AXIS: devices} if mesh is None else mesh
    if isinstance(mesh, Mapping):
        for axis, size in mesh.items():
            require_count(f"mesh[{axis!r}]", size, least=1)
        mesh = AbstractMesh(tuple(mesh.values()), tuple(mesh))
    if devices is not None and devices != mesh.size:
        raise ValueError(f"devices={devices}, but the mesh has {mesh.size}")
    return mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh


def _trace(program: Program, args: Any) -> Any:
    mesh = program.model.mesh

    def weight(leaf: Leaf) -> jax.ShapeDtypeStruct:
        on_device = program.device_type(leaf)
        if not leaf.is_streamed:
            return on_device
        dtype = leaf.type.dtype if leaf in program.model.frozen else on_device.dtype
        pinned = leaf.layout.host_sharding("pinned_host")
        return jax.ShapeDtypeStruct(leaf.layout.host_shape, dtype, sharding=pinned)

    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, _trees.ARRAYS):
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(
            leaf.shape, dtype, sharding=sharding.argument_sharding(leaf, mesh)
        )

    weights = list(map(weight, program.model.arrays))
    with program.scope():
        return program.step.trace(weights, np.float32(1), wrap_arguments(args, argument))


def _summarize(
    program: Program,
    gpu: gpus.Gpu,
    compiled: compiler.Compiled,
    needs: footprint.Footprint,
    state_bytes: int,
) -> Plan:
    model, options = program.model, program.options
    devices = model.mesh.size

    def on_each_device(leaves: list[Leaf]) -> int:
        types = map(program.device_type, leaves)
        return sum(math.prod(t.sharding.shard_shape(t.shape)) * t.dtype.itemsize for t in types)

    resident = on_each_device([leaf for leaf in model.arrays if not leaf.is_streamed])
    # While a leaf is gathered after its upload, the uploaded piece stands beside it.
    largest = max(leaf.layout.size for leaf in model.trained) * options.compute_dtype.itemsize
    uploading = resident + largest // devices if resident and devices > 1 else 0

    count = sum(leaf.layout.size for leaf in model.trained)
    trained = on_each_device(model.trained)
    state = (
        (4 * count * (options.compute_dtype != np.float32) + state_bytes) * trained // needs.weights
    )
    streamed = footprint.nbytes([leaf.type for leaf in model.frozen if leaf.is_streamed])
    scratch = compiled.pinned_scratch_bytes * devices
    return Plan(
        device_bytes=max(compiled.device_bytes, uploading),
        host_bytes=needs.host + scratch,
        pinned_bytes=needs.pinned + scratch,
        hlo=compiled.hlo,
        gpu=gpu,
        devices=devices,
        parameters=count,
        resident_weight_bytes=resident,
        bytes_down=compiled.pinned_result_bytes,
        bytes_up=(
            2 * (needs.weights + streamed)
            if options.stream_params
            else needs.weights // options.accumulate
        )
        // devices,
        bytes_without_offload=(
            compiled.device_bytes - resident + on_each_device(model.arrays) + trained + state
        ),
        late_gradients=tuple(program.late),
    )
