"""The memory that a job may use, and XLA's settings for it."""

import contextlib
import ctypes
import importlib.util
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

import jax

from jaxoffload import _host
from jaxoffload._errors import InputError
from jaxoffload.engine import memory
from jaxoffload.fit.gpus import FRACTION_SETTING, GpuMemory

Result = TypeVar("Result")

FRACTION_SETTINGS = (FRACTION_SETTING, "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX takes only one.
# What a process grows by between the choice and its Trainer: JAX starts and compiles, and the
# model's list of tensors is read.
STARTING_BYTES, LOADING_BYTES = 256 << 20, 64 << 20


class Machine(NamedTuple):
    """What there is to fill."""

    name: str  # Of a device.
    devices: int
    gpu_memory: GpuMemory | None  # Of the fullest GPU. None if the CPU computes.
    host_bytes: int | None  # None for no limit.
    process_bytes: int = 0  # What the process that trains takes of that by itself.


def given_fraction() -> float | None:
    for name in filter(os.getenv, FRACTION_SETTINGS):
        with contextlib.suppress(ValueError):
            if (fraction := float(os.environ[name])) > 0:
                return fraction
        raise InputError(f"{name} must be a positive number, not {os.environ[name]!r}")
    return None


def host_bytes() -> int:
    """What is free, and what this process has already."""
    return _host.memory_limit()[0] + _host.resident_bytes()


def process_bytes(has_compiled: bool = False) -> int:
    """What a Trainer will count for this process, at most."""
    _host.return_freed_memory()
    growth = LOADING_BYTES if has_compiled else LOADING_BYTES + STARTING_BYTES
    return memory.process_bytes() + growth


def look(host_bytes: int | None, fraction: float | None) -> Machine:
    """At JAX's devices. Call it through `before_jax_starts`."""
    devices, card = jax.local_devices(), None
    if devices[0].platform != "cpu":
        free, total = min(_free_and_total(device.local_hardware_id) for device in devices)
        card = GpuMemory(total, free, fraction)
    return Machine(devices[0].device_kind, len(devices), card, host_bytes)


def _free_and_total(ordinal: int) -> tuple[int, int]:
    """From CUDA's driver. JAX knows only the total, whatever other programs hold of it."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise InputError(f"cannot read GPU {ordinal}'s memory: {name} failed with {status}")

    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuDeviceGet", ctypes.pointer(device), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)  # The one that JAX uses.
    call("cuCtxPushCurrent_v2", context)
    call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
    call("cuCtxPopCurrent_v2", ctypes.pointer(context))
    return free.value, total.value


def before_jax_starts(function: Callable[..., Result], *args: object) -> Result:
    """Runs `function` with the GPUs in view, and leaves this process free to set XLA's limits.

    XLA reads them once, when JAX first computes or asks for a device. So where there may be a GPU,
    `function` runs in another process, whose pool starts empty.
    """
    is_cpu = jax.config.values["jax_platforms"] == "cpu"
    if is_cpu or importlib.util.find_spec("jax_plugins") is None:
        return function(*args)
    looking = dict.fromkeys([*FRACTION_SETTINGS, "XLA_PYTHON_CLIENT_ALLOCATOR"])
    looking |= {FRACTION_SETTING: "1.0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    spawn = multiprocessing.get_context("spawn")
    with environment(looking), ProcessPoolExecutor(1, spawn, _end_with_parent) as child:
        return child.submit(function, *args).result()


def _end_with_parent() -> None:
    """A compilation cannot be interrupted, and an orphan would keep its hold on the GPU."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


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
