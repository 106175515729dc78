"""How well a streamed step overlaps, on a simulated card whose work takes its modelled time.

Run it as `python -m simulator -m benchmarks.timed_card`. The model is a Llama of 1B parameters, or
a mixture of experts of that size. The host's update and the disk are this machine's own.
Each part is also timed or counted alone.
"""

import argparse
import contextlib
import functools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxoffload
import simulator
from benchmarks.gpu.llama import random_params
from benchmarks.shapes import SHAPES
from benchmarks.step_cost import batch_of, routed_at_random
from jaxoffload import llm
from jaxoffload.engine import memory
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.finetune.sizing import estimate
from jaxoffload.llm.network import trials
from jaxoffload.state.stores import Tier, total_bytes

LINK_RATE, COPY_RATE = 25e9, 450e9  # As the simulated card has them.
OPTIONS: dict[str, Any] = {"transfer": "direct", "stream_params": True, "state_dtype": "int8"}
LLAMA = SHAPES["llama-8b"] | {"num_hidden_layers": 16, "vocab_size": 8192}
LLAMA |= {"hidden_size": 2048, "intermediate_size": 8192}
COUNTS = ("seconds_products", "seconds_kernels", "bytes_within", "bytes_up", "bytes_down")


EXPERTS = SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 24, "vocab_size": 8192}
EXPERTS |= {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_experts": 32,
    "moe_intermediate_size": 384,
}
# The model, and what lies on the disk.
CASES = {
    "Llama in RAM": (LLAMA, ()),
    "Llama, its weights on the disk": (LLAMA, (Tier.WEIGHTS,)),
    "Experts, all on the disk": (EXPERTS, tuple(Tier)),
}


def room(on_disk: tuple[Tier, ...], blueprint: Blueprint, _: int) -> dict[Tier, int]:
    return {
        tier: 0 if tier in on_disk else total_bytes(x) for tier, x in blueprint.spillable.items()
    }


def large_leaves(params: Any) -> Any:
    """The card does copy a small gradient, which is garbage without its arithmetic."""
    size = lambda leaf: math.prod(leaf.shape[1:] if len(leaf.shape) > 2 else leaf.shape)
    return jax.tree.map(lambda leaf: size(leaf) >= 1 << 20, params)


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(trainer: jaxoffload.Trainer, batch: Any, percent: int, steps: int) -> dict[str, float]:
    """The median seconds of a step, the modelled ones of the card and the link, and its reads."""
    seconds = []
    with simulator.setting("time_percent", percent):
        trainer.step(batch)
        before = bytes_read()
        with simulator.counting(*COUNTS) as counted:
            for _ in range(steps):
                began = time.perf_counter()
                trainer.step(batch)
                seconds.append(time.perf_counter() - began)
    card = counted["seconds_products"] + counted["seconds_kernels"]
    card += counted["bytes_within"] / COPY_RATE
    link = max(counted["bytes_up"], counted["bytes_down"]) / LINK_RATE
    scale = percent / 100 / steps
    times = {"step": statistics.median(seconds), "card": card * scale, "link": link * scale}
    return times | {"read": (bytes_read() - before) / steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--percent", type=int, default=400, help="of the modelled time")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    batch = batch_of(8, 4096, 700)

    print("| Model | Step | Card | Link | Host and disk | Step over the longest | Bytes read |")
    print("|---" * 7 + "|")
    for name, (document, on_disk) in CASES.items():
        model = llm.describe(document)
        model = model.with_implementations(
            trials.assume(model.config, np.dtype("bfloat16"), "fused")
        )
        with routed_at_random(), contextlib.ExitStack() as stack:
            options: dict[str, Any] = OPTIONS | {"trainable": large_leaves}
            if on_disk:
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir="."))
                options |= {"state_dir": folder, "host_memory": "64GiB"}
                stack.enter_context(
                    mock.patch.object(memory, "room", functools.partial(room, on_disk))
                )
            trainer = jaxoffload.Trainer(
                model.loss, random_params(model), jaxoffload.cpu_adam(), **options
            )
            stack.enter_context(trainer)
            stack.enter_context(simulator.setting("skips", True))
            # With a card that takes next to no time.
            alone = measure(trainer, batch, 1, args.steps)["step"]
            step, card, link, read = measure(trainer, batch, args.percent, args.steps).values()
            if trainer.skipped_updates:
                raise RuntimeError("an update was skipped, so the host has done too little")
        del trainer
        times = " | ".join(f"{x:.2f} s" for x in (step, card, link, alone))
        ratio, each = step / max(card, link, alone), read / estimate.parameters(model)
        print(f"| {name} | {times} | {ratio:.2f} | {each:.1f} |", flush=True)


if __name__ == "__main__":
    main()
