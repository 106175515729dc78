"""From the flags that name the data to packed rows, and what the user is told of them."""

import datetime
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.finetune import objectives
from jaxoffload.finetune.data import dataset, mixing, packing, preview
from jaxoffload.finetune.data.dataset import Dataset
from jaxoffload.finetune.data.finding import Selection
from jaxoffload.finetune.data.packing import Split
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.finetune.settings import LONGEST_DEFAULT, Settings
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.start import Start
from jaxoffload.llm.hub import documents
from jaxoffload.llm.hub.tokenizer import Tokenizer
from jaxoffload.llm.model import Model

ROW_MULTIPLE = 64
MOST_FILES_NAMED = 5


class Origin(NamedTuple):
    """What a run keeps from its first start.

    Attributes:
        date: The one that a chat template prints.
        commits: Those of the data sets on the hub.
        cache: The folder with its tokens.
        validates_on_all: Whether it validates on examples that it trains on too.
    """

    date: datetime.date | None = None
    commits: Mapping[str, str] = {}
    cache: Path | None = None
    validates_on_all: bool = False


class Prepared(NamedTuple):
    """All that a run needs of its data and its tokenizer, which itself takes hundreds of MB.

    Attributes:
        tokenizer: As an export has it.
        inputs: The text of each token that the model reads.
        stops: The tokens at which an answer ends.
        prompts: The tokens of each of --sample.
    """

    job: Job
    data: Dataset
    split: Split
    tokenizer: documents.TokenizerFiles
    inputs: dict[int, str]
    stops: list[int]
    prompts: list[np.ndarray]


def prepare(start: Start, origin: Origin = Origin()) -> Prepared:  # noqa: B008
    """Reads and packs the data."""
    settings = start.settings
    if len(settings.data_weights) not in (0, count := len(settings.data)):
        raise InputError(f"--data-weights needs one number for each of the {count} of --data")
    tokenizer, model = start.tokenizer(), start.describe()
    objective = objectives.of(model, settings)
    encoder = _encoder(objective.encoder, model, tokenizer, settings, origin)
    prompts = _prompts(model, tokenizer, settings, origin)
    loaded: list[Dataset] = []
    for selection in _selections(settings):
        commits = loaded[0].found.commits if loaded else {}  # Two splits come from one commit.
        pinned = selection._replace(commits=commits | {**origin.commits})
        loaded.append(dataset.load(pinned, encoder, origin.cache))
    data, evaluation = loaded[0], loaded[-1]
    length = longest_row(model, settings)
    if settings.seq_len is None:
        longest = max(x.lengths.max() for x in loaded)
        length = min(math.ceil(longest / ROW_MULTIPLE) * ROW_MULTIPLE, length)

    share = settings.held_out if evaluation is data else 0
    trained, held_out = packing.hold_out(data, share, settings.seed)
    if evaluation is not data:
        held_out, _ = packing.hold_out(evaluation, 0, settings.seed)
    seen = held_out[:0]
    if not origin.validates_on_all:
        is_seen = packing.is_seen(evaluation, held_out, data, trained)
        seen, held_out = held_out[is_seen], held_out[~is_seen]
    if evaluation is not data and not held_out.size:
        flag = "--eval-data" if settings.eval_data else "--eval-split"
        raise InputError(f"every example of {flag} is in --data too, so it would validate nothing")

    if (settings.keep_best or settings.patience) and not held_out.size:
        flag = "--keep-best" if settings.keep_best else "--patience"
        raise InputError(f"{flag} needs examples to validate on: --held-out or --eval-data")
    if settings.data_weights:
        trained = mixing.mix(data, trained, settings.data, settings.data_weights, settings.seed)

    kind = objective.rows
    rows = kind(data, trained, length)
    epochs = packing.Epochs(len(rows), settings.rows, settings.seed)
    steps = settings.steps or math.ceil(settings.epochs * epochs.steps)
    repeats = np.unique(evaluation.groups[seen]).size
    split = Split(rows, kind(evaluation, held_out, length), epochs, steps, repeats)
    files = tokenizer_files(model, encoder.tokenizer, data.stops)
    tokens = np.union1d(data.inputs(), evaluation.inputs()).tolist()
    inputs = {token: encoder.tokenizer.decode([token]) for token in tokens}
    example = round(np.average(data.lengths, weights=data.lengths))
    job = Job(model, settings, epochs.rows, length, example)
    return Prepared(job, data, split, files, inputs, list(tokenizer.eos_ids), prompts)


