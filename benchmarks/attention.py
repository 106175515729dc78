"""Blockwise attention against `jax.nn.dot_product_attention`, forward and backward."""

import argparse
import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from jaxoffload.llm.network import attention, blockwise


def both_passes(attend: Callable[..., jax.Array]) -> Callable[..., object]:
    run = jax.jit(lambda x, first: jax.vjp(lambda *x: attend(*x, first), *x)[1](x[0]))
    return lambda x, first: jax.block_until_ready(run(x, first))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {
        "rows": 2,
        "length": 4096,
        "heads": 2,
        "features": 256,
        "rounds": 5,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    shape = (3, args.rows, args.length, args.heads, args.features)
    operands = list(jnp.asarray(np.random.default_rng(0).standard_normal(shape), dtype))
    index = np.tile(np.arange(args.length, dtype=np.int32), (args.rows, 1))
    short = index - index % 200
    cases = {
        "One example": 0 * index,
        "A window of 1,024": np.maximum(index - 1023, 0),
        "Examples of 200": short,
        "One row with one example, the rest of 200": short * (np.arange(args.rows) > 0)[:, None],
    }
    theirs = both_passes(functools.partial(attention.masked, implementation="xla"))
    contenders = {"ours": both_passes(blockwise.attend), "theirs": theirs}

    print(f"{jax.devices()[0].device_kind}; {timing.hardware()}")
    print("| Rows | Blocks computed | Time | JAX's time over ours |\n|---|---|---|---|")
    for name, first in cases.items():
        steps = {key: functools.partial(run, operands, first) for key, run in contenders.items()}
        seconds = timing.interleave(steps, args.rounds)
        ratio = timing.median_ratio(seconds["theirs"], seconds["ours"])
        spans = (index // blockwise.BLOCK - first // blockwise.BLOCK + 1)[:, :: blockwise.BLOCK]
        blocks = f"{spans.sum()} of {spans.size * spans.shape[1]}"
        milliseconds = 1e3 * statistics.median(seconds["ours"])
        print(f"| {name} | {blocks} | {milliseconds:,.0f} ms | {ratio:.1f} |")


if __name__ == "__main__":
    main()
