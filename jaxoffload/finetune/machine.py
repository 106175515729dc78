"""The memory that a job may use, and XLA's settings for it."""

import contextlib
import importlib.util
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

import jax

from jaxoffload import _machine
from jaxoffload.planner.report import FRACTION_SETTING

Result = TypeVar("Result")

FRACTION_SETTINGS = (FRACTION_SETTING, "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX takes only one.


class Machine(NamedTuple):
    """What there is to fill."""

    name: str  # Of a device.
    devices: int
    device_bytes: int | None  # Each GPU's whole memory. None if the CPU computes.
    host_bytes: int | None  # None for no limit.
    fraction: float | None = None  # Of a GPU, if the user's environment holds JAX to that.


def given_fraction() -> float | None:
    return next((float(os.environ[name]) for name in FRACTION_SETTINGS if os.getenv(name)), None)


def host_bytes() -> int:
    """What is free, and what this process has already."""
    return _machine.memory_limit()[0] + _machine.resident_bytes()


def look(host_bytes: int | None, fraction: float | None) -> Machine:
    """At JAX's devices. Call it through `before_jax_starts`."""
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit") if device.platform != "cpu" else None
    return Machine(device.device_kind, jax.local_device_count(), memory, host_bytes, fraction)


def before_jax_starts(function: Callable[..., Result], *args: object) -> Result:
    """Runs `function` with the GPUs in view, and leaves this process free to set XLA's limits.

    XLA reads them once, when JAX first computes or asks for a device. So where there may be a GPU,
    `function` runs in another process, whose limit is the whole card and which allocates nothing.
    """
    is_cpu = jax.config.values["jax_platforms"] == "cpu"
    if is_cpu or importlib.util.find_spec("jax_plugins") is None:
        return function(*args)
    looking = dict.fromkeys([*FRACTION_SETTINGS, "XLA_PYTHON_CLIENT_ALLOCATOR"])
    looking |= {FRACTION_SETTING: "1.0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with environment(looking), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets these variables for a while. None removes one."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
