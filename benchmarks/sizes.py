"""The ZeRO-Offload paper's models under the XLA:GPU compiler. It needs no GPU."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gpt
import jaxoffload
from jaxoffload.fit import compiler

ROWS, GIB = 4, 2**30
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{size: (size, {}) for size in ("1b", "2b", "4b", "8b", "10b", "13b")},
    **{f"{size}, streamed": (size, {"stream_params": True}) for size in ("13b", "70b")},
    **{f"10b on {n} GPUs": ("10b", {"mesh": {"data": n}}) for n in (2, 8, 32, 128)},
    "70b on 2 x 8 GPUs": ("70b", {"mesh": {"data": 2, "model": 8}}),
}


def batch(replicas: int = 1) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((ROWS * replicas, 1025), jnp.int32)


def plan(preset: str, options: dict[str, Any]) -> jaxoffload.Plan:
    model, mesh = gpt.GPT(gpt.PRESETS[preset]), options.get("mesh", {})
    if "model" in mesh:
        options = options | {"param_specs": gpt.tensor_parallel(model.shapes())}
    options = options | {"clip_norm": 1.0, "delay": jaxoffload.Delay(), "quiet": True}
    rows = batch(mesh.get("data", 1))
    return jaxoffload.plan(model.loss, model.shapes(), jaxoffload.cpu_adamw(), rows, **options)


def print_partitions(preset: str, offloaded: jaxoffload.Plan) -> None:
    model, count = gpt.GPT(gpt.PRESETS[preset]), offloaded.parameters
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    master = model.shapes()
    narrow = jax.eval_shape(lambda tree: optax.tree.cast(tree, jnp.bfloat16), master)

    def all_on_device(state: Any, rows: jax.Array) -> Any:
        narrow, master, opt_state = state
        grads = optax.tree.cast(jax.grad(model.loss)(narrow, rows), jnp.float32)
        updates, opt_state = optimizer.update(grads, opt_state, master)
        master = optax.apply_updates(master, updates)
        return optax.tree.cast(master, jnp.bfloat16), master, opt_state

    state = narrow, master, jax.eval_shape(optimizer.init, master)
    compiled = lambda fn, first: compiler.compile_for_gpu(fn.trace(first, batch())).device_bytes
    partitions = [
        ("GPU | GPU | 16", compiled(jax.jit(all_on_device, donate_argnums=0), state)),
        ("GPU | CPU | 4", compiled(jax.jit(jax.grad(model.loss)), narrow)),
        ("CPU | CPU | 2", offloaded.device_bytes),
    ]
    print(f"| Gradients | Update | The paper | Here | GiB at {preset} |\n|---|---|---|---|---|")
    for name, size in partitions:
        print(f"| {name} | {size / count:.1f} | {size / GIB:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    with ProcessPoolExecutor(parser.parse_args().processes, get_context("spawn")) as pool:
        plans = dict(zip(CASES, pool.map(plan, *zip(*CASES.values(), strict=True)), strict=True))

    print(f"jax {jax.__version__}; {ROWS} rows of 1,024 tokens for each replica; GiB\n")
    print("| Model | Parameters | Each GPU | Down each link | Host, in all | Of which pinned |")
    print("|---|---|---|---|---|---|")
    for name, p in plans.items():
        sizes = p.device_bytes, p.bytes_down, p.host_bytes, p.pinned_bytes
        cells = " | ".join(f"{size / GIB:,.{1 + (size < GIB)}f}" for size in sizes)
        print(f"| {name} | {p.parameters / 1e9:.1f}B | {cells} |")
    print()
    print_partitions("13b", plans["13b"])


if __name__ == "__main__":
    main()
