"""A fine-tune's step under the GPU compiler."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxoffload._machine import format_bytes
from jaxoffload.finetune import advice, estimate, recipe
from jaxoffload.finetune.choice import Choice, Job, choose
from jaxoffload.finetune.machine import Machine, environment
from jaxoffload.llm.model import BATCH_KEYS
from jaxoffload.planner import Plan, gpus, plan

ATTENTION = "blockwise"  # cuDNN's cannot be compiled without the library and a GPU.
MOST_RECOMPILATIONS = 3


class Report(NamedTuple):
    """What `python -m jaxoffload plan` prints."""

    job: Job
    choice: Choice
    plan: Plan
    advice: str | None

    def device_use(self) -> estimate.DeviceUse:
        """Weights and logits as counted. The activations are the rest of what was compiled."""
        layout, total = self.choice.layout, self.plan.device_bytes
        rows = layout.rows // self.plan.devices
        counted = estimate.device_use(
            self.job.model, rows, self.job.length, layout.dtype, layout.stream_params
        )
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
            "checkpoint_bytes": self.choice.checkpoint_bytes,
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
        lines = [
            plan.table(
                parts, [("A checkpoint (two at a time)", self.choice.checkpoint_bytes, "counted")]
            ),
            "",
            f"Choice: {self.choice.layout}, of {self.job.length:,} tokens each.",
            *(f"finetune sets {name}={x}." for name, x in self.choice.environment.items()),
            f"With no cuDNN, this plans {ATTENTION} attention. A run takes cuDNN's where it works.",
            *(f"Note that {notice}" for notice in plan.notices),
        ]
        short = ["the GPU"] * (not plan.fits_device) + ["the host"] * (not plan.fits_host)
        if short:
            return "\n".join([*lines, f"It does not fit {' or '.join(short)}.", self.advice or ""])
        if plan.host_memory is None:
            return "\n".join([*lines, "It fits the GPU. Pass --host-memory to cover the host too."])
        return "\n".join([*lines, f"It fits the GPU and {format_bytes(plan.host_memory)} of host."])


def report(job: Job) -> Report:
    settings, gpu = job.settings, gpus.find(job.settings.gpu)
    machine = Machine(gpu.name, settings.devices, gpu.memory_bytes, settings.host_memory)
    choice = choose(job, machine)
    result = compile_step(job, choice)
    return Report(job, choice, result, None if result.fits else _advise(job, machine))


def compile_step(job: Job, choice: Choice) -> Plan:
    settings, layout, model = job.settings, choice.layout, job.model.with_attention(ATTENTION)
    dtypes = dict.fromkeys(BATCH_KEYS, np.int32) | {"weights": np.float32}
    batch = {key: jax.ShapeDtypeStruct((layout.rows, job.length), x) for key, x in dtypes.items()}
    with environment(choice.environment):
        result = plan(
            model.loss,
            model.shapes(),
            recipe.optimizer(model),
            batch,
            gpu=settings.gpu,
            devices=choice.machine.devices if choice.machine.devices > 1 else None,
            quiet=True,
            **layout.options(settings.state_dir),
        )
    return dataclasses.replace(result, host_memory=choice.machine.host_bytes)


def _advise(job: Job, machine: Machine) -> str:
    for remedy in itertools.islice(advice.remedies(job, machine), MOST_RECOMPILATIONS):
        if (result := compile_step(remedy.job, remedy.choice)).fits:
            return remedy.describe(result.device_bytes, result.host_bytes)
    return "No change of flags was found that fits this machine."
