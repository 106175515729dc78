"""ZeRO-Offload for JAX and Flax."""

from jaxoffload import kernel
from jaxoffload._cluster import PeerError
from jaxoffload.checkpoint import CheckpointError
from jaxoffload.trainer import Delay, StepResult, Trainer
from jaxoffload.transform import cpu_adam, cpu_adamw, scale_by_cpu_adam, to_host

__all__ = [
    "CheckpointError",
    "Delay",
    "PeerError",
    "StepResult",
    "Trainer",
    "cpu_adam",
    "cpu_adamw",
    "kernel",
    "scale_by_cpu_adam",
    "to_host",
]
