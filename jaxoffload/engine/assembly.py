"""Builds a Trainer's parts, refusing what cannot work before the large allocations."""

import dataclasses
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxoffload import _trees
from jaxoffload._cluster import Cluster
from jaxoffload._machine import format_bytes
from jaxoffload._types import LossFn, Optimizer, PyTree
from jaxoffload.device import pinned
from jaxoffload.device.callback import CallbackRoute
from jaxoffload.device.direct import DirectRoute
from jaxoffload.device.program import Program
from jaxoffload.device.route import Route
from jaxoffload.engine import direct_check, memory, pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.budget import Budget
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.engine.host_state import HostState
from jaxoffload.engine.pipeline import Pipeline
from jaxoffload.engine.weights import DeviceWeights
from jaxoffload.model.options import Options

log = logging.getLogger("jaxoffload")


def assemble(
    loss_fn: LossFn, params: PyTree, optimizer: Optimizer, opt_state: PyTree, options: Options
) -> Pipeline:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
    if isinstance(options.mesh, jax.sharding.AbstractMesh):
        raise TypeError("mesh must have devices; an AbstractMesh is for jaxoffload.plan")
    blueprint = Blueprint(params, optimizer, options)
    values, mesh = blueprint.model.values(params), blueprint.model.mesh
    moments = None if opt_state is None else _match_state(opt_state, blueprint)
    if notice := memory.unfused_notice(blueprint):
        warnings.warn(f"jaxoffload: {notice}", stacklevel=3)
    elif not blueprint.is_fused:
        log.info("jaxoffload: this optimizer is not fused; it runs jitted on the CPU device")

    cluster = Cluster(mesh)
    cores = CoreTeams(cluster, mesh.local_devices)
    if blueprint.is_direct and (failure := cluster.attempt(lambda: _test_direct(mesh))):
        warnings.warn(
            f"jaxoffload: transfer='direct' failed its self-test: {failure}. Using "
            "transfer='pinned' if the host has the memory for that"
            + ", without offload_activations" * bool(options.offload_activations)
            + ".",
            stacklevel=3,
        )
        options = dataclasses.replace(options, transfer="pinned", offload_activations=False)
        blueprint = Blueprint(params, optimizer, options)
    budget = Budget(blueprint)
    try:
        cluster.together(lambda: budget.require(cores.processes_on_host))
        with cluster.agreeing(OSError, MemoryError):
            pipeline = build(loss_fn, blueprint, values, moments, cluster, cores, budget)
    except BaseException:
        blueprint.store.discard()  # The error's traceback would hold on to the disk's space.
        raise
    route = pipeline.program.route
    if isinstance(route, DirectRoute) and (notice := route.unpinned_notice()):
        warnings.warn(f"jaxoffload: {notice}", stacklevel=3)
    return pipeline


def build(
    loss_fn: LossFn,
    blueprint: Blueprint,
    values: Sequence[Any],
    moments: list[Any] | None,
    cluster: Cluster,
    cores: CoreTeams,
    budget: Budget,
) -> Pipeline:
    """Allocates what the blueprint lists, with no checks."""
    budget.allot()
    weights = _connect(loss_fn, blueprint, cluster, cores)
    state = HostState(blueprint, weights, cluster, cores)
    state.initialize(values, moments)
    return Pipeline(blueprint, weights, state, cluster, cores, budget)


def _match_state(opt_state: PyTree, blueprint: Blueprint) -> list[Any]:
    # A run that began under Optax may have moments for leaves that are frozen now.
    frozen = tuple(leaf.name for leaf in blueprint.model.frozen)
    expected = _trees.by_name(blueprint.state_types)
    try:
        return _trees.match("opt_state", opt_state, expected, lambda name: name.endswith(frozen))
    except ValueError as error:
        raise ValueError(
            f"{error}. The state must come from the same optimizer, with the same chain and "
            "schedules, on the same tree."
        ) from None


def _test_direct(mesh: jax.sharding.Mesh) -> None:
    for device in mesh.local_devices:
        if device.platform not in direct_check.TRUSTED_PLATFORMS:
            direct_check.self_test(device, build)


def _connect(
    loss_fn: LossFn, blueprint: Blueprint, cluster: Cluster, cores: CoreTeams
) -> DeviceWeights:
    """Stages the weights on a route. That is part of the step, so all processes take the same."""
    model, options = blueprint.model, blueprint.options
    partitions = [leaf.partition for leaf in model.trained]

    def on(route: Route) -> DeviceWeights:
        return DeviceWeights(blueprint, Program(loss_fn, model, options, route))

    def stage_pinned() -> None:
        if model.platform == "gpu":
            pool.reserved_bytes(memory.pool_allocations(blueprint), pool.limit())
        pinned.self_test(model.mesh.local_devices[0])
        weights.stage()

    if blueprint.is_direct:
        weights = on(direct := DirectRoute(model, options.compute_dtype))
        buffers = blueprint.link_buffer_bytes
        cluster.together(lambda: direct.connect(blueprint.rings, buffers, cores.run))
        cluster.together(weights.stage)
        return weights
    if options.transfer == "pinned":
        weights = on(pinned.PinnedRoute(partitions))
        if not (failure := cluster.attempt(stage_pinned)):
            return weights
        reason = (
            f"cannot use {format_bytes(sum(memory.pool_allocations(blueprint)))} of pinned host "
            f"memory for each GPU, which {pool.SETTING} caps when JAX starts: {failure}"
        )
        if options.stream_params:
            raise MemoryError(f"stream_params=True {reason}")
        warnings.warn(f"jaxoffload: {reason}. Using the slower transfer='callback'.", stacklevel=5)
    weights = on(CallbackRoute(partitions, options.compute_dtype))
    weights.stage()
    return weights