def tokenizer_files(
    model: Model, tokenizer: Tokenizer, stops: set[int]
) -> documents.TokenizerFiles:
    """With generation settings that end an answer at any of the `stops`."""
    known = tokenizer.generation.get("eos_token_id")
    if not isinstance(known, list):
        known = [] if known is None else [known]
    if unknown := sorted(stops - set(known)):
        tokenizer.generation = tokenizer.generation | {"eos_token_id": known + unknown}
    return documents.of_tokenizer(model, tokenizer)


def show(start: Start) -> Iterator[str]:
    settings, tokenizer, model = start.settings, start.tokenizer(), start.describe()
    assert settings.preview
    encoder = _encoder(objectives.of(model, settings).encoder, model, tokenizer, settings, Origin())
    return preview.describe(_selections(settings), encoder, settings.preview)


def _encoder(
    kind: type[Encoder], model: Model, tokenizer: Tokenizer, settings: Settings, origin: Origin
) -> Encoder:
    most = min(longest_row(model, settings), model.config.context)
    date, vocabulary = origin.date or datetime.date.today(), model.config.vocabulary
    options = settings.chat_template, vocabulary, settings.special_tokens
    return kind(tokenizer, settings.model, most, date, *options)


def _prompts(
    model: Model, tokenizer: Tokenizer, settings: Settings, origin: Origin
) -> list[np.ndarray]:
    if not settings.sample:
        return []
    encoder = _encoder(Encoder, model, tokenizer, settings, origin)
    prompts, context = list(map(encoder.prompt, settings.sample)), model.config.context
    if (longest := max(map(len, prompts))) >= context:
        raise InputError(f"a --sample has {longest:,} tokens, and the model takes {context:,}")
    return prompts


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


def describe(prepared: Prepared) -> str:
    data, split = prepared.data, prepared.split
    rows, evaluation = split.training, split.held_out.dataset
    notes = [*data.notes, *data.found.notes]
    used = {path.resolve() for path in evaluation.found.files}
    if unused := [path.name for path in data.found.others if path.resolve() not in used]:
        names = ", ".join(unused[:MOST_FILES_NAMED]) + ", ..." * (len(unused) > MOST_FILES_NAMED)
        notes.append(f"not read, as named for another split: {dataset.printable(names)}")
    lines = [
        f"Data: {data.examples:,} examples, {int(data.lengths.sum()):,} tokens, "
        f"{int(data.taught.sum()):,} of them in the loss",
        *(notes or ["none cut, none left out"]),
        *mixing.describe(data, rows.sequences, prepared.job.settings.data),
        f"{len(split.held_out.sequences):,} held out for validation",
    ]
    if evaluation is not data:
        lines += [f"  of --eval-data, {x}" for x in (*evaluation.notes, *evaluation.found.notes)]
    if split.seen:
        source = "--held-out" if evaluation is data else "--eval-data"
        lines.append(f"  of {source}, {split.seen:,} left out: the training data has them too")
    count = prepared.job.objective.sides
    sides = f"{count} x " if count > 1 else ""
    lines += [
        f"{len(rows):,} rows of {sides}{rows.length:,} tokens, "
        f"{rows.tokens / len(rows) / rows.length:.0%} full",
        f"{split.steps:,} steps, which are {split.steps / split.epochs.steps:.3g} epochs",
    ]
    return "\n  ".join(lines)
