"""A fine-tune as a job for `fit`: the layouts that its flags allow, and what each would take."""

import copy
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload._types import LossFn
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.finetune import objectives, recipe
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import estimate
from jaxoffload.finetune.sizing.pace import DiskTime, Pace, Work, of_update
from jaxoffload.finetune.sizing.roles import Roles
from jaxoffload.fit import gpus
from jaxoffload.fit.layouts import STATE_DTYPES, Changes, Estimate, Layout, smaller_states
from jaxoffload.fit.machine import Machine
from jaxoffload.llm.model import Model
from jaxoffload.spec.options import Options

LENGTH_STEP = 128  # Suggested rows are a multiple of so many tokens.


class Job(NamedTuple):
    """See `fit.layouts.Job` for the methods that the search calls."""

    model: Model
    settings: Settings
    rows: int  # Of an update.
    length: int
    example: int | None = None  # The length of a token's example on average, if data is known.
    is_evaluation: bool = False  # Then nothing trains.

    @property
    def roles(self) -> Roles:
        return Roles.of(self.model, self.is_evaluation)

    @property
    def objective(self) -> objectives.Objective:
        return objectives.of(self.model, self.settings)

    @property
    def tokens(self) -> int:
        """Of an update whose rows are full."""
        return self.rows * self.length * self.objective.sides

    @property
    def has_disk(self) -> bool:
        return self.settings.state_dir is not None or self.roles.borrows

    @property
    def limits_pool(self) -> bool:
        return True

    def layouts(self, machine: Machine, earlier: Layout | None = None) -> list[Layout]:
        """First comes `earlier`, so that a resumed run goes on exactly.

        Exact state comes before small state, and then what is modelled to be faster on a GPU.
        """

        def rank(x: Layout) -> tuple[bool, int, float]:
            seconds = self.pace(x, machine).seconds if machine.gpu_memory else 0
            return not x.continues(earlier), STATE_DTYPES.index(x.state_dtype), seconds

        return sorted(_allowed(self.with_precision_of(earlier), machine, earlier), key=rank)

    def blueprint(self, layout: Layout, mesh: Any, budget: int | None) -> Blueprint:
        # A blueprint's arrays do not depend on the rest of the layout, only its traffic and step.
        alike = layout.arithmetic._replace(accumulate=min(layout.accumulate, 2), rows=0)
        folder = self.settings.state_dir if budget else None
        own = copy.copy(_blueprint(self.roles, alike, folder, budget, mesh))
        own.options = dataclasses.replace(own.options, **self.options(layout))
        return own

    def options(self, layout: Layout) -> dict[str, Any]:
        """The Trainer's, as far as they shape its step."""
        return layout.options() | _options(self.roles) | {"has_aux": True}

    def estimate(self, layout: Layout, machine: Machine) -> Estimate:
        use = estimate.device_use(
            self.model, self._rows(layout, machine.devices), self.length, layout
        )
        if machine.gpu_memory:
            return use
        return use._replace(activations=use.activations - estimate.WORKSPACE_BYTES)

    def program(self, layout: Layout) -> Hashable:
        return self.objective, self.length, layout._replace(state_dtype="", accumulate=0)

    def call(self, layout: Layout) -> tuple[LossFn, tuple[Any, ...]]:
        return self.objective.loss, (self.objective.batch_types(layout.rows, self.length),)

    def alternatives(self, earlier: Layout | None) -> Mapping[str, Sequence[Any]]:
        """None leaves a flag to us."""
        settings = self.settings
        values: dict[str, Sequence[Any]] = {
            "stream_params": [None],
            "transfer": [None],
            "offload_activations": [None],
            "state_dtype": smaller_states(settings.state_dtype or STATE_DTYPES[-1]),
            "dtype": ["bfloat16"] if settings.dtype == "float32" else [],
            "state_dir": [settings.state_dir or Path("DIR")],
        }
        if not earlier:  # These would make it another run.
            values["accumulate"] = [None]
            values["batch_size"] = range(1, min(settings.batch_size, self.rows))[::-1]
            values["seq_len"] = range(LENGTH_STEP, self.length, LENGTH_STEP)[::-1]
        return values

    def changed(self, changes: Changes) -> Self:
        settings = dataclasses.replace(self.settings, **changes)
        rows, length = min(self.rows, settings.rows), changes.get("seq_len", self.length)
        return self._replace(settings=settings, rows=rows, length=length)

    def spell(self, changes: Changes, layout: Layout) -> str:
        return " ".join(_flag(name, value, layout) for name, value in changes.items())

    def with_precision_of(self, earlier: Layout | None) -> Self:
        """Only a flag changes the precision of a run that has begun."""
        names = ("dtype", "state_dtype") if earlier else ()
        return self.changed({x: getattr(self.settings, x) or getattr(earlier, x) for x in names})

    def checkpoint_bytes(self, layout: Layout) -> int:
        return 2 * np.dtype(layout.state_dtype).itemsize * self.roles.trained + self.weight_bytes

    @property
    def weight_bytes(self) -> int:
        """In a checkpoint."""
        roles = self.roles
        frozen = 0 if roles.borrows else estimate.parameters(self.model) - roles.trained
        return 4 * roles.trained + roles.stored_dtype.itemsize * frozen

    def pace(self, layout: Layout, machine: Machine, disk: DiskTime = DiskTime()) -> Pace:  # noqa: B008
        """Modelled. A card that has no name here is taken for an RTX 4090."""
        gpu = gpus.identify(machine.name) or gpus.find("rtx4090")
        example = min(self.example or self.length, self.length)
        work = Work(
            self.model,
            self._rows(layout, machine.devices),
            self.length,
            example,
            self.roles.trained,
        )
        return of_update(work, layout, gpu, machine.devices, disk)

    def _rows(self, layout: Layout, devices: int) -> int:
        """That the model sees at once, on each device."""
        return layout.rows // devices * self.objective.sides


