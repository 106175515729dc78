"""SIMD optimizer steps on NumPy arrays. This layer knows nothing of JAX and remembers nothing."""

from jaxoffload.kernel._steps import adam_step, squared_norm
from jaxoffload.kernel.pages import zeros
from jaxoffload.kernel.runtime import isa, num_threads

__all__ = ["adam_step", "isa", "num_threads", "squared_norm", "zeros"]
