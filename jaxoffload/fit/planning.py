"""`jaxoffload.plan`: a Trainer's own arguments, as a job with a single layout."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxoffload._types import LossFn, Optimizer, PyTree
from jaxoffload.engine import pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fit import advice, gpus, report
from jaxoffload.fit.layouts import Changes, Estimate, Layout, smaller_states
from jaxoffload.fit.machine import Machine
from jaxoffload.fit.report import Plan
from jaxoffload.fit.search import Search
from jaxoffload.spec import sharding
from jaxoffload.spec.options import Options, require_count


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
        gpu: A name such as "h100", "a100" or "rtx4090". docs/fitting.md lists them all.
        devices: How many GPUs, all along the axis "data". For other layouts pass `mesh`, which here
            may also be a shape, such as `{"data": 2, "model": 8}`, or an `AbstractMesh`.
        host_memory: Bytes, or text such as "64GiB", on all hosts together. With it, `fits` covers
            the host too, and the advice names the least change of options that fits. With
            `state_dir` the disk takes what does not fit, as it would for the Trainer.
        quiet: Prints nothing. `str(result)` is the same table.
    """
    target = gpus.find(gpu)
    trainer_options.pop("opt_state", None)  # Its values change no size.
    mesh = _abstract_mesh(trainer_options.pop("mesh", None), devices)
    options = Options(**trainer_options, mesh=mesh, host_memory=host_memory)
    if options.transfer == "callback":
        raise ValueError(
            "transfer='callback' cannot be planned: host callbacks compile only on a real GPU. "
            "Plan with transfer='pinned'; the host bytes are the same, with none of them pinned."
        )
    with jax.set_mesh(None):
        job = _TrainerJob(loss_fn, params, Blueprint(params, optimizer, options), args)
        machine = Machine(target.name, job.own.model.mesh.size, target.memory, options.host_memory)
        search = Search(machine, compiles=True, gpu=target)
        result = report.summarize(search, job, job.layout)
        if not result.fits_host:
            text = advice.advise(search, job, is_enough=lambda choice: not choice.missing_on_host)
            result = dataclasses.replace(result, host_advice=text)
    if not quiet:
        print(result)
    return result


@dataclass(frozen=True)
class _TrainerJob:
    """Its batch and its model are opaque, so only what changes the host's bytes can be advised."""

    loss_fn: LossFn
    params: PyTree
    own: Blueprint
    args: tuple[Any, ...]
    limits_pool: bool = False
    has_disk: bool = False  # Its blueprint has whatever disk and budget the user gave.

    @functools.cached_property
    def layout(self) -> Layout:
        options = self.own.options
        return Layout(
            dtype=options.compute_dtype.name,
            state_dtype=np.dtype(options.state_dtype or np.float32).name,
            transfer=options.transfer,
            stream_params=options.stream_params,
            accumulate=options.accumulate,
            rows=0,
            offload_activations=options.offload_activations,
        )

    def layouts(self, machine: Machine, earlier: Layout | None = None) -> list[Layout]:
        return [self.layout]

    def blueprint(self, layout: Layout, mesh: object, budget: int | None) -> Blueprint:
        return self.own

    def estimate(self, layout: Layout, machine: Machine) -> Estimate:
        return Estimate()

    def program(self, layout: Layout) -> Hashable:
        return layout.transfer

    def call(self, layout: Layout) -> tuple[LossFn, tuple[Any, ...]]:
        return self.loss_fn, self.args

    def alternatives(self, earlier: Layout | None) -> Mapping[str, Sequence[Any]]:
        values: dict[str, Sequence[Any]] = {"transfer": ["direct"], "delay": [None]}
        values[pool.SETTING] = [True]
        if self.own.is_fused:
            values["state_dtype"] = smaller_states(self.layout.state_dtype)
            values["state_dir"] = [self.own.options.state_dir or "DIRECTORY"]
        return values

    def changed(self, changes: Changes) -> Self:
        others = {name: value for name, value in changes.items() if name != pool.SETTING}
        options = dataclasses.replace(self.own.options, **others)
        own = Blueprint(self.params, self.own.optimizer, options, self.own)
        return dataclasses.replace(self, own=own, limits_pool=pool.SETTING in changes)

    def spell(self, changes: Changes, layout: Layout) -> str:
        texts = {name: x if name == pool.SETTING else repr(x) for name, x in changes.items()}
        return ", ".join(f"{name}={text}" for name, text in texts.items())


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
