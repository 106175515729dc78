"""Trains Llama-3-8B's shapes from random weights, as `finetune` would on a 24 GB card and 62 GiB.

A larger GPU is capped to that card's memory. On a host with less memory free than the job needs,
the model loses layers until it fits. `--preset experts` takes six of Qwen3-30B-A3B's layers.
"""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.shapes import SHAPES
from jaxoffload import _host, llm
from jaxoffload._types import PyTree
from jaxoffload.finetune.data.packing import Batch
from jaxoffload.finetune.running import training
from jaxoffload.finetune.settings import parse
from jaxoffload.finetune.sizing import here
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.fit import gpus, machine
from jaxoffload.fit.gpus import FRACTION_SETTING
from jaxoffload.fit.layouts import Layout
from jaxoffload.fit.search import Choice, Search
from jaxoffload.llm import lazy

Findings = dict[str, Any]

SIZES = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
SIZES += ["num_key_value_heads", "vocab_size"]
MACHINE = "--gpu rtx4090 --host-memory 62GiB --steps 4 --learning-rate 1e-5"
AS_8B = "--state-dtype int8 --transfer direct --stream-params"  # What is chosen for that model.
FEW = f"--batch-size 2 --seq-len 32 --learning-rate 1e-2 {AS_8B}"
EXPERTS = SHAPES["qwen3-30b-a3b"]
TINY_EXPERTS = {
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}


def _sized(*sizes: int) -> Findings:
    return dict(zip(SIZES, sizes, strict=True))


LLAMA = SHAPES["llama-8b"] | {"rope_theta": 500000.0}
TINY = _sized(2, 64, 128, 4, 2, 512)
PRESETS = {
    "8b": (LLAMA, "--batch-size 8 --seq-len 4096"),
    "experts": (EXPERTS | {"num_hidden_layers": 6}, f"--batch-size 32 --seq-len 4096 {AS_8B}"),
    # For the host's peak on a machine without a GPU.
    "1b": (
        LLAMA | _sized(16, 2048, 8192, 32, 8, 8192),
        f"--batch-size 1 --seq-len 16 --steps 2 {AS_8B}",
    ),
    "tiny": (LLAMA | TINY, FEW),
    "tiny-experts": (EXPERTS | TINY | TINY_EXPERTS, FEW),
}
OFFSETS = 1 << 20
PACKED_BYTES = 7  # Of the host, for each parameter in that layout.
SPARE_BYTES = 2 << 30
BUDGET_SECONDS = 300  # After the second step, none begins that would end later.


@dataclass(frozen=True)
class RandomWeight:
    """Each read is another window on one random stretch, since drawing billions takes a while."""

    shape: tuple[int, ...]
    stretch: np.ndarray
    seed: int
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]

    def __getitem__(self, rows: slice) -> np.ndarray:
        wanted = range(self.shape[0])[rows]
        shape = len(wanted), *self.shape[1:]
        window = self.stretch[np.random.default_rng([self.seed, wanted.start]).integers(OFFSETS) :]
        size = math.prod(shape)
        return window[:size].reshape(shape) if size <= window.size else np.resize(window, shape)


def random_params(model: llm.Model) -> PyTree:
    params = model.random_params()
    size = model.config.width * model.config.all_layers[0].mlp_width + OFFSETS
    stretch = np.asarray(lazy.uniform((size,), np.float32, [0]))
    seeds = iter(range(len(jax.tree.leaves(params))))
    quick = lambda leaf, is_matrix: (
        RandomWeight(leaf.shape, stretch, next(seeds)) if is_matrix else leaf
    )
    return jax.tree.map(quick, params, model.decays(params))


def random_batch(job: Job, rows: int) -> Batch:
    """One example to a row, which costs the most attention."""
    shape = rows, job.length
    tokens, targets = np.random.default_rng(0).integers(
        job.model.config.vocabulary, size=(2, *shape), dtype=np.int32
    )
    positions = np.tile(np.arange(job.length, dtype=np.int32), (rows, 1))
    batch = {"tokens": tokens, "targets": targets, "positions": positions}
    return batch | {"segments": np.ones(shape, np.int32), "weights": np.ones(shape, np.float32)}


def decide(job: Job) -> tuple[machine.Machine, Choice]:
    """This machine, and the choice for the one that is planned for."""
    found, card = machine.look(None, None), gpus.find(job.settings.gpu)
    memory = min(card.memory, found.gpu_memory or card.memory, key=lambda x: x.free)
    planned_for = machine.Machine(card.name, 1, memory, job.settings.host_memory)
    return found, Search(planned_for).choose(job)


def cap(found: machine.Machine, choice: Choice) -> None:
    """Leaves JAX one GPU, and as many bytes of it as it would have on the card."""
    os.environ.update(choice.environment)
    if found.gpu_memory and choice.machine.gpu_memory:
        share = float(choice.environment[FRACTION_SETTING])
        for name in machine.FRACTION_SETTINGS:
            os.environ.pop(name, None)
        share *= choice.machine.gpu_memory.total / found.gpu_memory.total
        os.environ[FRACTION_SETTING] = f"{share:.4f}"
    if found.gpu_memory and found.devices > 1:
        jax.config.update("jax_cuda_visible_devices", "0")


def layers_that_fit(model: llm.Model, needed_bytes: int, host_bytes: int) -> int:
    layers, blocks = model.config.layers, jax.tree.leaves(model.shapes()["blocks"])
    each = PACKED_BYTES * sum(leaf.size for leaf in blocks) // layers
    return layers - max(math.ceil((needed_bytes + SPARE_BYTES - host_bytes) / each), 0)


