"""What a plan found, and what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from jaxoffload import _trees
from jaxoffload._host import format_bytes
from jaxoffload.device.rewrite import NOTHING_TO_OFFLOAD
from jaxoffload.engine import memory, pool
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.fit.dry_run import CompiledStep
from jaxoffload.fit.gpus import DEFAULT_FRACTION, FRACTION_SETTING, Gpu
from jaxoffload.fit.layouts import Job, Layout
from jaxoffload.fit.search import Search
from jaxoffload.state.stores import total_bytes

Row: TypeAlias = tuple[str, int, str]  # What it is, its bytes, and how they were found.


@dataclass(frozen=True, repr=False)
class Plan:
    """What a Trainer would take. `print` gives a table of it, with advice."""

    device_bytes: int  # On each GPU.
    host_bytes: int  # On all hosts together, with the pool's slack and the baseline.
    pinned_bytes: int  # Part of `host_bytes`.
    hlo: str  # The scheduled step. Buffers in host memory carry S(5).
    gpu: Gpu
    devices: int
    parameters: int  # That train.
    resident_weight_bytes: int  # Part of `device_bytes`.
    bytes_down: int  # Over each GPU's link, in one call of `step`.
    bytes_up: int
    bytes_without_offload: int  # The same working memory, with all the state on the GPU.
    late_gradients: tuple[str, ...]  # Leaves whose gradient cannot leave layer by layer.
    ring_bytes: int = 0  # The part of `device_bytes` that lies outside JAX's pool.
    pool_slack_bytes: int = 0  # What XLA's pinned pools take beyond `pinned_bytes`.
    pool_limit_gib: int | None = None  # A limit for them that is needed, or that saves memory.
    baseline_bytes: int = 0  # What a process with CUDA takes by itself, once for each GPU.
    update_path: str = "fused"
    disk_bytes: int = 0  # In `state_dir`, on all hosts together.
    disk_read_bytes: int = 0  # For each update.
    disk_written_bytes: int = 0
    activation_bytes: int = 0  # The part of `pinned_bytes` that `offload_activations` sends.
    notices: tuple[str, ...] = ()  # Costs that are easy to miss.
    host_memory: int | None = None  # The bytes that `fits` holds the host to.
    host_advice: str | None = None  # If the host is too small, the least change that fits it.

    @property
    def fits(self) -> bool:
        """Whether it fits the GPU and, if `host_memory` was given, the host."""
        return self.fits_device and self.fits_host

    @property
    def fits_host(self) -> bool:
        """True if no `host_memory` was given."""
        return self.host_memory is None or self.host_bytes <= self.host_memory

    @property
    def fits_device(self) -> bool:
        """Whether the step fits the GPU, if JAX is allowed all that it can take."""
        return self.device_bytes - self.ring_bytes <= self.gpu.memory.largest_pool(self.ring_bytes)

    def __repr__(self) -> str:
        weights = ("  of which weights", self.resident_weight_bytes, "")
        advice = [*filter(None, [self.host_advice]), *self._device_advice()]
        if self.pool_limit_gib:
            advice.append(
                f"Set {pool.SETTING}={self.pool_limit_gib}, which fits XLA's pinned pool to the "
                f"need. It now stops at {format_bytes(pool.limit())} for each GPU."
            )
        return self.text(advice, [weights], [f"Note that {notice}" for notice in self.notices])

    def text(self, advice: Sequence[str], device_parts: Sequence[Row], notes: Sequence[str]) -> str:
        """The verdict with the caller's advice, the figures, and then the caller's notes."""
        notes = list(notes)
        if self.late_gradients:
            notes.append("These gradients are built up whole on the GPU before they can leave:")
            notes += [f"  params{name}" for name in self.late_gradients]
        paragraphs = [self._verdict(), *advice], self._table(device_parts), notes
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def _verdict(self) -> str:
        if self.fits:
            host = (
                f" and {format_bytes(self.host_memory)} of host memory" if self.host_memory else ""
            )
            return f"It fits the GPU{host}."
        short = []
        if not self.fits_device:
            usable = format_bytes(self.gpu.memory.largest_pool(0))
            short.append(f"the GPU, of which a job can use {usable}")
        if not self.fits_host:
            short.append(f"the host's {format_bytes(self.host_memory or 0)}")
        return f"It does not fit {', nor '.join(short)}."

    def _table(self, device_parts: Sequence[Row]) -> list[str]:
        rows = [
            ("Device memory, each GPU", self.device_bytes, "compiled"),
            *device_parts,
            ("  without offload", self.bytes_without_offload, "modelled"),
            ("Host memory, in all", self.host_bytes, "counted"),
            ("  of which pinned", self.pinned_bytes, ""),
        ]
        if self.activation_bytes:
            rows.append(("    activations", self.activation_bytes, ""))
        rows += [
            ("  slack of XLA's pinned pool", self.pool_slack_bytes, "modelled"),
            ("  the process and CUDA", self.baseline_bytes, "modelled"),
            ("PCIe down, each GPU and step", self.bytes_down, "compiled"),
            ("PCIe up, each GPU and step", self.bytes_up, "counted"),
        ]
        if self.disk_bytes:
            rows.append(("Disk, in all", self.disk_bytes, "counted"))
            rows.append(("  read for each update", self.disk_read_bytes, "counted"))
            rows.append(("  written by each update", self.disk_written_bytes, "counted"))
        title = f"{self.parameters:,} trained parameters on {self.devices} x {self.gpu.name}"
        table = [f"{name:<30}{format_bytes(size):>14}  {how}".rstrip() for name, size, how in rows]
        return [f"{title} ({self.gpu.memory_gib:g} GiB)", *table]

    def _device_advice(self) -> list[str]:
        in_pool, card = self.device_bytes - self.ring_bytes, self.gpu.memory
        default = f"the {DEFAULT_FRACTION:.0%} of the GPU that JAX reserves by default"
        if in_pool <= DEFAULT_FRACTION * card.total:
            return [f"The step fits within {default}."]
        if self.fits_device:
            fraction = card.fraction_for(in_pool, self.ring_bytes)
            return [f"The step needs more than {default}: set {FRACTION_SETTING}={fraction}."]
        advice = []
        if weights := self.resident_weight_bytes:
            advice.append(
                f"- stream_params=True takes up to {format_bytes(weights)} of weights off the "
                "GPU; param_specs splits them among several."
            )
        if not self.activation_bytes:
            advice.append(
                "- offload_activations=True, with transfer='direct', moves what a scan keeps "
                "for backward to the host."
            )
        advice.append(
            f"- A smaller batch with accumulate, or jax.checkpoint on each layer, shrinks the "
            f"{format_bytes(self.device_bytes - weights)} of working memory."
        )
        return advice


def summarize(search: Search, job: Job, layout: Layout) -> Plan:
    """Compiles the layout, if the search has not, for the GPU that the search names."""
    assert search.gpu
    step = search.compile(job, layout)
    choice = search.weigh(job, layout)
    blueprint, host = search.blueprint(job, layout, choice.budget), choice.host
    notices = [memory.unfused_notice(blueprint), memory.wear_notice(host.footprint)]
    if layout.offload_activations and not step.needs.activations:
        notices.append(NOTHING_TO_OFFLOAD)
    return Plan(
        device_bytes=choice.device_bytes,
        host_bytes=host.total,
        pinned_bytes=host.footprint.staged + host.step,
        hlo=step.hlo,
        gpu=search.gpu,
        devices=choice.machine.devices,
        parameters=blueprint.model.parameters,
        resident_weight_bytes=step.resident_bytes,
        bytes_down=step.bytes_down,
        bytes_up=_bytes_up(blueprint, step),
        bytes_without_offload=_bytes_without_offload(blueprint, step),
        late_gradients=step.late_gradients,
        ring_bytes=choice.ring_bytes,
        pool_slack_bytes=host.pool_slack,
        pool_limit_gib=host.better_limit_gib,
        baseline_bytes=host.process,
        update_path="fused" if blueprint.is_fused else "optax",
        disk_bytes=host.footprint.disk,
        disk_read_bytes=host.footprint.read,
        disk_written_bytes=host.footprint.written,
        activation_bytes=step.needs.activations * choice.machine.devices,
        notices=tuple(filter(None, notices)),
        host_memory=choice.machine.host_bytes,
    )


def _bytes_up(blueprint: Blueprint, step: CompiledStep) -> int:
    """To each device in one step. A streamed weight goes for forward, and again for backward."""
    model, weights = blueprint.model, total_bytes(blueprint.weight_types)
    if not blueprint.options.stream_params:
        return weights // blueprint.options.accumulate // model.mesh.size + step.fetched_bytes
    if step.fetched_bytes:
        return step.fetched_bytes
    frozen = _trees.nbytes([leaf.type for leaf in model.frozen if leaf.is_streamed])
    return 2 * (weights + frozen) // model.mesh.size


def _bytes_without_offload(blueprint: Blueprint, step: CompiledStep) -> int:
    is_mixed = blueprint.options.compute_dtype != np.float32
    master = blueprint.model.master_types() if is_mixed else None
    state = _trees.nbytes([master, blueprint.analysis.state_types])
    state = state * step.trained_bytes // max(total_bytes(blueprint.weight_types), 1)
    working = step.pool_bytes - step.resident_bytes + step.needs.activations
    return working + step.weight_bytes + step.trained_bytes + state
