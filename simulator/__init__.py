"""A simulated RTX 4090, on which JAX's real CUDA plugin runs. See docs/development.md.

This module reads and sets the card of a process that `python -m simulator` has started.
"""

import contextlib
import ctypes
from collections.abc import Iterator

_process = ctypes.CDLL(None)


def is_present() -> bool:
    return hasattr(_process, "simulator_count")


def count(name: str) -> float:
    """One of the counters in card/meter.h, over all cards."""
    _process.simulator_count.restype = ctypes.c_double
    return _process.simulator_count(name.encode())


@contextlib.contextmanager
def counting(*names: str) -> Iterator[dict[str, float]]:
    """By the end, the dict has what each counter has grown by."""
    before, growth = {name: count(name) for name in names}, dict[str, float]()
    yield growth
    growth.update({name: count(name) - before[name] for name in names})


@contextlib.contextmanager
def setting(name: str, value: int) -> Iterator[None]:
    """Changes one of the settings in card/settings.h for a while."""
    _process.simulator_set.restype = ctypes.c_int64
    before = _process.simulator_set(name.encode(), ctypes.c_int64(value))
    try:
        yield
    finally:
        _process.simulator_set(name.encode(), ctypes.c_int64(before))


def take_profile() -> dict[str, tuple[int, float]]:
    """The launches and the modelled seconds of each kernel and product since the last call."""
    _process.simulator_take_profile.restype = ctypes.c_char_p
    lines = (line.split(" ", 2) for line in _process.simulator_take_profile().decode().splitlines())
    return {name: (int(launches), float(seconds)) for launches, seconds, name in lines}
