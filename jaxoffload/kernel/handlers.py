"""The capsules that XLA's FFI registers. cpp/ffi/handlers.h describes the calls."""

from jaxoffload._native import cpu_handler, cuda_handler

__all__ = ["cpu_handler", "cuda_handler"]
