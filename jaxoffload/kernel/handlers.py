"""The capsules that XLA's FFI registers. The headers in cpp/ffi describe the calls."""

from jaxoffload._native import cpu_handler, cuda_handler, transfer_handlers

__all__ = ["cpu_handler", "cuda_handler", "transfer_handlers"]
