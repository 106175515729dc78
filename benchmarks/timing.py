"""Timing on a noisy machine: contenders take turns, and are compared round by round."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from jaxoffload import kernel

SETTLE_SECONDS = 0.03  # OpenMP's threads spin for a while after their work.


class Seconds(float):
    """Returned by a step that times the part of itself that counts."""


def interleave(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each step in each round, after two rounds of warming up."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 2):
        for name, step in steps.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            own = step()
            seconds[name].append(own if isinstance(own, Seconds) else time.perf_counter() - start)
    return {name: times[2:] for name, times in seconds.items()}


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.machine()
    return f"{processor}, {kernel.num_threads()} threads, {kernel.isa()}"
