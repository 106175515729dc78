"""What forward and backward of a real model's shapes ask of the card, and which kernels cost most.

Run it on the simulated card: `python -m simulator -m benchmarks.step_cost llama-8b`. It counts two
periods of layers and three, and extends the difference to the whole depth. No transfer is counted.
The counts are simulated, and the seconds are modelled for an RTX 4090.
"""

import argparse
import re
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import simulator
from benchmarks.shapes import PERIODS, SHAPES
from jaxoffload import llm
from jaxoffload._compat.xla_gpu import jit_for
from jaxoffload.llm.network import routing
from jaxoffload.llm.network.layer import Implementations

WAIT_SECONDS = 15e-6  # The card idles while the host learns a loop's condition and launches again.
COUNTS = ("kernels", "products", "stream_waits", "seconds_products", "seconds_kernels")


class Cost(NamedTuple):
    """Of one step."""

    counts: Counter[str]
    seconds_by_kernel: Counter[str]

    @property
    def launches(self) -> int:
        return round(self.counts["kernels"] + self.counts["products"])

    @property
    def seconds(self) -> float:
        waiting = WAIT_SECONDS * self.counts["stream_waits"]
        return self.counts["seconds_products"] + self.counts["seconds_kernels"] + waiting


def batch_of(rows: int, length: int, example: int) -> dict[str, np.ndarray]:
    index = np.tile(np.arange(length, dtype=np.int32), (rows, 1))
    batch = {"tokens": index, "targets": index, "weights": np.ones(index.shape, np.float32)}
    return batch | {"positions": index % example, "segments": index // example + 1}


def measure(document: dict[str, Any], attention: str, batch: dict[str, np.ndarray]) -> Cost:
    others = "fused" if attention == "fused" else "plain"
    model = llm.describe(document).with_implementations(Implementations(attention, *[others] * 3))
    shapes = model.shapes(jnp.bfloat16)
    with routed_at_random():
        step = jit_for("gpu")(jax.value_and_grad(model.loss)).lower(shapes, batch).compile()
    with simulator.setting("skips", True):
        params = jax.block_until_ready(jax.tree.map(jnp.zeros_like, shapes))
        simulator.take_profile()
        with simulator.counting(*COUNTS) as counts:
            jax.block_until_ready(step(params, batch))
    labels, seconds = _labels(step.as_text() or ""), Counter[str]()
    for name, (_, time) in simulator.take_profile().items():
        seconds[labels.get(name, name)] += time  # type: ignore[assignment]
    return Cost(Counter(counts), seconds)


def routed_at_random() -> AbstractContextManager[object]:
    """With the arithmetic skipped, no router chooses. Some experts get ten times another's rows."""
    sort = routing.sort

    def sort_at_random(choices: jax.Array, experts: int) -> tuple[routing.Sorting, jax.Array]:
        rng = np.random.default_rng(0)
        loads = rng.multinomial(choices.size, rng.dirichlet([4] * experts))
        return sort(choices, experts)[0], jnp.asarray(np.cumsum([0, *loads]), jnp.int32)

    return mock.patch.object(routing, "sort", sort_at_random)


def _labels(hlo: str) -> dict[str, str]:
    """XLA numbers its kernels anew in each program, but their kinds and results stay."""
    labels = {}
    for name, results in re.findall(r"%(\S+) = (.*?) fusion\(", hlo):
        kind = re.sub(r"[._]?\d+$", "", name)
        labels[re.sub(r"\W", "_", name)] = f"{kind} {re.sub(r'{.*?}|/[*].*?[*]/', '', results)}"
    return labels


def extended(name: str, attention: str, batch: dict[str, np.ndarray]) -> Cost:
    document, period = SHAPES[name], PERIODS.get(name, 2)
    two, three = (
        measure(document | {"num_hidden_layers": n * period}, attention, batch) for n in (2, 3)
    )
    more = document["num_hidden_layers"] // period - 2
    line = lambda a, b: Counter({key: a[key] + more * (b[key] - a[key]) for key in {*a, *b}})
    return Cost(*map(line, two, three))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--example", type=int, default=700, help="tokens in each")
    parser.add_argument("--attention", choices=["fused", "blockwise"], default="fused")
    parser.add_argument("--kernels", type=int, default=15, help="how many to name")
    args = parser.parse_args()
    batch = batch_of(8, 4096, args.example)
    with simulator.setting("total_bytes", 200 << 30):  # The weights are resident.
        cost = extended(args.model, args.attention, batch)
    for name, seconds in cost.seconds_by_kernel.most_common(args.kernels):
        print(f"{seconds:7.3f} s  {name[:110]}")
    print(
        f"{cost.launches:,} launches, {cost.counts['stream_waits']:,.0f} waits of the host, "
        f"{cost.counts['seconds_products']:.2f} s of products and "
        f"{cost.counts['seconds_kernels']:.2f} s "
        f"of other kernels: {batch['tokens'].size / cost.seconds:,.0f} tokens a second"
    )


if __name__ == "__main__":
    main()
