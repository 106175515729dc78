"""The parts of the check. Each runs in a process of its own and returns what it found."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxoffload
from benchmarks import timing
from benchmarks.gpu import any_size
from benchmarks.gpu.kernels import compare as compare_kernels
from benchmarks.gpu.link import transfers
from benchmarks.gpu.llama import run as train_llama
from benchmarks.gpu.workload import CLIP_NORM, TRAINER_OPTIONS, Workload, require_route
from jaxoffload._compat import xla_gpu
from jaxoffload.ffi import lowering
from jaxoffload.fit import compiler
from jaxoffload.fit.machine import host_bytes

Findings = dict[str, Any]
WARM_UP_STEPS, TIMED_STEPS = 3, 6
TOLERANCE = 1e-5


def machine(_: Workload) -> Findings:
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "platform": device.platform,
        "device_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "host_bytes": host_bytes(),
        "host": timing.hardware(),
        "jax": jax.__version__,
    }


def parity(_: Workload) -> Findings:
    """The largest difference from Optax in any weight after five steps, for each route."""
    jax.config.update("jax_default_matmul_precision", "highest")
    rng = np.random.default_rng(0)
    start = {"layers": rng.normal(0, 0.03, (3, 1024, 1024)), "head": rng.normal(0, 0.1, (1024, 5))}
    start = jax.tree.map(np.float32, start)
    batches = rng.normal(size=(5, 16, 1024)).astype(np.float32)
    settings: dict[str, Any] = {"learning_rate": 1e-2, "eps": 1e-3, "weight_decay": 0.1}

    def loss(params: Any, x: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])
        return jnp.mean((x @ params["head"] - 1) ** 2)

    def loop(optimizer: Any, lag: int = 0) -> Any:
        optimizer = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optimizer)
        update = jax.jit(optimizer.update, donate_argnums=1)
        history, state = [start], optimizer.init(start)
        for n, batch in enumerate(batches):
            grads = jax.jit(jax.grad(loss))(history[max(n - lag, 0)], batch)
            updates, state = update(grads, state, history[-1])
            history.append(optax.apply_updates(history[-1], updates))
        return history[-1]

    def train(adamw: Any = jaxoffload.cpu_adamw, **options: Any) -> Any:
        options |= {"compute_dtype": "float32", "clip_norm": CLIP_NORM}
        with jaxoffload.Trainer(loss, start, adamw(**settings), **options) as trainer:
            require_route(trainer, options.get("transfer", "pinned"))
            for batch in batches:
                trainer.step(batch)
        return trainer.params

    obstacle = lowering.obstacle("cpu" if jax.default_backend() == "cpu" else "cuda")
    if obstacle and xla_gpu.CALLS_KERNEL_ON_HOST_OPERANDS:  # Else plain JAX is the drop-in's route.
        raise RuntimeError(obstacle)
    prompt, late = (loop(optax.adamw(**settings), lag) for lag in (0, 1))
    delay = jaxoffload.Delay(warmup=0, lookahead=False)
    pairs = {
        "dropin": (loop(jaxoffload.cpu_adamw(**settings)), prompt),
        "pinned": (train(), prompt),
        "callback": (train(transfer="callback"), prompt),
        "unfused": (train(optax.adamw), prompt),
        "delayed": (train(delay=delay), late),
        "streamed": (train(delay=delay, stream_params=True), late),
        "direct": (train(transfer="direct"), prompt),
        "hidden": (train(transfer="direct", stream_params=True), prompt),
        "direct, delayed": (train(transfer="direct", delay=delay, stream_params=True), late),
    }
    errors = {
        name: float(np.max([np.abs(got[key] - want[key]).max() for key in start]))
        for name, (got, want) in pairs.items()
    }
    if not all(error <= TOLERANCE for error in errors.values()):
        raise RuntimeError(f"differences above {TOLERANCE}: {errors}")
    return errors


def planned(workload: Workload, route: str) -> Findings:
    if problem := compiler.missing():
        return {"skipped": problem}
    plan = jaxoffload.plan(
        workload.model.loss,
        workload.model.shapes(),
        jaxoffload.cpu_adamw(),
        workload.batch(),
        gpu=any_size.nearest_gpu(),
        quiet=True,
        clip_norm=CLIP_NORM,
        **TRAINER_OPTIONS[route],
    )
    return {"device_bytes": plan.device_bytes, "host_bytes": plan.host_bytes}


def gradient_alone(workload: Workload) -> Findings:
    """Forward and backward with nothing offloaded and nothing updated: the floor of a step."""
    params = jax.tree.map(lambda x: jnp.asarray(np.asarray(x), jnp.bfloat16), workload.params())
    gradient, batch = jax.jit(jax.value_and_grad(workload.model.loss)), workload.batch()
    return _measure(workload, lambda: jax.block_until_ready(gradient(params, batch))[0])


def training(workload: Workload, route: str) -> Findings:
    trainer, batch, results = workload.start(route), workload.batch(), []

    def step() -> jax.Array:
        results.append(trainer.step(batch))
        if route not in TRAINER_OPTIONS:
            jax.block_until_ready(trainer.params)
        return results[-1].loss

    findings = _measure(workload, step)
    if findings["peak_device_bytes"] and route in TRAINER_OPTIONS:
        findings["peak_device_bytes"] += workload.ring_bytes(route)  # Outside JAX's pool.
    if not findings["last_loss"] < findings["first_loss"]:
        raise RuntimeError(f"the loss did not fall: {findings}")
    for phase in ("device", "transfer", "update", "wait") if route in TRAINER_OPTIONS else ():
        times = [getattr(result, f"{phase}_time") for result in results[WARM_UP_STEPS:]]
        findings[f"{phase}_seconds"] = statistics.median(times)
    return findings


def capped(workload: Workload, route: str) -> Findings:
    """Whether a step fits the memory that this process has been given. A Trainer's must."""
    if not (cap := machine(workload)["device_bytes"]):
        return {"skipped": "the CPU backend's memory cannot be capped"}
    try:
        trainer = workload.start(route)
        loss = [float(trainer.step(workload.batch()).loss) for _ in range(2)][-1]
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or route in TRAINER_OPTIONS:
            raise
        return {"trains": False, "cap_bytes": cap}
    return {"trains": True, "cap_bytes": cap, "loss": loss}


