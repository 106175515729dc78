"""Everyday Optax recipes in the Trainer against the bare optimizer, and against another release.

Each contender has a process of its own, which runs this file and takes a step when asked. So the
file imports nothing from `benchmarks` until it is sure to be the parent.
"""

import argparse
import contextlib
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax

import jaxoffload

LEAVES = 150
RATE = optax.warmup_cosine_decay_schedule(1e-5, 1e-4, 10, 1000)
CLIP = optax.clip_by_global_norm(1.0)
RECIPES: dict[str, Callable[[], optax.GradientTransformation]] = {
    "bare": lambda: jaxoffload.cpu_adamw(RATE),
    "chain": lambda: optax.chain(CLIP, jaxoffload.cpu_adamw(RATE)),
    "partition": lambda: optax.partition(
        {0: jaxoffload.cpu_adamw(RATE), 1: jaxoffload.cpu_adam(1e-3, b2=0.95)},
        [i % 2 for i in range(LEAVES)],
    ),
    "inject_hyperparams": lambda: optax.inject_hyperparams(jaxoffload.cpu_adamw)(RATE),
    "layer-wise decay": lambda: optax.chain(
        CLIP,
        jaxoffload.scale_by_cpu_adam(),
        optax.add_decayed_weights(0.1),
        *(
            optax.masked(optax.scale(0.9**n), [i // 10 == n for i in range(LEAVES)])
            for n in range(15)
        ),
        optax.scale_by_learning_rate(RATE),
    ),
}


def serve(recipe: str, width: int) -> None:
    """For each line read, a step's seconds outside the device's phase, and the peak KiB."""
    params = [np.broadcast_to(np.float32(0.1), (width, width))] * LEAVES
    loss = lambda params: sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in params)
    trainer = jaxoffload.Trainer(loss, params, RECIPES[recipe]())
    for _ in sys.stdin:
        start = time.perf_counter()
        result = trainer.step()
        seconds = time.perf_counter() - start - result.device_time - result.transfer_time
        print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)


def main() -> None:
    from benchmarks import timing

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=800, help=f"of each of {LEAVES} matrices")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--other-python", help="one that has another jaxoffload installed")
    args = parser.parse_args()
    contenders = {name: (sys.executable, name) for name in RECIPES}
    if args.other_python:
        contenders["bare, the other release"] = args.other_python, "bare"
    peaks = {}

    def step(name: str, child: subprocess.Popen) -> timing.Seconds:
        assert child.stdin and child.stdout
        print(file=child.stdin, flush=True)
        seconds, peaks[name] = map(float, child.stdout.readline().split())
        return timing.Seconds(seconds)

    with contextlib.ExitStack() as stack:
        steps = {}
        for name, (python, recipe) in contenders.items():
            command = [python, "-P", __file__, "serve", recipe, str(args.width)]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            steps[name] = partial(step, name, stack.enter_context(child))
        times = timing.interleave(steps, args.rounds)

    print(f"{timing.hardware()}; {LEAVES * args.width**2:,} parameters\n")
    print("| Optimizer | The host's part of a step | Over bare | Peak memory |\n|---|---|---|---|")
    for name, own in times.items():
        ratio, peak = timing.median_ratio(own, times["bare"]), peaks[name] / 1024
        milliseconds = 1e3 * ratio * statistics.median(times["bare"])
        print(f"| {name} | {milliseconds:.1f} ms | {ratio:.2f} | {peak:,.0f} MiB |")


if __name__ == "__main__":
    serve(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["serve"] else main()
