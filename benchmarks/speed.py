"""The host update against its peers and the memory limit: one table, one plot."""

import argparse
import dataclasses
import gc
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import gpt
import jaxoffload
from benchmarks import contenders as c
from benchmarks import timing
from jaxoffload.kernel import rules

OURS, LIMIT = "jaxoffload", "bare memory loop"


class Entry(NamedTuple):
    shapes: c.Shapes
    set_up: Callable[[c.Shapes], c.Step]


Heat = dict[str, Entry]  # Interleaved, and each compared with the first.


def heats(size: int) -> dict[str, Heat]:
    model = gpt.GPT(dataclasses.replace(gpt.PRESETS["gpt2"], scan=False))
    tree = [leaf.shape for leaf in jax.tree.leaves(model.shapes())]
    flat = lambda count: [(count,)]
    on = lambda shapes, set_ups: {name: Entry(shapes, fn) for name, fn in set_ups.items()}
    float32 = {
        OURS: c.ours,
        "DeepSpeed": c.deepspeed,
        "PyTorch, fused": partial(c.pytorch, fused=True),
        LIMIT: partial(c.memory_loop, traffic="fp32"),
    }
    mixed = {
        OURS: c.ours_mixed,
        "DeepSpeed": c.deepspeed_mixed,
        LIMIT: partial(c.memory_loop, traffic="mixed"),
    }
    compact = {
        OURS: partial(c.ours_mixed, state_dtype=jnp.bfloat16),
        "DeepSpeed": c.deepspeed_mixed,
        "DeepSpeed, all in bf16": partial(c.deepspeed_mixed, bfloat16_state=True),
    }
    packed = {
        OURS: c.ours_packed,
        "DeepSpeed": c.deepspeed_mixed,
        f"{OURS}, without the norm": partial(c.ours_packed, takes_norm=False),
        f"{OURS}, fp32 gradients": partial(c.ours_packed, grad_dtype=jnp.float32),
        LIMIT: partial(c.memory_loop, traffic="packed"),
    }
    # These two are slow, so they get a thirty-second of the parameters, in whole blocks.
    eight_bit = {OURS: c.ours_packed} | {
        name: partial(c.eight_bit, library=name) for name in ("torchao", "bitsandbytes")
    }
    jitted = {
        OURS: partial(c.jitted, optimizer=jaxoffload.cpu_adam(c.RATE)),
        "Optax": partial(c.jitted, optimizer=optax.adam(c.RATE)),
    }
    other = lambda name, rule: {
        OURS: partial(c.ours_by_rule, rule=rule),
        "DeepSpeed": partial(c.deepspeed, name=name),
    }
    return {
        "mixed": on(flat(size), mixed),
        "mixed, bf16 state": on(flat(size), compact),
        "packed": on(flat(size), packed),
        "packed, beside AdamW8bit": on(flat(max(size // 2**19, 16) * 2**12) * 4, eight_bit),
        "fp32": on(flat(size), float32 | {"PyTorch, unfused": partial(c.pytorch, foreach=False)}),
        "fp32, a tenth": on(flat(size // 10), float32),
        "fp32, GPT-2's leaves": on(tree, float32),
        "fp32, jitted": on(flat(size), jitted),
        "fp32 Lion": on(flat(size), other("Lion", rules.Lion(0.9, 0.99))),
        "fp32 Adagrad": on(flat(size), other("Adagrad", rules.Adagrad(0.0, 1e-7))),
        "mixed, in the Trainer": {
            "kernel, one array": Entry(flat(sum(map(math.prod, tree))), c.ours_mixed),
            "Trainer, GPT-2's leaves": Entry(tree, c.trainer_host_phase),
        },
        "mixed, by size": {
            f"Trainer, {count}M": Entry([(1000, 1000)] * count, c.trainer_host_phase)
            for count in (50, 150, 500)
        },
    }


def race(heat: Heat, rounds: int) -> dict[str, tuple[float, float]]:
    """Nanoseconds a parameter, and that over the first contender's.

    The machine's pace drifts, so each time is the first's median times the median ratio to it.
    """
    gc.collect()
    steps = {name: entry.set_up(entry.shapes) for name, entry in heat.items()}
    times = {
        name: [1e9 * s / sum(map(math.prod, heat[name].shapes)) for s in seconds]
        for name, seconds in timing.interleave(steps, rounds).items()
    }
    first = next(iter(times.values()))
    ratios = {name: timing.median_ratio(own, first) for name, own in times.items()}
    return {name: (ratio * statistics.median(first), ratio) for name, ratio in ratios.items()}


def plot(results: dict[str, dict[str, tuple[float, float]]], path: Path) -> None:
    shown = {
        title: heat for title, heat in results.items() if OURS in heat and "tenth" not in title
    }
    figure = Figure(figsize=(8, 9), layout="constrained")
    rows = figure.subplots(
        len(shown), sharex=True, squeeze=False, height_ratios=list(map(len, shown.values()))
    )[:, 0]
    for axes, (title, heat) in zip(rows, shown.items(), strict=True):
        colors = [
            "tab:blue" if OURS in name else "0.8" if name == LIMIT else "0.5" for name in heat
        ]
        bars = axes.barh(list(heat), [1 / time for time, _ in heat.values()], color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.08)
    rows[-1].set_xlabel(f"billions of parameters a second ({timing.hardware()})")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=1 << 27)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", nargs="+", choices=heats(1), metavar="STEP")
    parser.add_argument("--plot", type=Path, default=Path("speed.png"))
    args = parser.parse_args()

    results = {
        title: race(heat, args.rounds)
        for title, heat in heats(args.parameters).items()
        if title in (args.only or [title])
    }
    print(f"\n{timing.hardware()}; {args.parameters:,} parameters; {args.rounds} rounds\n")
    print("| Step | Contender | ns a parameter | Time over the first |\n|---|---|---|---|")
    for title, heat in results.items():
        for row, (name, (time, ratio)) in enumerate(heat.items()):
            print(f"| {'' if row else title} | {name} | {time:.3f} | {ratio:.2f} |")
    if any(OURS in heat for heat in results.values()):
        plot(results, args.plot)


if __name__ == "__main__":
    main()
