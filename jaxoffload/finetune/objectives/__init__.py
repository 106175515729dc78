"""What a fine-tune can teach. The loop and the search know only `Objective`."""

from jaxoffload._errors import InputError
from jaxoffload.finetune.objectives.contract import Objective
from jaxoffload.finetune.objectives.dpo import Preference
from jaxoffload.finetune.objectives.supervised import Supervised
from jaxoffload.finetune.settings import Settings
from jaxoffload.llm.model import Model

__all__ = ["Objective", "of"]


def of(model: Model, settings: Settings) -> Objective:
    if settings.balance_loss and not model.config.experts:
        raise InputError(
            f"--balance-loss needs a model with experts, and {settings.model} has none"
        )
    if settings.objective == "dpo":
        return Preference(model, settings.balance_loss, settings.beta)
    return Supervised(model, settings.balance_loss)
