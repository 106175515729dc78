"""What `python -m jaxoffload plan` finds: `finetune`'s choice, for a machine that is named."""

import dataclasses
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jaxoffload._machine import format_bytes
from jaxoffload.engine import memory
from jaxoffload.finetune import disk, estimate
from jaxoffload.finetune.choice import Choice, Chooser
from jaxoffload.finetune.layouts import Job, device_use
from jaxoffload.finetune.machine import Machine
from jaxoffload.planner import gpus
from jaxoffload.planner.report import Plan

ATTENTION = "blockwise"  # cuDNN's cannot be compiled without the library and a GPU.
UPDATES = 1000  # What the run's writes are counted for, if neither --steps nor --data says.


class Report(NamedTuple):
    """What the command prints."""

    job: Job
    choice: Choice
    plan: Plan
    advice: str | None
    updates: int
    rates: disk.Rates | None

    def device_use(self) -> estimate.DeviceUse:
        """Weights and logits as counted. The activations are the rest of what was compiled."""
        total = self.plan.device_bytes
        counted = device_use(self.job, self.choice.layout, self.plan.devices)
        weights = min(counted.weights, total)
        logits = min(counted.logits, total - weights)
        return estimate.DeviceUse(weights, total - weights - logits, logits)

    def as_json(self) -> dict[str, Any]:
        plan, use = self.plan, self.device_use()
        return {
            "fits": plan.fits,
            "fits_device": plan.fits_device,
            "fits_host": plan.fits_host,
            "device_bytes": plan.device_bytes,
            "weight_bytes": use.weights,
            "activation_bytes": use.activations,
            "logit_bytes": use.logits,
            "host_bytes": plan.host_bytes,
            "pinned_bytes": plan.pinned_bytes,
            "baseline_bytes": plan.baseline_bytes,
            "disk_bytes": plan.disk_bytes,
            "disk_read_bytes": plan.disk_read_bytes,
            "disk_written_bytes": plan.disk_written_bytes,
            "checkpoint_bytes": self.choice.checkpoint_bytes,
            "total_disk_bytes": disk.peak(disk.needs(self.job, self.choice, updates=self.updates)),
            "offloaded_bytes": plan.activation_bytes,
            "parameters": plan.parameters,
            "gpu": plan.gpu.name,
            "devices": plan.devices,
            "seq_len": self.job.length,
            **self.choice.layout._asdict(),
            "attention": ATTENTION,
            "environment": self.choice.environment,
            "advice": self.advice,
        }

    def __str__(self) -> str:
        plan, use = self.plan, self.device_use()
        parts = [
            ("  of which weights", use.weights, "counted"),
            ("  activations and gradients", use.activations, "the rest"),
            ("  logits", use.logits, "counted"),
        ]
        needs = disk.needs(self.job, self.choice, updates=self.updates)
        wear = memory.wear_notice(self.choice.host.footprint)  # `disk.describe` says more.
        lines = [
            plan.table(parts),
            "",
            f"Choice: {self.choice.layout}, of {self.job.length:,} tokens each.",
            *["DPO has that many for the chosen side, and for the rejected."] * self.job.is_dpo,
            *filter(None, [self.choice.notice]),
            *disk.describe(self.job, self.choice, needs, self.rates, self.updates),
            *(f"finetune sets {name}={x}." for name, x in self.choice.environment.items()),
            f"With no cuDNN, this plans {ATTENTION} attention. A run takes cuDNN's where it works.",
            *(f"Note that {notice}" for notice in plan.notices if notice != wear),
        ]
        short = ["the GPU"] * (not plan.fits_device) + ["the host"] * (not plan.fits_host)
        if short:
            return "\n".join([*lines, f"It does not fit {' or '.join(short)}.", self.advice or ""])
        if plan.host_memory is None:
            return "\n".join([*lines, "It fits the GPU. Pass --host-memory to cover the host too."])
        return "\n".join([*lines, f"It fits the GPU and {format_bytes(plan.host_memory)} of host."])


def report(job: Job, updates: int | None = None) -> Report:
    settings, gpu = job.settings, gpus.find(job.settings.gpu)
    job = job._replace(model=job.model.with_attention(ATTENTION))
    machine = Machine(gpu.name, settings.devices, gpu.memory, settings.host_memory)
    chooser = Chooser(machine, compiles=True, gpu=gpu)
    choice = chooser.choose(job)
    plan = dataclasses.replace(chooser.plan(job, choice.layout), host_memory=machine.host_bytes)
    advice = None if plan.fits else chooser.suggest(job)
    rates = None if settings.json else _rates(settings.state_dir, plan.disk_bytes)
    return Report(job, chooser.weigh(job, choice.layout), plan, advice, updates or UPDATES, rates)


def _rates(folder: Path | None, size: int) -> disk.Rates | None:
    """If neither the folder nor its parent is here, it is probably another machine's."""
    if not (folder and size):
        return None
    try:
        if here := next(filter(Path.is_dir, (folder, folder.parent)), None):
            return disk.measure(here, size)
        reason = f"there is no {folder.parent}"
    except OSError as error:
        reason = str(error)
    print(f"The disk's rate is not measured: {reason}", file=sys.stderr)
    return None
