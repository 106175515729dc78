"""From the flags that name the data to packed rows, and what the user is told of them."""

import datetime
import math
from collections.abc import Iterator
from pathlib import Path

from jaxoffload.finetune import dataset, packing
from jaxoffload.finetune.dataset import Dataset
from jaxoffload.finetune.dpo import PairRows
from jaxoffload.finetune.encoder import Encoder
from jaxoffload.finetune.layouts import Job
from jaxoffload.finetune.packing import Split
from jaxoffload.finetune.pairs import PairEncoder
from jaxoffload.finetune.settings import LONGEST_DEFAULT, Settings
from jaxoffload.finetune.sources import Selection
from jaxoffload.llm import loading
from jaxoffload.llm.errors import InputError
from jaxoffload.llm.model import Model

ROW_MULTIPLE = 64


def prepare(
    settings: Settings,
    revision: str | None = None,
    date: datetime.date | None = None,
    cache: Path | None = None,
) -> tuple[Job, Dataset, Split]:
    """Reads and packs the data. `date` is the one that a chat template prints."""
    model, encoder = _encoder(settings, revision, date)
    data, *evaluation = loaded = [dataset.load(x, encoder, cache) for x in _selections(settings)]
    length = longest_row(model, settings)
    if settings.seq_len is None:
        longest = max(x.lengths.max() for x in loaded)
        length = min(math.ceil(longest / ROW_MULTIPLE) * ROW_MULTIPLE, length)
    share = 0 if evaluation else settings.held_out
    kind = PairRows if encoder.is_paired else packing.Rows
    rows, held_out = packing.split(data, length, share, settings.seed, kind)
    if evaluation:
        held_out, _ = packing.split(evaluation[0], length, 0, settings.seed, kind)
    epochs = packing.Epochs(len(rows), settings.rows, settings.seed)
    steps = settings.steps or math.ceil(settings.epochs * epochs.steps)
    return Job(model, settings, epochs.rows, length), data, Split(rows, held_out, epochs, steps)


def preview(settings: Settings) -> Iterator[str]:
    """Reads only the examples that it yields."""
    assert settings.preview
    _, encoder = _encoder(settings)
    return dataset.preview(_selections(settings)[0], encoder, settings.preview)


def _encoder(
    settings: Settings, revision: str | None = None, date: datetime.date | None = None
) -> tuple[Model, Encoder]:
    model = loading.describe(settings.model, revision, attention=settings.attention)
    tokenizer = loading.load_tokenizer(settings.model, revision)
    most = min(longest_row(model, settings), model.config.context)
    date = date or datetime.date.today()
    kind = PairEncoder if settings.objective == "dpo" else Encoder
    return model, kind(tokenizer, settings.model, most, date, settings.chat_template)


def _selections(settings: Settings) -> list[Selection]:
    """The data to train on and, if it is named, that to validate on."""
    s = settings
    data = Selection(s.data, s.encoding, s.subset, s.split, s.columns)
    if not (s.eval_data or s.eval_split):
        return [data]
    if s.held_out is not None:
        raise InputError("--eval-data and --eval-split take the place of --held-out")
    evaluation = data._replace(sources=s.eval_data or s.data, split=s.eval_split)
    return [data, evaluation._replace(is_evaluation=True)]


def longest_row(model: Model, settings: Settings) -> int:
    context = model.config.context
    if model.config.learned_positions and (settings.seq_len or 0) > context:
        raise InputError(f"--seq-len must be at most {context} for {settings.model}")
    return settings.seq_len or min(LONGEST_DEFAULT, context)


def describe(data: Dataset, split: Split) -> str:
    rows, evaluation = split.training, split.held_out.dataset
    lines = [
        f"Data: {data.examples:,} examples, {int(data.lengths.sum()):,} tokens, "
        f"{int(data.taught.sum()):,} of them in the loss",
        *(data.notes or ["none cut, none left out"]),
        f"{len(split.held_out.sequences):,} held out for validation",
        *(f"  of --eval-data, {note}" for note in evaluation.notes if evaluation is not data),
        f"{len(rows):,} rows of {'2 x ' * isinstance(rows, PairRows)}{rows.length:,} tokens, "
        f"{rows.tokens / len(rows) / rows.length:.0%} full",
        f"{split.steps:,} steps, which are {split.steps / split.epochs.steps:.3g} epochs",
    ]
    return "\n  ".join(lines)
