"""Traces the Trainer's own step from shapes, and has it compiled."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxoffload import _trees, fusion
from jaxoffload._types import LossFn, Optimizer, PyTree
from jaxoffload.device import direct
from jaxoffload.device.pinned import PinnedRoute
from jaxoffload.device.program import Program, wrap_arguments
from jaxoffload.device.route import Route
from jaxoffload.engine.blueprint import Blueprint, piece_bytes
from jaxoffload.model import sharding
from jaxoffload.model.leaves import Leaf
from jaxoffload.model.options import Options, require_count
from jaxoffload.planner import compiler, gpus, host
from jaxoffload.planner.report import Plan
from jaxoffload.state.stores import total_bytes


def plan(
    loss_fn: LossFn,
    params: PyTree,
    optimizer: Optimizer,
    *args: Any,
    gpu: str = "h100",
    devices: int | None = None,
    host_memory: int | str | None = None,
    quiet: bool = False,
    **trainer_options: Any,
) -> Plan:
    """Compiles the step of `Trainer(loss_fn, params, optimizer, **trainer_options)` on `args`, and
    prints what it needs. Only shapes are used, so all arrays may be `jax.ShapeDtypeStruct`s.

    Args:
        gpu: "h100", "h200", "a100", "a100-40gb", "rtx4090" or "rtx5090".
        devices: How many GPUs, all along the axis "data". For other layouts pass `mesh`, which here
            may also be a shape, such as `{"data": 2, "model": 8}`, or an `AbstractMesh`.
        host_memory: Bytes, or text such as "64GiB", on all hosts together. With it, `fits` covers
            the host too, and the advice names the least change of options that fits.
        quiet: Prints nothing. `str(result)` is the same table.
    """
    target = gpus.find(gpu)
    memory = None if host_memory is None else host.parse_bytes(host_memory, "host_memory")
    trainer_options.pop("opt_state", None)  # Its values change no size.
    mesh = _abstract_mesh(trainer_options.pop("mesh", None), devices)
    options = Options(**trainer_options, mesh=mesh)
    if options.transfer == "callback":
        raise ValueError(
            "transfer='callback' cannot be planned: host callbacks compile only on a real GPU. "
            "Plan with transfer='pinned'; the host bytes are the same, with none of them pinned."
        )
    if problem := compiler.missing():
        raise ImportError(problem)

    with jax.set_mesh(None):
        blueprint = Blueprint(params, optimizer, options)
        model = blueprint.model
        route: Route = PinnedRoute([leaf.layout for leaf in model.trained])
        if blueprint.is_direct:
            route = direct.DirectRoute(model, options.compute_dtype)
        program = Program(loss_fn, model, options, route)
        compiled = compiler.compile_for_gpu(_trace(program, args), gpu, model.mesh.size)
        result = _summarize(blueprint, program, target, compiled)
        result = dataclasses.replace(result, host_memory=memory)
        if memory and not result.fits_host:
            advice = host.advise(params, blueprint, compiled.pinned_scratch_bytes, memory)
            result = dataclasses.replace(result, host_advice=advice)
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

    def weight(leaf: Leaf) -> jax.ShapeDtypeStruct | np.ndarray:
        on_device = program.device_type(leaf)
        if not leaf.is_streamed:
            return on_device
        if program.options.transfer == "direct":
            return direct.ABSENT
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
    blueprint: Blueprint, program: Program, gpu: gpus.Gpu, compiled: compiler.Compiled
) -> Plan:
    model, options, footprint = blueprint.model, blueprint.options, blueprint.footprint()
    devices, weights = model.mesh.size, total_bytes(blueprint.weight_types)

    def on_each_device(leaves: list[Leaf]) -> int:
        types = map(program.device_type, leaves)
        return sum(math.prod(t.sharding.shard_shape(t.shape)) * t.dtype.itemsize for t in types)

    resident = on_each_device([leaf for leaf in model.arrays if not leaf.is_streamed])
    # While a leaf is gathered after its upload, the uploaded piece stands beside it.
    uploading = resident + max(piece_bytes(blueprint.weight_types)) * bool(resident and devices > 1)

    master = None if options.compute_dtype == np.float32 else model.master_types()
    trained = on_each_device(model.trained)
    state = _trees.nbytes([master, blueprint.recipe.state_types]) * trained // max(weights, 1)
    streamed = _trees.nbytes([leaf.type for leaf in model.frozen if leaf.is_streamed])
    uploaded = 2 * (weights + streamed) if options.stream_params else weights // options.accumulate

    on_host = host.count(blueprint, compiled.pinned_scratch_bytes)
    return Plan(
        device_bytes=max(compiled.device_bytes, uploading) + sum(blueprint.rings),
        host_bytes=on_host.total,
        pinned_bytes=on_host.pinned,
        hlo=compiled.hlo,
        gpu=gpu,
        devices=devices,
        parameters=sum(leaf.layout.size for leaf in model.trained),
        resident_weight_bytes=resident,
        bytes_down=compiled.pinned_result_bytes + program.route.bytes_sent,
        bytes_up=uploaded // devices,
        bytes_without_offload=(
            compiled.device_bytes - resident + on_each_device(model.arrays) + trained + state
        ),
        late_gradients=tuple(program.late),
        pool_slack_bytes=on_host.pool_slack,
        pool_limit_gib=on_host.better_limit_gib,
        baseline_bytes=on_host.baseline,
        update_path="fused" if isinstance(blueprint.recipe, fusion.Fused) else "optax",
        disk_bytes=footprint.disk,
        disk_written_bytes=blueprint.written_bytes(),
        notices=tuple(filter(None, [blueprint.unfused_notice(), blueprint.wear_notice()])),
    )
