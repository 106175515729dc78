"""The whole ZeRO-Offload schedule."""

from jaxoffload.trainer.options import Delay
from jaxoffload.trainer.results import StepResult
from jaxoffload.trainer.trainer import Trainer

__all__ = ["Delay", "StepResult", "Trainer"]
