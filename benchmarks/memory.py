"""The Trainer's resident host memory, each case in a process of its own. Linux only.

Figures are peaks above the process's size before the Trainer. On the CPU backend the device's 2
bytes a parameter lie in the same memory, so they are taken off the steps and the save, unless the
weights are streamed.
"""

import argparse
import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxoffload

CASES: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "delayed": {"delay": jaxoffload.Delay(warmup=2)},
    "synchronous, accumulate=2": {"accumulate": 2},
    "delayed, accumulate=2": {"delay": jaxoffload.Delay(warmup=1), "accumulate": 2},
    "synchronous, bfloat16 state": {"state_dtype": "bfloat16"},
    "int8": {"state_dtype": "int8"},
    "int8, streamed": {"state_dtype": "int8", "stream_params": True},
    "int8, delayed": {"state_dtype": "int8", "delay": jaxoffload.Delay(warmup=2)},
    "int8, accumulate=2": {"state_dtype": "int8", "accumulate": 2},
    "int8, accumulate=2, direct, streamed": {
        "state_dtype": "int8",
        "accumulate": 2,
        "transfer": "direct",
        "stream_params": True,
    },
    "state_dir": {"state_dir": "."},
}
LEAF = (5000, 2000)


def resident(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) * 1024


def peak_during(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return resident("VmHWM")


def leaves_loss(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.sum(leaf[0].astype(jnp.float32) ** 2) for leaf in leaves]).sum()


def stack_loss(stack: jax.Array) -> jax.Array:
    layer = jax.checkpoint(lambda total, weights: (total + leaves_loss([weights]), None))
    return jax.lax.scan(layer, jnp.float32(0), stack)[0]


def build(leaves: int, shape: tuple[int, int], **options: Any) -> jaxoffload.Trainer:
    stack = np.broadcast_to(np.float32(0.1), (leaves, *shape))
    # Outside a scan, the direct route's gradients would count here, though they are the device's.
    scanned = options.get("transfer") == "direct"
    loss, params = (stack_loss, stack) if scanned else (leaves_loss, list(stack))
    return jaxoffload.Trainer(loss, params, jaxoffload.cpu_adamw(), clip_norm=1.0, **options)


def cached() -> int:
    return int(Path("/proc/meminfo").read_text().split("\nCached:")[1].split()[0]) * 1024


def measure(leaves: int, steps: int, cap: int | None, options: dict[str, Any]) -> list[float]:
    """Bytes a parameter: start-up, early and last steps, saving, restoring, and the page cache."""
    with tempfile.TemporaryDirectory() as folder, build(leaves, (8, 8), **options) as small:
        small.step()  # Loads the compiler, whose size does not depend on the model's.
        small.flush()
        small.restore(small.save(folder))
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (resident("VmData") + cap,) * 2)
    count, before, cache = leaves * LEAF[0] * LEAF[1], resident(), cached()
    device = 0 if options.get("stream_params") else 2 * count
    with tempfile.TemporaryDirectory(dir=".") as folder, build(leaves, LEAF, **options) as trainer:
        run = lambda count: [trainer.step().loss.item() for _ in range(count)]
        peaks = [resident("VmHWM"), peak_during(lambda: run(min(steps // 2, 10))) - device]
        run(steps - 20)
        peaks.append(peak_during(lambda: run(min(steps // 2, 10))) - device)
        peaks.append(peak_during(lambda: trainer.save(folder)) - device)
        peaks.append(peak_during(lambda: trainer.restore(folder)) - device)
        return [(peak - before) / count for peak in peaks] + [(cached() - cache) / count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="of parameters, in tens")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cap-gib", type=float, help="limits what the Trainer may allocate")
    args = parser.parse_args()
    job = args.millions // 10, args.steps, args.cap_gib and int(args.cap_gib * 2**30)

    columns = "Start-up", "First steps", f"Last of {args.steps}", "Save", "Restore", "Page cache"
    print(f"| {args.millions}M | {' | '.join(columns)} |\n{'|---' * 7}|")
    for name in args.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                cells = [f"{x:.2f}" for x in process.submit(measure, *job, CASES[name]).result()]
            except MemoryError:
                cells = ["out of memory"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
