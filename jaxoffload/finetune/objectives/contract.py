"""What an objective must offer."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from jaxoffload._types import LossFn
from jaxoffload.finetune.data.packing import Batch, Rows, Split
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.llm.model import BATCH_KEYS, Model


@dataclass(frozen=True)
class Objective(abc.ABC):
    """It owns its records, its rows, its loss, what it prepares, and its measure of harm.

    Attributes:
        encoder: Turns its records into sequences.
        rows: Packs those.
        sides: How many of the model's rows one of its rows takes.
        unit: What its loss is a mean over.
        watched: Its losses. The last is a cross-entropy, which shows harm to the model.
        small_models_rate: At which a small model learns a small file, if the default is too low.
        balance_loss: The factor of the routers' auxiliary loss.
    """

    encoder: ClassVar[type[Encoder]]
    rows: ClassVar[type[Rows]]
    sides: ClassVar[int]
    unit: ClassVar[str]
    watched: ClassVar[tuple[str, ...]]
    small_models_rate: ClassVar[float | None] = None

    model: Model
    balance_loss: float

    @property
    @abc.abstractmethod
    def loss(self) -> LossFn:
        """Of the weights and a batch. It comes with a dict of metrics."""

    @abc.abstractmethod
    def weight(self, batch: Batch) -> int:
        """How many of its units the batch has."""

    @abc.abstractmethod
    def is_harmed(self, before: float, now: float) -> bool:
        """By the last of `watched`, on one batch at the start of the run and now."""

    def batch_types(self, rows: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = dict.fromkeys(BATCH_KEYS, np.int32) | {"weights": np.float32}
        return {key: jax.ShapeDtypeStruct((rows, length), x) for key, x in dtypes.items()}

    def prepare(
        self, split: Split, size: int, evaluate: Callable[..., Any], stored: dict[str, Any]
    ) -> dict[str, Any]:
        """Completes the rows, and returns what each checkpoint is to store of that.

        Args:
            size: The rows of a micro-batch.
            evaluate: The Trainer's, on the model as it came.
            stored: What the checkpoint that the run resumes from has, if there is one.
        """
        return {}
