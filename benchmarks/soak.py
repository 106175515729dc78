"""Trains with a delay through random saves, evaluations, kills and resumes. Linux only.

It fails unless the result has the bits of an undisturbed run, and that run's memory stays flat.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxoffload
from benchmarks.memory import resident

WIDTH = 64
GROWTH_ALLOWED = 4 << 20  # Over the last three quarters; a leak of 300 bytes a step shows.


def loss(params: Any, x: jax.Array) -> jax.Array:
    y, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, params["layers"])
    return jnp.mean((y * params["gain"] - jnp.sin(x[:, ::-1])) ** 2)


def batch(step: int) -> np.ndarray:
    values = np.random.default_rng(step).standard_normal((8, WIDTH), np.float32)
    return values * np.float32(np.nan if step % 997 == 996 else 1)


def start(steps: int) -> jaxoffload.Trainer:
    layers = np.random.default_rng(0).normal(0, 0.05, (3, WIDTH, WIDTH))
    params = jax.tree.map(np.float32, {"layers": layers, "gain": np.ones(WIDTH)})
    optimizer = jaxoffload.cpu_adamw(optax.linear_schedule(1e-3, 1e-4, steps))
    options: dict[str, Any] = {"clip_norm": 1.0, "accumulate": 2, "state_dtype": "bfloat16"}
    return jaxoffload.Trainer(loss, params, optimizer, delay=jaxoffload.Delay(), **options)


def digest(trainer: jaxoffload.Trainer) -> str:
    leaves = jax.tree.leaves((trainer.params, trainer.opt_state))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]


def undisturbed(steps: int) -> tuple[str, int]:
    trainer, settled = start(steps), 0
    for step in range(steps):
        trainer.step(batch(step))
        settled = resident() if step == steps // 4 else settled
    return digest(trainer), resident() - settled


def disturbed(steps: int, folder: str, life: int) -> str:
    rng, trainer = random.Random(life), start(steps)
    with contextlib.suppress(FileNotFoundError):
        trainer.restore(folder)
    doomed_at = trainer.steps + rng.randrange(1, steps // 6)
    for step in range(trainer.steps, steps):
        trainer.step(batch(step))
        if step == doomed_at:  # The kill comes in the middle of a step or of a save.
            threading.Timer(rng.uniform(0, 0.1), os.kill, (os.getpid(), signal.SIGKILL)).start()
        if rng.random() < 100 / steps or (step == doomed_at and life % 2):
            trainer.save(folder)
        if rng.random() < 0.01:
            trainer.evaluate(loss, batch(0))
        if rng.random() < 0.01:
            digest(trainer)
    return digest(trainer)


def in_a_process(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fn, *args).result()


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps

    want, growth = in_a_process(undisturbed, steps)
    got, kills = None, 0
    with tempfile.TemporaryDirectory() as folder:
        while got is None and kills < 100:
            try:
                got = in_a_process(disturbed, steps, folder, kills)
            except BrokenProcessPool:
                kills += 1
    print(f"{steps:,} steps undisturbed: {want}, memory grew by {growth / 2**20:.2f} MiB")
    print(f"{steps:,} steps and {kills} kills: {got}")
    return got == want and growth <= GROWTH_ALLOWED


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
