"""The kernel as a JAX operation, for use inside anyone's jit."""

from jaxoffload.ffi.primitive import advance_moments

__all__ = ["advance_moments"]
