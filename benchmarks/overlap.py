"""How much of the update a step hides, with the device and the host on a core each.

The CPU backend stands in for the device. Against a delayed update it gets as much work as makes
both phases about equal; against one on the direct route, a forward pass that outlasts the update.
"""

import argparse
import os
import statistics
import sys
import threading
import time
from typing import Any

# The CPU backend maps its buffers anew for every step. On small pages, that outlasts the update.
if "GLIBC_TUNABLES" not in os.environ:
    os.execve(
        sys.executable,
        [sys.executable, *sys.orig_argv[1:]],
        os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    )

DEVICE_CORE, HOST_CORE = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, {DEVICE_CORE})  # Before XLA starts its threads, which inherit this.

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

import jaxoffload  # noqa: E402
from benchmarks.timing import hardware, median_ratio  # noqa: E402

BURST = 8  # Steps in a row; the first two fill the pipeline and are not counted.
FORWARD_OVER_UPDATE = 1.5


def spin(rounds: int, start: jax.Array | float) -> jax.Array:
    """Work that stays in the cache."""
    step = lambda _, x: jnp.tanh(x @ x)
    return jax.lax.fori_loop(0, rounds, step, jnp.full((128, 128), start, jnp.float32)).mean()


def layered_loss(stack: jax.Array, rounds: int) -> jax.Array:
    """Each layer's work waits for its weights, and takes place in the forward pass alone."""

    def layer(total: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
        corner = weights[0, 0].astype(jnp.float32)
        return total + corner * spin(rounds, jax.lax.stop_gradient(corner)), None

    return jax.lax.scan(layer, jnp.float32(0), stack)[0]


def loss(params: Any, rounds: int) -> jax.Array:
    """Gradients that cost only their writing."""
    return spin(rounds, 0.01) * sum(leaf[0, 0].astype(jnp.float32) for leaf in params)


def start(leaves: int, delay: jaxoffload.Delay | None) -> jaxoffload.Trainer:
    params = [np.broadcast_to(np.float32(0.1), (4096, 8192))] * leaves
    trainer = jaxoffload.Trainer(loss, params, jaxoffload.cpu_adamw(), clip_norm=1.0, delay=delay)
    return bind_worker(trainer)


def bind_worker(trainer: jaxoffload.Trainer) -> jaxoffload.Trainer:
    trainer.step(1)
    for thread in threading.enumerate():
        if thread.name.startswith("jaxoffload") and thread.native_id:
            os.sched_setaffinity(thread.native_id, {HOST_CORE})
    return trainer


def burst(trainer: jaxoffload.Trainer, rounds: int, waits: bool = False) -> dict[str, float]:
    samples = []
    for _ in range(BURST):
        began = time.perf_counter()
        result = trainer.step(rounds)
        if waits:
            assert trainer.skipped_updates == 0
        device = result.device_time + result.transfer_time
        samples.append((time.perf_counter() - began, device, result.update_time, result.wait_time))
    assert trainer.skipped_updates == 0  # Also lets the last update end.
    medians = map(statistics.median, zip(*samples[2:], strict=True))
    return dict(zip(("step", "device", "host", "wait"), medians, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=4, help="of 2^25 parameters each")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["delayed", "direct"])
    args = parser.parse_args()
    print(f"{hardware()}; {args.leaves} x 2^25 parameters")
    for name, report in (("delayed", report_delayed), ("direct", report_direct)):
        if args.only in (None, name):
            print()
            report(args)


def report_direct(args: argparse.Namespace) -> None:
    """The same Trainer, with and without a wait for the update after each step."""
    stack = np.broadcast_to(np.float32(0.1), (8 * args.leaves, 2048, 2048))
    options: dict[str, Any] = {"clip_norm": 1.0, "transfer": "direct", "stream_params": True}
    trainer = bind_worker(
        jaxoffload.Trainer(layered_loss, stack, jaxoffload.cpu_adamw(), **options)
    )
    idle, busy = (burst(trainer, work, waits=True) for work in (0, 50))
    work = round(50 * FORWARD_OVER_UPDATE * idle["host"] / (busy["device"] - idle["device"]))

    pairs = [[burst(trainer, work, waits) for waits in (True, False)] for _ in range(args.rounds)]
    print("| Direct and streamed | Step | Host |\n|---|---|---|")
    for name, runs in zip(("waiting", "hidden"), zip(*pairs, strict=True), strict=True):
        times = (statistics.median(run[key] for run in runs) for key in ("step", "host"))
        print(f"| {name} | {' | '.join(f'{1e3 * t:.0f} ms' for t in times)} |")
    shares = [(waiting["step"] - hidden["step"]) / waiting["host"] for waiting, hidden in pairs]
    print(f"\n{statistics.median(shares):.0%} of the update is hidden.")


def report_delayed(args: argparse.Namespace) -> None:
    trainers = {"synchronous": start(args.leaves, None)}
    trainers["delayed"] = start(args.leaves, jaxoffload.Delay(warmup=0))
    idle, busy = (burst(trainers["synchronous"], work) for work in (0, 2000))
    work = max(round(2000 * (idle["host"] - idle["device"]) / (busy["device"] - idle["device"])), 0)

    runs = [{name: burst(t, work) for name, t in trainers.items()} for _ in range(args.rounds)]
    longer = {n: [max(run[n]["device"], run[n]["host"]) for run in runs] for n in trainers}
    print("| Trainer | Step | Device | Host | Waiting | Step / longer phase | ... run alone |")
    print("|---|---|---|---|---|---|---|")
    for name in trainers:
        times = [statistics.median(run[name][key] for run in runs) for key in runs[0][name]]
        steps = [run[name]["step"] for run in runs]
        # In the synchronous Trainer, neither phase slows the other down.
        ratios = [median_ratio(steps, longer[phases]) for phases in (name, "synchronous")]
        cells = [f"{1e3 * t:.0f} ms" for t in times] + [f"{ratio:.2f}" for ratio in ratios]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
