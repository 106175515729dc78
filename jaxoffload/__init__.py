"""ZeRO-Offload for JAX and Flax."""

import importlib
import pkgutil
from types import ModuleType

# In a checkout, this folder hides the installed package, which has the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxoffload import kernel
from jaxoffload._cluster import PeerError
from jaxoffload.checkpoint.params import read_params
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.engine.results import StepResult
from jaxoffload.fit.planning import plan
from jaxoffload.fit.report import Plan
from jaxoffload.spec.options import Delay
from jaxoffload.trainer import Trainer
from jaxoffload.transform.aliases import (
    cpu_adagrad,
    cpu_adam,
    cpu_adamw,
    cpu_lion,
    scale_by_cpu_adam,
)
from jaxoffload.transform.placement import to_host

__all__ = [
    "CheckpointError",
    "Delay",
    "PeerError",
    "Plan",
    "StepResult",
    "Trainer",
    "cpu_adagrad",
    "cpu_adam",
    "cpu_adamw",
    "cpu_lion",
    "kernel",
    "plan",
    "read_params",
    "scale_by_cpu_adam",
    "to_host",
]


def __getattr__(name: str) -> ModuleType:
    """`jaxoffload.llm` is imported on first use, since it needs an extra."""
    if name != "llm":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("jaxoffload.llm")
