"""A job, and the ways to lay it out in memory, in order of preference."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from jaxoffload._types import LossFn
from jaxoffload.finetune import dpo, estimate
from jaxoffload.finetune.machine import Machine
from jaxoffload.finetune.settings import STATE_DTYPES, Settings
from jaxoffload.llm.errors import InputError
from jaxoffload.llm.model import Model


class Job(NamedTuple):
    """What is to be fitted."""

    model: Model
    settings: Settings
    rows: int  # Of an update.
    length: int

    @property
    def is_dpo(self) -> bool:
        return self.settings.objective == "dpo"

    @property
    def sides(self) -> int:
        """How many rows of the model's each row of a batch takes."""
        return 2 if self.is_dpo else 1

    @property
    def loss(self) -> LossFn:
        """DPO's returns its metrics too."""
        return dpo.Loss(self.model, self.settings.beta) if self.is_dpo else self.model.loss

    def changed(self, changes: dict[str, Any]) -> "Job":
        """With other values for these settings."""
        settings = dataclasses.replace(self.settings, **changes)
        rows = min(self.rows, settings.rows)
        return Job(self.model, settings, rows, changes.get("seq_len", self.length))

    def with_precision_of(self, earlier: "Layout | None") -> "Job":
        """Only a flag changes the precision of a run that has begun."""
        names = ("dtype", "state_dtype") if earlier else ()
        return self.changed({x: getattr(self.settings, x) or getattr(earlier, x) for x in names})


class Layout(NamedTuple):
    """How a job runs. A checkpoint stores it, and older ones lack the fields with a default."""

    dtype: str
    state_dtype: str
    transfer: str
    stream_params: bool
    accumulate: int
    rows: int  # Of a micro-batch, on all devices together.
    offload_activations: bool = False

    @property
    def arithmetic(self) -> Self:
        """The part that can change a run's bits."""
        return self._replace(offload_activations=False)

    def continues(self, earlier: "Layout | None") -> bool:
        return earlier is not None and self.arithmetic == earlier.arithmetic

    def options(self) -> dict[str, Any]:
        """For `Trainer` and `plan`."""
        return {
            "compute_dtype": self.dtype,
            "state_dtype": self.state_dtype,
            "transfer": self.transfer,
            "stream_params": self.stream_params,
            "accumulate": self.accumulate,
            "offload_activations": self.offload_activations,
        }

    def __str__(self) -> str:
        return (
            f"{self.dtype} compute, state_dtype {self.state_dtype}, transfer {self.transfer}, "
            f"streaming {'on' if self.stream_params else 'off'}, "
            f"{'activations offloaded, ' * self.offload_activations}"
            f"{self.accumulate} x {self.rows} rows an update"
        )


def layouts(job: Job, machine: Machine, earlier: Layout | None = None) -> list[Layout]:
    """All that the flags allow, in order of preference among those that need no disk.

    First comes `earlier`, so that a resumed run goes on exactly. Exact state comes before small
    state, and then the layout that is modelled to be faster on a GPU.
    """
    settings, is_cpu = job.with_precision_of(earlier).settings, machine.gpu_memory is None
    if settings.stream_params and settings.transfer == "callback":
        raise InputError("--stream-params needs --transfer pinned or direct")
    if settings.offload_activations and settings.transfer not in (None, "direct"):
        raise InputError("--offload-activations needs --transfer direct")
    either = lambda given, ours: ours if given is None else [given]
    # On the CPU backend the device's memory is the host's. So offloading saves nothing there, and
    # bfloat16 and streaming are worth their time only to spare a disk.
    is_plain = is_cpu and not (settings.state_dir or (earlier and earlier.stream_params))
    dtypes = either(settings.dtype, ["float32"] * is_cpu + ["bfloat16"] * (not is_plain))
    allowed = [
        Layout(dtype, state_dtype, transfer, streams, accumulate, rows, offloads)
        for state_dtype in either(settings.state_dtype, STATE_DTYPES)
        for dtype in dtypes
        for accumulate, rows in _splits(job, machine.devices)
        for streams in either(settings.stream_params, [False] if is_plain else [False, True])
        for transfer in either(settings.transfer, ["pinned", "direct"])
        for offloads in either(settings.offload_activations, [False] if is_cpu else [False, True])
        if not (streams and transfer == "callback") and not (offloads and transfer != "direct")
    ]

    def rank(x: Layout) -> tuple[bool, int, float]:
        seconds = 0 if is_cpu else update_seconds(job, x, machine.devices)
        return not x.continues(earlier), STATE_DTYPES.index(x.state_dtype), seconds

    return sorted(allowed, key=rank)


def device_use(job: Job, layout: Layout, devices: int) -> estimate.DeviceUse:
    rows = layout.rows // devices * job.sides
    how = layout.dtype, layout.stream_params, layout.offload_activations
    return estimate.device_use(job.model, rows, job.length, *how)


def offloaded_bytes(job: Job, layout: Layout, devices: int) -> int:
    """An estimate of the activations that each device sends to the host."""
    rows = layout.rows // devices * job.sides
    return (
        estimate.kept_bytes(job.model, rows, job.length, layout.dtype) * layout.offload_activations
    )


def checkpoint_bytes(job: Job, layout: Layout) -> int:
    return (4 + 2 * np.dtype(layout.state_dtype).itemsize) * estimate.parameters(job.model)


def export_dtype(compute_dtype: str | None) -> str | None:
    """None for the model's own, which would round away much of what a float32 run has learned."""
    return "float32" if compute_dtype == "float32" else None


def update_seconds(job: Job, layout: Layout, devices: int) -> float:
    """Modelled, on a fast GPU and without a disk."""
    parameters = estimate.parameters(job.model)
    seconds = estimate.update_seconds(
        parameters,
        tokens=layout.rows // devices * job.sides * job.length,
        link_bytes=parameters * np.dtype(layout.dtype).itemsize // devices,
        batches=layout.accumulate,
        is_streamed=layout.stream_params,
        is_direct=layout.transfer == "direct",
    )
    # No GPU has shown how much of their round trip is hidden, so we count on none.
    offloaded = 2 * layout.accumulate * offloaded_bytes(job, layout, devices)
    return seconds + offloaded / estimate.LINK_BYTES_PER_SECOND


def _splits(job: Job, devices: int) -> Iterator[tuple[int, int]]:
    """Ways to cut an update into micro-batches, fewest first. Each device gets as many rows."""
    each, accumulate = math.ceil(job.rows / devices), job.settings.accumulate or 1
    while True:
        rows = math.ceil(each / accumulate)
        yield math.ceil(each / rows), rows * devices
        if rows == 1 or job.settings.accumulate:
            return
        accumulate = math.ceil(each / min(rows - 1, math.ceil(0.8 * rows)))
