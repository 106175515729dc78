"""Builds a Trainer's parts, refusing what cannot work before the large allocations."""

import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffload import _trees
from jaxoffload._cluster import Cluster
from jaxoffload._machine import format_bytes
from jaxoffload.device import pinned, pool
from jaxoffload.device.callback import CallbackRoute
from jaxoffload.device.program import Program
from jaxoffload.device.route import Route, Staged
from jaxoffload.engine import footprint, optimizers
from jaxoffload.engine.cores import Crew
from jaxoffload.engine.host import Host
from jaxoffload.engine.weights import DeviceWeights, stage_trained
from jaxoffload.model.leaves import Model
from jaxoffload.model.options import Options
from jaxoffload.state.host_array import HostArray

log = logging.getLogger("jaxoffload")


class Parts(NamedTuple):
    program: Program
    host: Host
    weights: DeviceWeights
    state_types: Any


class _Transport(NamedTuple):
    route: Route
    buffers: list[list[Staged]]
    frozen: list[Staged]


def assemble(
    loss_fn: Callable, params: Any, optimizer: Any, opt_state: Any, options: Options
) -> Parts:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
    if isinstance(options.mesh, jax.sharding.AbstractMesh):
        raise TypeError("mesh must have devices; an AbstractMesh is for jaxoffload.plan")
    model = Model(params, options)
    values = model.values(params)
    types = optimizers.state_types(optimizer, model, options.state_dtype)
    if opt_state is not None:
        # A run that began under Optax may have moments for leaves that are frozen now.
        frozen_names = tuple(leaf.name for leaf in model.frozen)
        is_frozen = lambda name: name.endswith(frozen_names)
        try:
            opt_state = _trees.match(
                "opt_state", opt_state, _trees.by_name(types), ignore=is_frozen
            )
        except ValueError as error:
            raise ValueError(
                f"{error}. The state must come from the same optimizer, with the same chain and "
                "schedules, on the same tree."
            ) from None

    cluster = Cluster(model.mesh)
    crew = Crew(cluster, model.mesh.local_devices)
    recipe = optimizers.recipe_of(optimizer)
    needs = footprint.measure(model, options, types, is_fused=recipe is not None)
    share = crew.processes_on_host / cluster.size
    cluster.together(lambda: footprint.require_room(needs, model, options, share))

    route, buffers, frozen = _connect(model, options, cluster, needs.pinned // cluster.size)
    master = crew.zeros([leaf.layout for leaf in model.trained], np.float32)
    assign(master + [staged.host for staged in frozen], values)

    host_optimizer: optimizers.HostOptimizer
    if recipe:
        is_compact = options.state_dtype == jnp.bfloat16
        host_optimizer = optimizers.FusedOptimizer(recipe, types, model, master, crew, is_compact)
    else:
        log.info("jaxoffload: this optimizer is not fused; it runs jitted on the CPU device")
        host_optimizer = optimizers.JittedOptimizer(optimizer, types, model, master)
        if opt_state is None:
            host_optimizer.initialize()
    if opt_state is not None:
        assign(jax.tree.leaves(host_optimizer.state), opt_state)

    program = Program(loss_fn, model, options, route)
    host = Host(model, options, master, host_optimizer, buffers, crew, cluster)
    return Parts(program, host, DeviceWeights(program, frozen), types)


def assign(arrays: list[HostArray], values: list[Any]) -> None:
    for array, value in zip(arrays, values, strict=True):
        array.assign(_trees.to_numpy(value))


def _connect(model: Model, options: Options, cluster: Cluster, pinned_bytes: int) -> _Transport:
    layouts = [leaf.layout for leaf in model.trained]
    if options.transfer == "pinned":
        transport, failure = None, None
        try:
            _check_pinning(model, pinned_bytes)
            transport = _allocate(model, options, pinned.PinnedRoute(layouts))
        except Exception as error:  # Whatever a backend raises, the other route may still work.
            failure = str(error) or type(error).__name__
        # The route is part of the compiled step, so all processes must take the same.
        failure = next(filter(None, cluster.share(failure)), None)
        if transport and not failure:
            return transport
        reason = (
            f"cannot use {format_bytes(pinned_bytes)} of pinned host memory, which "
            f"{pool.SETTING} caps when JAX starts: {failure}"
        )
        if options.stream_params:
            raise MemoryError(f"stream_params=True {reason}")
        warnings.warn(f"jaxoffload: {reason}. Using the slower transfer='callback'.", stacklevel=4)
    return _allocate(model, options, CallbackRoute(layouts, options.compute_dtype))


def _check_pinning(model: Model, needed: int) -> None:
    device = model.mesh.local_devices[0]
    if device.platform == "gpu" and needed > pool.limit():
        raise MemoryError(f"the cap is {format_bytes(pool.limit())}")
    with jax.set_mesh(None):
        pinned.self_test(device)


def _allocate(model: Model, options: Options, route: Route) -> _Transport:
    copies = 2 if options.delay else 1
    buffers = [stage_trained(model, route, options.compute_dtype) for _ in range(copies)]
    frozen = [
        route.stage(leaf.layout, leaf.type.dtype)
        if leaf.is_streamed
        else Staged(HostArray.zeros(leaf.layout, _trees.stored_type(leaf.type).dtype))
        for leaf in model.frozen
    ]
    return _Transport(route, buffers, frozen)
