"""The registers and the spills that the real `ptxas` gives our kernels, for each kind of card.

It needs the `plan` extra, and no GPU.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

from jaxoffload._compat import ptx
from jaxoffload.llm.network import delta_net, ragged
from jaxoffload.llm.triton_kernels import flash, rms
from simulator.__main__ import find_toolkit

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_120")


def launched(fn: Callable[..., jax.Array], *operands: jax.ShapeDtypeStruct) -> list[ptx.Kernel]:
    """In its forward and its backward."""
    with mock.patch.object(ptx, "launch", wraps=ptx.launch) as launch:
        total = lambda *x: fn(*x).astype(jnp.float32).sum()
        jax.eval_shape(jax.grad(total, (0, 1)), *operands)
    return list(dict.fromkeys(call.args[0] for call in launch.call_args_list))


def kernels(widths: list[int]) -> Iterator[tuple[int, ptx.Kernel]]:
    array = lambda *shape, dtype=jnp.bfloat16: jax.ShapeDtypeStruct((1, 4096, *shape), dtype)
    first = array(dtype=jnp.int32)
    for width in widths:
        key = array(8, width)
        for kernel in launched(flash.attend, array(32, width), key, key, first):
            yield width, kernel
    for kernel in launched(
        lambda x, scale: rms.normalize(x, scale, 1e-6),
        array(4096),
        jax.ShapeDtypeStruct((4096,), jnp.float32),
    ):
        yield 4096, kernel
    if 128 in widths:
        operands = (32768, 2048), (128, 1536, 2048)
        rows, matrices = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in operands)
        bounds = jax.ShapeDtypeStruct((129,), jnp.int32)
        for kernel in launched(ragged.IMPLEMENTATIONS["fused"], rows, matrices, bounds):
            yield 2048, kernel
        key, rate = array(16, 128), array(32, dtype=jnp.float32)
        for kernel in launched(
            delta_net.IMPLEMENTATIONS["fused"], key, key, array(32, 128), rate, rate, first
        ):
            yield 128, kernel


def assemble(kernel: ptx.Kernel, architecture: str) -> tuple[int, int]:
    """The registers of a thread, and the bytes that it spills."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.ptx)
        command = [f"{find_toolkit()}/bin/ptxas", "-v", f"-arch={architecture}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spills = (
        re.findall(rf"(\d+) {x}", log)[0] for x in ("registers", "bytes spill stores")
    )
    return int(registers), int(spills)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=list(flash.BLOCKS[flash.FORWARD]))
    parser.add_argument("--architectures", nargs="+", default=ARCHITECTURES)
    args = parser.parse_args()
    print(f"| Kernel | Features | Shared KiB | {' | '.join(args.architectures)} |")
    print("|---" * (3 + len(args.architectures)) + "|")
    for width, kernel in kernels(args.widths):
        found = (assemble(kernel, architecture) for architecture in args.architectures)
        cells = " | ".join(f"{registers}, {spills}" for registers, spills in found)
        print(
            f"| `{kernel.name}` | {width} | {kernel.shared_bytes / 1024:.0f} | {cells} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
