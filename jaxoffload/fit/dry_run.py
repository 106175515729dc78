"""Traces the Trainer's own step from shapes, and has it compiled."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxoffload._types import LossFn
from jaxoffload.device.arguments import wrap_arguments
from jaxoffload.device.launch import Needs, executables_of
from jaxoffload.device.program import Program
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fit import compiler
from jaxoffload.fit.gpus import Gpu
from jaxoffload.spec import sharding
from jaxoffload.spec.leaves import Leaf
from jaxoffload.state.stores import piece_bytes


class CompiledStep(NamedTuple):
    """What a step takes on each device. The optimizer's state and `accumulate` do not change it."""

    pool_bytes: int  # In JAX's pool, at the peak.
    needs: Needs  # As the Trainer's budget will see them.
    resident_bytes: int = 0  # Of weights.
    trained_bytes: int = 0  # Of the weights that train, were they resident.
    weight_bytes: int = 0  # Of all weights, likewise.
    bytes_down: int = 0
    fetched_bytes: int = 0  # Of weights and activations, if the route can tell.
    late_gradients: tuple[str, ...] = ()
    hlo: str = ""


def compile_step(loss_fn: LossFn, blueprint: Blueprint, args: Any, gpu: Gpu | None) -> CompiledStep:
    """For this GPU, which need not be here, or with None for the devices of the blueprint."""
    if gpu and (problem := compiler.missing()):
        raise ImportError(problem)
    model, devices = blueprint.model, blueprint.model.mesh.size
    program = Program(loss_fn, model, blueprint.options, blueprint.new_route())
    traced = _trace(program, args)
    if gpu:
        compiled = compiler.compile_for_gpu(traced, gpu, devices)
    else:
        with program.scope():
            compiled = compiler.compile_attached(traced)

    def on_each_device(leaves: list[Leaf]) -> int:
        types = map(program.device_type, leaves)
        return sum(math.prod(t.sharding.shard_shape(t.shape)) * t.dtype.itemsize for t in types)

    resident = uploading = on_each_device([x for x in model.arrays if not x.is_streamed])
    if resident and devices > 1:  # While a leaf is gathered, its uploaded piece stands beside it.
        uploading += max(piece_bytes(blueprint.weight_types))
    own = executables_of(traced)
    return CompiledStep(
        pool_bytes=max(compiled.device_bytes, uploading),
        needs=Needs(compiled.scratch_bytes, compiled.pinned_scratch_bytes, own.activation_bytes),
        resident_bytes=resident,
        trained_bytes=on_each_device(model.trained),
        weight_bytes=on_each_device(model.arrays),
        bytes_down=compiled.pinned_result_bytes + own.sent_bytes,
        fetched_bytes=own.fetched_bytes,
        late_gradients=tuple(program.late),
        hlo=compiled.hlo,
    )


def _trace(program: Program, args: Any) -> jax.stages.Traced:
    def weight(leaf: Leaf) -> Any:
        on_device = program.device_type(leaf)
        if not leaf.is_streamed:
            return on_device
        dtype = leaf.type.dtype if leaf in program.model.frozen else on_device.dtype
        return program.route.streamed_type(leaf.partition, dtype)

    program.find_exact(program.loss_fn, args)
    argument = lambda leaf: sharding.argument_type(leaf, program.model.mesh)
    weights = list(map(weight, program.model.arrays))
    with program.scope():
        return program.step.trace(weights, np.float32(1), wrap_arguments(args, argument))
