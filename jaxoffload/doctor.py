"""Says what this machine offers, which route each layer will take, and whether those work."""

import importlib.metadata
import platform
import shutil
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxoffload import _host, kernel
from jaxoffload._host import format_bytes
from jaxoffload.engine import assembly, direct_check, pool
from jaxoffload.ffi import lowering
from jaxoffload.fit import compiler
from jaxoffload.state.block_file import BlockFile, aligned_bytes
from jaxoffload.trainer import Trainer
from jaxoffload.transform.aliases import cpu_adam
from jaxoffload.transform.placement import default_device, offloads

PACKAGES = ("jaxoffload", "jax", "jaxlib", "optax", "numpy")
ELEMENTS = 1 << 25  # Well beyond the caches.


def examine(state_dir: Path | None = None) -> bool:
    """Prints a line for each finding, and returns whether all went well."""
    findings: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "Devices": _devices,
        "Kernel": lambda: f"{kernel.isa()} on {kernel.num_threads()} threads",
        "Host memory": _host_memory,
        "Device memory": _device_memory,
        "Host bandwidth": _host_bandwidth,
        "Link bandwidth": _link_bandwidth,
        "Route of cpu_adam": _drop_in_route,
        "Route of Trainer": _trainer_route,
        "Route of plan": lambda: compiler.missing() or "the XLA:GPU compiler",
        "Self-test, cpu_adam": lambda: _matches_optax(_drop_in_step()),
        "Self-test, pinned": lambda: _matches_optax(_trainer("pinned").params),
        "Self-test, direct": lambda: _direct_self_test(state_dir),
        "Self-test, callback": lambda: _matches_optax(_trainer("callback").params),
        "state_dtype=int8": lambda: _matches_optax(_trainer("pinned", state_dtype="int8").params),
        "state_dir": lambda: _disk(state_dir) if state_dir else "name one with --state-dir",
    }
    is_well = True
    for name, find in findings.items():
        try:
            finding = find()
        except Exception as error:  # One failure must not hide the other findings.
            finding, is_well = f"FAILED: {type(error).__name__}: {error}", False
        print(f"{name:<21}{finding}", flush=True)
    return is_well


def _versions() -> str:
    packages = [f"{name} {importlib.metadata.version(name)}" for name in PACKAGES]
    return ", ".join([*packages, f"Python {platform.python_version()}"])


def _devices() -> str:
    return f"{jax.local_device_count()} x {default_device().device_kind}"


def _host_memory() -> str:
    available, limit = _host.memory_limit()
    return (
        f"{format_bytes(available)} free, by {limit}; "
        f"JAX pins up to {format_bytes(pool.limit())} for each GPU ({pool.SETTING})"
    )


def _device_memory() -> str:
    limit = (default_device().memory_stats() or {}).get("bytes_limit")
    return f"JAX may take {format_bytes(limit)}" if limit else "the host's"


def _rate(size: int, action: Callable[[], Any]) -> str:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(action())
        seconds.append(time.perf_counter() - start)
    return f"{size / min(seconds) / 1e9:.1f} GB/s"


def _host_bandwidth() -> str:
    params, grads, mu, nu = (kernel.zeros(ELEMENTS) for _ in range(4))
    grads.fill(1)
    step = lambda: kernel.adam_step(params, grads, mu, nu, step=1, learning_rate=1e-3)
    return f"{_rate(7 * params.nbytes, step)} through the Adam kernel"  # Four reads, three writes.


def _disk(directory: Path) -> str:
    _matches_optax(_trainer("pinned", state_dir=directory).params)
    file, blocks = BlockFile(directory), aligned_bytes(2 * ELEMENTS)
    free = shutil.disk_usage(directory).free
    file.reserve(0, blocks.size)
    written, read = (_rate(blocks.size, partial(io, blocks, 0)) for io in (file.write, file.read))
    kind = _host.file_system(directory)
    return f"passed; {format_bytes(free)} free on {kind}; reads {read}, writes {written}"


def _link_bandwidth() -> str:
    if default_device().platform == "cpu":
        return "no link: the device is the CPU"
    on_device = jax.device_put(np.ones(ELEMENTS, np.float32), default_device())
    send = lambda: jax.device_put(on_device, on_device.sharding.with_memory_kind("pinned_host"))
    on_host = send()
    up = _rate(on_device.nbytes, lambda: jax.device_put(on_host, on_device.sharding))
    return f"{_rate(on_device.nbytes, send)} down, {up} up"


def _drop_in_route() -> str:
    device = default_device()
    is_cuda = "cuda" in device.client.platform_version
    obstacle = lowering.obstacle("cuda" if is_cuda else device.platform)
    where = "pinned host memory" if offloads() else "ordinary arrays"
    return f"moments in {where}; " + (f"plain JAX, as {obstacle}" if obstacle else "the C++ kernel")


def _trainer_route() -> str:
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = _trainer("pinned")
    reasons = [str(warning.message) for warning in caught if "jaxoffload" in str(warning.message)]
    return "; ".join([f"transfer={trainer.transfer!r}, {trainer.update_path} update", *reasons])


WEIGHTS = np.linspace(-1, 2, 7 * 111, dtype=np.float32).reshape(7, 111)


def _loss(weights: Any) -> jax.Array:
    return ((weights + 2) ** 2).sum()


def _step_with(optimizer: optax.GradientTransformation) -> Any:
    updates, _ = jax.jit(optimizer.update)(jax.grad(_loss)(WEIGHTS), optimizer.init(WEIGHTS))
    return optax.apply_updates(WEIGHTS, updates)


def _drop_in_step() -> Any:
    return _step_with(cpu_adam(0.1, eps=1.0))


def _trainer(transfer: str, **options: Any) -> Trainer:
    # With a large eps, the first step depends on the gradient's size and not only on its sign.
    optimizer = cpu_adam(0.1, eps=1.0)
    options |= {"compute_dtype": "float32", "transfer": transfer}
    with Trainer(_loss, WEIGHTS, optimizer, **options) as trainer:
        trainer.step()
    return trainer


def _direct_self_test(state_dir: Path | None) -> str:
    # A Trainer would only warn, and take another route.
    direct_check.self_test(default_device(), assembly.build, state_dir)
    return _matches_optax(_trainer("direct", stream_params=True).params)


def _matches_optax(weights: Any) -> str:
    if not (error := np.abs(weights - _step_with(optax.adam(0.1, eps=1.0))).max()) < 1e-5:
        raise RuntimeError(f"the weights differ from Optax's by {error:.2g}")
    return "passed"
