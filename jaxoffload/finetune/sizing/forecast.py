"""What `python -m jaxoffload plan` finds: `finetune`'s choice, for a machine that is named."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxoffload.engine import memory
from jaxoffload.finetune.sizing import drives, here
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.sizing.pace import Pace
from jaxoffload.fit import advice, gpus
from jaxoffload.fit.layouts import Estimate
from jaxoffload.fit.machine import Machine
from jaxoffload.fit.report import Plan, summarize
from jaxoffload.fit.search import Choice, Search
from jaxoffload.llm.network import trials

UPDATES = 1000  # The length of the run, if neither --steps nor --data says.


class Forecast(NamedTuple):
    """What the command prints."""

    job: Job
    choice: Choice
    plan: Plan
    advice: str | None
    updates: int
    rates: drives.Rates | None

    @property
    def pace(self) -> Pace:
        disk = drives.busy(self.choice, self.rates)
        return self.job.pace(self.choice.layout, self.choice.machine, disk)

    def device_use(self) -> Estimate:
        """Weights and logits as counted. The activations are the rest of what was compiled."""
        total = self.plan.device_bytes
        counted = self.job.estimate(self.choice.layout, self.choice.machine)
        weights = min(counted.weights, total)
        logits = min(counted.logits, total - weights)
        return Estimate(weights, total - weights - logits, logits)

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
            "checkpoint_bytes": self.job.checkpoint_bytes(self.choice.layout),
            "total_disk_bytes": drives.peak(
                drives.needs(self.job, self.choice, updates=self.updates)
            ),
            "offloaded_bytes": plan.activation_bytes,
            "parameters": plan.parameters,
            "gpu": plan.gpu.name,
            "devices": plan.devices,
            "seq_len": self.job.length,
            **self.choice.layout._asdict(),
            "attention": self.job.model.attention_for(self.job.length),
            "tokens_per_second": self.job.tokens / self.pace.seconds,
            "update_seconds": self.pace.seconds,
            "run_seconds": self.updates * self.pace.seconds,
            "limit": self.pace.limit,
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
        needs = drives.needs(self.job, self.choice, updates=self.updates)
        wear = memory.wear_notice(self.choice.host.footprint)  # `drives.describe` says more.
        assert self.job.model.implementations
        kernels = here.describe_kernels(self.job.model.implementations)
        notes = [f"Choice: {self.choice.layout}, of {self.job.length:,} tokens each."]
        if (sides := self.job.objective.sides) > 1:
            notes.append(f"Each row has {sides} sides of that length.")
        notes += [
            *here.loss_of_precision(self.choice.layout),
            *drives.describe(self.job, self.choice, needs, self.rates, self.updates),
            *here.describe_larger_batch(self.job, self.choice, self.rates),
            *(f"finetune sets {name}={x}." for name, x in self.choice.environment.items()),
            f"This plans {kernels}. A run takes the quickest that pass a trial on its card.",
            *(f"Note that {notice}" for notice in plan.notices if notice != wear),
        ]
        first = [self.advice or here.describe_pace(self.job, self.pace, self.updates)]
        if plan.host_memory is None:
            first.append("Pass --host-memory to cover the host too.")
        return plan.text(first, parts, notes)


def forecast(job: Job, updates: int | None = None) -> Forecast:
    settings, gpu = job.settings, gpus.find(job.settings.gpu)
    if settings.gpu_memory:
        gpu = gpu.with_memory(settings.gpu_memory)
    # cuDNN's attention cannot be compiled without the library and a GPU.
    attention = None if settings.attention == "cudnn" else settings.attention
    assumed = trials.assume(job.model.config, np.dtype(settings.dtype or "bfloat16"), attention)
    job = job._replace(model=job.model.with_implementations(assumed))
    machine = Machine(gpu.name, settings.devices, gpu.memory, settings.host_memory)
    search = Search(machine, compiles=True, gpu=gpu)
    layout = search.choose(job).layout
    plan = summarize(search, job, layout)
    suggestion = None if plan.fits else advice.advise(search, job)
    rates = None if settings.json else _rates(settings.state_dir, plan.disk_bytes)
    return Forecast(job, search.weigh(job, layout), plan, suggestion, updates or UPDATES, rates)


def _rates(folder: Path | None, size: int) -> drives.Rates | None:
    """If neither the folder nor its parent is here, it is probably another machine's."""
    if not (folder and size):
        return None
    try:
        if here := next(filter(Path.is_dir, (folder, folder.parent)), None):
            return drives.measure(here, size)
        reason = f"there is no {folder.parent}"
    except OSError as error:
        reason = str(error)
    print(f"The disk's rate is not measured: {reason}", file=sys.stderr)
    return None