def activations(workload: Workload) -> Findings:
    return any_size.activations(workload.preset == "tiny")


def tiles(workload: Workload, kind: str) -> Findings:
    return any_size.tiles(workload.preset == "tiny", kind)


def disk(workload: Workload) -> Findings:
    return any_size.disk(workload.preset == "tiny")


def kernels(workload: Workload) -> Findings:
    return compare_kernels(workload.preset == "tiny")


def llama(workload: Workload) -> Findings:
    return train_llama("tiny" if workload.preset == "tiny" else "8b")


def experts(workload: Workload) -> Findings:
    return train_llama("tiny-experts" if workload.preset == "tiny" else "experts")


def _measure(workload: Workload, step: Callable[[], jax.Array]) -> Findings:
    losses, times = [], []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        losses.append(float(step()))
        times.append(time.perf_counter() - start)
    # By pairs, so that a window of two micro-batches counts with its update.
    seconds = statistics.median(np.reshape(times[WARM_UP_STEPS:], (-1, 2)).mean(1).tolist())
    memory = jax.devices()[0].memory_stats() or {}
    return {
        "step_seconds": seconds,
        "tokens_per_second": workload.tokens / seconds,
        "tflops": workload.flops / seconds / 1e12,
        "peak_device_bytes": memory.get("peak_bytes_in_use"),
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "first_loss": losses[0],
        "last_loss": losses[-1],
    }


PARTS: list[Any] = [machine, parity, planned, capped, transfers, gradient_alone, training, llama]
PARTS += [kernels, experts, activations, tiles, disk]

if __name__ == "__main__":
    output, preset, batch_size, name, *arguments = sys.argv[1:]
    part = {part.__name__: part for part in PARTS}[name]
    Path(output).write_text(json.dumps(part(Workload(preset, int(batch_size)), *arguments)))
