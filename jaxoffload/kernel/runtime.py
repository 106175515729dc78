"""The extension's instruction set and threads, set at import, and its handlers for XLA."""

import os

from jaxoffload import _host, _native

MAX_THREADS = 4096

# They return the capsules that XLA's FFI registers. The headers in cpp/ffi describe the calls.
cpu_handler, cuda_handler = _native.cpu_handler, _native.cuda_handler
transfer_handlers = _native.transfer_handlers


def isa() -> str:
    """The instruction set in use: "avx512", "avx2", "neon" or "scalar"."""
    return _native.isa()


def num_threads() -> int:
    """How many threads a large call from this thread uses."""
    return _native.num_threads()


def _configure() -> None:
    if name := os.environ.get("JAXOFFLOAD_ISA"):
        if name not in (supported := _native.supported_isas()):
            raise ValueError(f"JAXOFFLOAD_ISA={name!r}: this processor runs {', '.join(supported)}")
        _native.select_isa(name)

    if threads := os.environ.get("JAXOFFLOAD_NUM_THREADS"):
        if not (threads.isdecimal() and 1 <= int(threads) <= MAX_THREADS):
            raise ValueError(
                f"JAXOFFLOAD_NUM_THREADS={threads!r}: expected a number from 1 to {MAX_THREADS}"
            )
        _native.limit_threads(int(threads), exact=True)
    else:
        _native.limit_threads(_host.cpu_quota() or MAX_THREADS, exact=False)


_configure()
