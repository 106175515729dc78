"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxoffload._types import PyTree
from jaxoffload.finetune.data.packing import Batch, Rows
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.finetune.harm import is_far_worse
from jaxoffload.finetune.objectives import balance
from jaxoffload.finetune.objectives.contract import Objective
from jaxoffload.llm.model import Model
from jaxoffload.llm.network import cross_entropy


@dataclass(frozen=True)
class Loss:
    """`Model.loss`, with that of any routers."""

    model: Model
    balance_loss: float = 0.0

    def __call__(self, params: PyTree, batch: Batch) -> tuple[jax.Array, balance.Metrics]:
        log_probs, routing = self.model.log_probs_and_routing(params, batch)
        weights = jnp.asarray(batch["weights"])
        loss = cross_entropy.mean(-log_probs, weights)
        return balance.add(loss, routing, weights.sum(1), self.balance_loss)


@dataclass(frozen=True)
class Supervised(Objective):
    """On conversations, on prompts with completions, or on plain text."""

    encoder = Encoder
    rows = Rows
    sides = 1
    unit = "token"
    watched = ("loss",)
    small_models_rate = 2e-4

    @property
    def loss(self) -> Loss:
        return Loss(self.model, self.balance_loss)

    def weight(self, batch: Batch) -> int:
        return int(batch["weights"].sum())

    def is_harmed(self, before: float, now: float) -> bool:
        return is_far_worse(now, before)
