"""The Trainer's resident host memory, each case in a process of its own. Linux only.

Figures are peaks above the process's size before the Trainer, less the device's 2 bytes a
parameter, which on the CPU backend lie in the same memory.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxoffload

CASES: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "delayed": {"delay": jaxoffload.Delay(warmup=2)},
    "synchronous, accumulate=2": {"accumulate": 2},
    "delayed, accumulate=2": {"delay": jaxoffload.Delay(warmup=1), "accumulate": 2},
    "synchronous, bfloat16 state": {"state_dtype": "bfloat16"},
}
LEAF = (5000, 2000)


def resident(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) * 1024


def peak_during(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return resident("VmHWM")


def build(leaves: int, shape: tuple[int, int], **options: Any) -> jaxoffload.Trainer:
    params = [np.broadcast_to(np.float32(0.1), shape)] * leaves
    loss = lambda params: sum(jnp.sum(leaf[0].astype(jnp.float32) ** 2) for leaf in params)
    return jaxoffload.Trainer(loss, params, jaxoffload.cpu_adamw(), clip_norm=1.0, **options)


def measure(leaves: int, steps: int, options: dict[str, Any]) -> list[float]:
    """Bytes a parameter: early steps, the last steps, saving, restoring."""
    with tempfile.TemporaryDirectory() as folder, build(leaves, (8, 8), **options) as small:
        small.step()  # Loads the compiler and Orbax, whose size does not depend on the model's.
        small.restore(small.save(folder))
    before = resident()
    with tempfile.TemporaryDirectory() as folder, build(leaves, LEAF, **options) as trainer:
        run = lambda count: [trainer.step().loss.item() for _ in range(count)]
        peaks = [max(resident("VmHWM"), peak_during(lambda: run(10)))]
        run(steps - 20)
        peaks.append(peak_during(lambda: run(10)))
        peaks.append(peak_during(lambda: trainer.save(folder)))
        peaks.append(peak_during(lambda: trainer.restore(folder)))
    return [(peak - before) / (leaves * LEAF[0] * LEAF[1]) - 2 for peak in peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="of parameters, in tens")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    print(f"| {args.millions}M | Steps 1 to 10 | Last 10 of {args.steps} | Save | Restore |")
    print("|---|---|---|---|---|")
    for name in args.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                sizes = process.submit(
                    measure, args.millions // 10, args.steps, CASES[name]
                ).result()
            except MemoryError:
                print(f"| {name} | refused: too large for this machine | | | |", flush=True)
            else:
                print(f"| {name} | " + " | ".join(f"{s:.2f}" for s in sizes) + " |", flush=True)


if __name__ == "__main__":
    main()