def export_dtype(compute_dtype: str | None) -> str | None:
    """None for the model's own, which would round away much of what a float32 run has learned."""
    return "float32" if compute_dtype == "float32" else None


def _allowed(job: Job, machine: Machine, earlier: Layout | None) -> list[Layout]:
    settings = job.settings
    if settings.stream_params and settings.transfer == "callback":
        raise InputError("--stream-params needs --transfer pinned or direct")
    if settings.offload_activations and settings.transfer not in (None, "direct"):
        raise InputError("--offload-activations needs --transfer direct")
    # On the CPU backend the device's memory is the host's. So offloading saves nothing there, and
    # bfloat16 and streaming are worth their time only to spare a disk.
    if machine.gpu_memory:
        dtypes, streaming, offloading = ["bfloat16"], [False, True], [False, True]
    elif job.has_disk or (earlier and earlier.stream_params):
        dtypes, streaming, offloading = ["float32", "bfloat16"], [False, True], [False]
    else:
        dtypes, streaming, offloading = ["float32"], [False], [False]
    # Beside a base, the state is too small to be worth any loss.
    state_dtypes = STATE_DTYPES[:1] if job.roles.borrows else STATE_DTYPES
    either = lambda given, ours: ours if given is None else [given]
    return [
        Layout(dtype, state_dtype, transfer, streams, accumulate, rows, offloads)
        for state_dtype in either(settings.state_dtype, state_dtypes)
        for dtype in either(settings.dtype, dtypes)
        for accumulate, rows in _splits(job, machine.devices)
        for streams in either(settings.stream_params, streaming)
        for transfer in either(settings.transfer, ["pinned", "direct"])
        for offloads in either(settings.offload_activations, offloading)
        if not (streams and transfer == "callback") and not (offloads and transfer != "direct")
    ]


def _splits(job: Job, devices: int) -> Iterator[tuple[int, int]]:
    """Ways to cut an update into micro-batches, fewest first. Each device gets as many rows."""
    each, accumulate = math.ceil(job.rows / devices), job.settings.accumulate or 1
    while True:
        rows = math.ceil(each / accumulate)
        yield math.ceil(each / rows), rows * devices
        if rows == 1 or job.settings.accumulate:
            return
        accumulate = math.ceil(each / min(rows - 1, math.ceil(0.8 * rows)))


def _flag(name: str, value: object, chosen: Layout) -> str:
    flag = name.replace("_", "-")
    if name == "accumulate":
        return "no --accumulate"
    value = getattr(chosen, name) if value is None else value
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {value}"


@functools.lru_cache(256)
def _blueprint(
    roles: Roles, layout: Layout, folder: Path | None, budget: int | None, mesh: Any
) -> Blueprint:
    """The search for a suggestion repeats many."""
    plain = _plain_blueprint(roles, mesh)
    options = Options(
        **layout.options(), **_options(roles), state_dir=folder, host_memory=budget, mesh=mesh
    )
    return Blueprint(roles.types(layout.dtype), plain.optimizer, options, plain)


@functools.lru_cache(16)
def _plain_blueprint(roles: Roles, mesh: Any) -> Blueprint:
    optimizer = recipe.optimizer(roles.model, Settings(""))
    return Blueprint(roles.types("float32"), optimizer, Options(**_options(roles), mesh=mesh))


def _options(roles: Roles) -> dict[str, Any]:
    return {"trainable": roles.trains, "borrow_frozen": roles.borrows}
