"""Compiles for a GPU that is absent, in a process of its own, since some failures abort."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jaxoffload._compat import internals, xla_gpu
from jaxoffload.ffi import calls
from jaxoffload.fit.gpus import GPUS, Gpu

PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")


class Compiled(NamedTuple):
    """Bytes on each GPU, and in pinned memory on its behalf."""

    device_bytes: int
    scratch_bytes: int  # The part of that which is neither an operand nor a result.
    pinned_bytes: int
    pinned_result_bytes: int
    pinned_scratch_bytes: int
    hlo: str  # Scheduled. Buffers in host memory carry S(5).


def missing() -> str | None:
    """What to install, if the compiler is not there."""
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    version = installed["jaxlib"]
    if any(installed.get(plugin) == version for plugin in PLUGINS):
        return None
    return (
        "jaxoffload.plan needs the XLA:GPU compiler in the same version as jaxlib. On Linux, "
        f'install the "plan" extra, or: pip install {PLUGINS[0]}=={version} nvidia-cuda-nvcc'
    )


def compile_for_gpu(traced: Any, gpu: Gpu = GPUS["h100"], devices: int = 1) -> Compiled:
    """`traced` is the result of `jax.jit(...).trace(...)`."""
    if problem := missing():
        raise ImportError(problem)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir("stablehlo")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module").write_bytes(mlir.module_to_bytecode(module))
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m._child()"]
        child = subprocess.run(
            [*command, folder, gpu.target_config(), str(devices)],
            env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode:
            lines = [line for line in child.stderr.splitlines() if not line.startswith(" ")]
            raise RuntimeError("the GPU compiler failed:\n" + "\n".join(lines[-6:]))
        return Compiled(*json.loads(Path(folder, "result").read_text()))


def compile_here(module: Any, config: str, devices: int) -> Compiled:
    from jax.experimental import topologies

    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{devices}"
    )
    executable = internals.compile_module(module, topology.devices, xla_gpu.COMPILER_OPTIONS)
    return _read(executable.get_compiled_memory_stats(), executable.hlo_modules()[0].to_string())


def compile_attached(traced: Any) -> Compiled:
    """For the devices that `traced` names, as a call of it would. Nothing runs."""
    calls.register_transfers(is_cuda=jax.default_backend() != "cpu")
    executable = traced.lower().compile()
    return _read(executable.memory_analysis(), executable.as_text())


def _read(stats: Any, hlo: str) -> Compiled:
    def total(prefix: str) -> int:
        size = lambda part: getattr(stats, f"{prefix}{part}_size_in_bytes")
        return size("argument") + size("output") + size("temp") - size("alias")

    return Compiled(
        device_bytes=total(""),
        scratch_bytes=stats.temp_size_in_bytes,
        pinned_bytes=total("host_"),
        pinned_result_bytes=stats.host_output_size_in_bytes,
        pinned_scratch_bytes=stats.host_temp_size_in_bytes,
        hlo=hlo,
    )


def _child() -> None:
    folder, config, devices = sys.argv[1:]
    jax.devices()  # Discovers the plugin.
    calls.register_for_cuda()
    calls.register_transfers(is_cuda=True)
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(Path(folder, "module").read_bytes())
        Path(folder, "result").write_text(json.dumps(compile_here(module, config, int(devices))))
