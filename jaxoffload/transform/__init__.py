"""Optax transformations whose moments live on the host."""

from jaxoffload.transform.aliases import (
    cpu_adagrad,
    cpu_adam,
    cpu_adamw,
    cpu_lion,
    scale_by_cpu_adam,
)
from jaxoffload.transform.placement import to_host

__all__ = ["cpu_adagrad", "cpu_adam", "cpu_adamw", "cpu_lion", "scale_by_cpu_adam", "to_host"]
