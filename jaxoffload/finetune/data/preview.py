"""--preview: the first examples of each source, as the model will be taught them."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxoffload.finetune.data import finding
from jaxoffload.finetune.data.dataset import Builder, printable
from jaxoffload.finetune.data.finding import Selection
from jaxoffload.finetune.data.text_files import Record
from jaxoffload.finetune.data.tokenizing import Encoder, Tokens

LEGEND = (
    "The loss covers what stands between ⟦ and ⟧. Text that spells a special token has ⟪ and ⟫."
)


def describe(selections: list[Selection], encoder: Encoder, count: int) -> Iterator[str]:
    """It reads no further than what it yields."""
    yield LEGEND
    for selection in selections:
        for source in selection.sources:
            is_set = len(selection.sources) == 1 or not source.is_file()
            own = selection._replace(sources=[source])
            files = finding.find(own).files if is_set else [source]
            records = finding.read(files, selection, is_all=len(selection.sources) == 1)
            label = "validation: " if selection.is_evaluation else ""
            yield from _examples(records, encoder, count, label)


def _examples(records: Iterator[Record], encoder: Encoder, count: int, label: str) -> Iterator[str]:
    for record in records:
        builder = Builder(encoder)
        builder.add(record._replace(file=0), *encoder.encode([record]))
        data = builder.build()
        notes = [note.removeprefix("1 ").removesuffix(f" ({record.place})") for note in data.notes]
        yield printable("; ".join([f"\n--- {label}{record.path.name}, {record.place}", *notes]))
        for index in np.flatnonzero(data.groups < count):  # Each row of a long text counts.
            if index:
                yield "--- and"
            span = slice(*data.bounds[index : index + 2])
            yield printable(_marked(Tokens(data.ids[span], data.taught[span]), encoder))
        if (count := count - 1 - data.groups.max(initial=0)) <= 0:
            return


def _marked(tokens: Tokens, encoder: Encoder) -> str:
    """Decodes from the start each time, as a tokenizer may drop a space that starts a text."""
    text = encoder.tokenizer.decode(tokens.ids)
    offset = lambda index: len(encoder.tokenizer.decode(tokens.ids[:index]))
    edges = np.flatnonzero(np.diff(tokens.taught, prepend=False, append=False))
    marks = list(zip(map(offset, edges), itertools.cycle("⟦⟧")))

    spellings = list(encoder.spelling.finditer(text))
    real = np.flatnonzero(np.isin(tokens.ids, encoder.reserved))
    if len(spellings) > len(real):
        ends = {offset(index + 1) for index in real}
        for spelled in (x for x in spellings if x.end() not in ends):
            marks += [(spelled.start(), "⟪"), (spelled.end(), "⟫")]

    pieces, done = [], 0
    for at, mark in sorted(marks, key=lambda x: (x[0], "⟫⟧⟦⟪".index(x[1]))):
        pieces += [text[done:at], mark]
        done = at
    return "".join(pieces) + text[done:]
