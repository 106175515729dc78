"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

from dataclasses import dataclass

from jaxoffload._types import LossFn
from jaxoffload.finetune.data.packing import Batch, Rows
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.finetune.harm import is_far_worse
from jaxoffload.finetune.objectives.objective import Objective


@dataclass(frozen=True)
class Supervised(Objective):
    """On conversations, on prompts with completions, or on plain text."""

    encoder = Encoder
    rows = Rows
    sides = 1
    unit = "token"
    has_metrics = False
    watched = ("loss",)
    small_models_rate = 2e-4

    @property
    def loss(self) -> LossFn:
        return self.model.loss

    def weight(self, batch: Batch) -> int:
        return int(batch["weights"].sum())

    def is_harmed(self, before: float, now: float) -> bool:
        return is_far_worse(now, before)