def layout_flags(layout: Layout) -> list[str]:
    """They make `plan` compile this layout, which it might not choose for fewer layers."""
    switches = {
        "stream-params": layout.stream_params,
        "offload-activations": layout.offload_activations,
    }
    return [
        *("--dtype", layout.dtype, "--state-dtype", layout.state_dtype),
        *("--transfer", layout.transfer, "--accumulate", str(layout.accumulate)),
        *("--batch-size", str(layout.rows)),
        *(f"--{'no-' * (not is_on)}{name}" for name, is_on in switches.items()),
    ]


def planned(document: Findings, flags: Sequence[str]) -> Findings:
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(document))
        command = [sys.executable, "-m", "jaxoffload", "plan", "--json", "--model", folder, *flags]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        return {"skipped": f"the comparison with plan, which said: {child.stderr[-500:]}"}
    plan = json.loads(child.stdout)
    keys = "device_bytes", "host_bytes", "baseline_bytes"
    return {f"planned_{key}": plan[key] for key in keys}


def train(job: Job, choice: Choice, deadline: float) -> Findings:
    began = time.perf_counter()

    def say(text: str) -> None:
        resident = _host.format_bytes(_host.resident_bytes())
        print(f"{time.perf_counter() - began:6.1f} s, {resident} resident: {text}", flush=True)

    layout, device = choice.layout, jax.local_devices()[0]
    attention = job.model.attention_for(job.length, layout.dtype)
    say(f"{device.device_kind}, {attention} attention, {layout}, {choice.environment}")
    findings: Findings = layout._asdict() | {"attention": attention, "device": device.device_kind}
    findings["baseline_bytes"] = _host.resident_bytes()
    batches, steps = [random_batch(job, layout.rows)] * layout.accumulate, job.settings.steps or 1
    with training.start(job, choice, random_params(job.model), steps) as trainer:
        say("the Trainer is ready")
        findings["transfer"], losses, ends = trainer.transfer, [], [time.perf_counter()]
        for step in range(1, steps + 1):
            record = training.update(trainer, job.objective, batches)
            losses.append(record["loss"])
            ends.append(time.perf_counter())
            say(f"step {step} took {ends[-1] - ends[-2]:.2f} s, loss {losses[-1]:.4f}")
            if step > 1 and ends[-1] + (ends[-1] - ends[-2]) > deadline:
                break

    seconds, memory = np.diff(ends).tolist(), device.memory_stats() or {}
    here_card = choice.machine._replace(name=device.device_kind)
    step_seconds = statistics.median(seconds[1:] or seconds)
    findings |= {
        "start_up_seconds": ends[0] - began,
        "first_step_seconds": seconds[0],  # With its compilation.
        "step_seconds": step_seconds,
        "tokens_per_second": record["tokens"] / step_seconds,
        "modelled_tokens_per_second": job.tokens / job.pace(layout, here_card).seconds,
        "losses": losses,
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    if memory:
        findings["peak_device_bytes"] = memory["peak_bytes_in_use"] + choice.ring_bytes
        findings["cap_bytes"] = memory["bytes_limit"] + choice.ring_bytes
    return findings


def run(preset: str, more_flags: Sequence[str] = (), attention: str | None = None) -> Findings:
    """JAX must not have started in this process."""
    deadline, (document, own_flags) = time.perf_counter() + BUDGET_SECONDS, PRESETS[preset]
    flags = [*MACHINE.split(), *own_flags.split(), *more_flags]
    settings = parse(["--model", preset, *flags], is_plan=True)
    model = llm.describe(document)
    job = Job(model, settings, settings.rows, settings.seq_len or 0)

    job = job.changed({"attention": attention})
    kernels = here.try_kernels(job, None, {})
    job = job._replace(model=model.with_implementations(kernels))
    found, choice = machine.before_jax_starts(decide, job)
    if preset in ("8b", "experts"):
        layers = layers_that_fit(model, choice.host.total, machine.host_bytes())
        if not found.gpu_memory or layers < 1:
            return {"skipped": "it needs a GPU, and the host memory for at least one layer"}
        document = document | {"num_hidden_layers": layers}
        job = job._replace(model=llm.describe(document).with_implementations(kernels))
    flags += [*layout_flags(choice.layout), "--attention", kernels.attention]
    # The compiler goes first, since training leaves it no memory.
    findings: Findings = {"layers": job.model.config.layers} | planned(document, flags)
    cap(found, choice)
    findings |= train(job, choice, deadline)
    for side in ("device", "host"):
        peak, expected = (findings.get(f"{x}_{side}_bytes") for x in ("peak", "planned"))
        findings |= {f"{side}_peak_over_plan": peak / expected} if peak and expected else {}
    first, *later = findings["losses"]
    if not (np.isfinite([first, *later]).all() and min(later, default=0) < first):
        findings["error"] = "the loss did not fall"
    if findings["transfer"] != choice.layout.transfer:
        findings["error"] = f"the Trainer fell back from transfer={choice.layout.transfer!r}"
    return findings


if __name__ == "__main__":
    epilog = "Other flags are those of `python -m jaxoffload plan`, such as --steps or --transfer."
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.llama", None, __doc__, epilog)
    parser.add_argument("--preset", choices=PRESETS, default="8b")
    parser.add_argument("--attention", choices=["fused", "cudnn", "blockwise"])
    args, rest = parser.parse_known_args()
    result = run(args.preset, rest, args.attention)
    print(json.dumps(result, indent=2))
    sys.exit(1 if "error" in result else 2 if "skipped" in result else 0)
