"""Builds a Trainer's parts, refusing what cannot work before the large allocations."""

import dataclasses
import functools
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxoffload import _trees
from jaxoffload._cluster import Cluster
from jaxoffload._host import format_bytes
from jaxoffload._types import LossFn, Optimizer, PyTree
from jaxoffload.device import pinned
from jaxoffload.device.program import Program
from jaxoffload.device.route import Route
from jaxoffload.engine import direct_check, memory, pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.budget import Budget
from jaxoffload.engine.cores import CoreTeams
from jaxoffload.engine.host_state import HostState
from jaxoffload.engine.pipeline import Pipeline
from jaxoffload.engine.weights import DeviceWeights
from jaxoffload.spec.options import Options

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
    fallbacks = _fallbacks(options)
    while True:
        budget = Budget(blueprint)
        try:
            cluster.together(functools.partial(budget.require, cores.processes_on_host))
            if not (failure := _try_route(blueprint, cluster)):
                with cluster.agreeing(OSError, MemoryError):
                    parts = blueprint, blueprint.new_route(), cluster, cores, budget
                    pipeline = build(loss_fn, values, moments, *parts)
                break
        except BaseException:
            blueprint.store.discard()  # The error's traceback would hold on to the disk's space.
            raise
        blueprint = _fall_back(params, blueprint, fallbacks, failure)
    if notice := pipeline.program.route.notice():
        warnings.warn(f"jaxoffload: {notice}", stacklevel=3)
    return pipeline


def build(
    loss_fn: LossFn,
    values: Sequence[Any],
    moments: list[Any] | None,
    blueprint: Blueprint,
    route: Route,
    cluster: Cluster,
    cores: CoreTeams,
    budget: Budget,
) -> Pipeline:
    """Allocates what the blueprint lists, with no checks."""
    budget.allot()
    weights = DeviceWeights(blueprint, Program(loss_fn, blueprint.model, blueprint.options, route))
    cluster.together(lambda: route.connect(blueprint.rings, blueprint.link_buffer_bytes, cores.run))
    cluster.together(weights.stage)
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


def _try_route(blueprint: Blueprint, cluster: Cluster) -> str | None:
    """Why it cannot be used. The route is part of the step, so all processes take the same."""
    trial = TRIALS.get(blueprint.options.transfer)
    return trial and cluster.attempt(lambda: trial(blueprint))


def _fallbacks(options: Options) -> list[str]:
    """A callback comes last: it is the slowest, and XLA stages it through pinned memory too."""
    names = ["pinned", "direct"] if options.stream_params else ["pinned", "direct", "callback"]
    return [name for name in names if name != options.transfer]


def _fall_back(params: PyTree, failed: Blueprint, fallbacks: list[str], failure: str) -> Blueprint:
    """Takes the first of the `fallbacks`, aloud."""
    failed.store.discard()
    if not fallbacks:
        raise MemoryError(f"stream_params=True has no route left: {failure}")
    options = dataclasses.replace(
        failed.options, transfer=fallbacks.pop(0), offload_activations=False
    )
    loss = ", without offload_activations" if failed.options.offload_activations else ""
    message = f"jaxoffload: {failure}. Using transfer={options.transfer!r}{loss}."
    warnings.warn(message, stacklevel=4)
    return Blueprint(params, failed.optimizer, options, failed)


def _try_direct(blueprint: Blueprint) -> None:
    folder = blueprint.options.state_dir if blueprint.spills_staged else None
    for device in blueprint.model.mesh.local_devices:
        if device.platform not in direct_check.TRUSTED_PLATFORMS:
            try:
                direct_check.self_test(device, build, folder)
            except Exception as error:
                raise RuntimeError(f"transfer='direct' failed its self-test: {error}") from error


def _try_pinned(blueprint: Blueprint) -> None:
    model, allocations = blueprint.model, memory.pool_allocations(blueprint)
    try:
        pinned.self_test(model.mesh.local_devices[0])
        if model.platform == "gpu":
            pool.reserved_bytes(allocations, pool.limit())
            # The pool keeps these bytes. Else the driver might refuse only the first gradients.
            route = blueprint.new_route()
            _ = [route.stage(*plane) for plane in blueprint.staged_types]
    except Exception as error:
        raise RuntimeError(
            f"cannot use {format_bytes(sum(allocations))} of pinned host memory for each GPU, "
            f"which the driver may limit, and {pool.SETTING} caps when JAX starts: {error}"
        ) from error


TRIALS = {"direct": _try_direct, "pinned": _try_pinned}
