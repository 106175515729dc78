"""ZeRO-Offload for JAX and Flax."""

from jaxoffload import kernel
from jaxoffload.transform import cpu_adam, cpu_adamw, scale_by_cpu_adam, to_host

__all__ = ["cpu_adam", "cpu_adamw", "kernel", "scale_by_cpu_adam", "to_host"]
