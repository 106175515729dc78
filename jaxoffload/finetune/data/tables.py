"""The rows of a table, as the records that JSON would give: CSV and TSV, Parquet and Arrow."""

import collections
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TextIO

from jaxoffload.finetune.data import text_files
from jaxoffload.finetune.data.forms import SWITCHES
from jaxoffload.finetune.data.text_files import LineError
from jaxoffload.llm.guards import require_packages

MOST_TITLE_LINES = 10  # Above the header.
ROWS = 256  # Of Parquet or Arrow, that become Python's values together.
PAIRS = (("prompt", "completion"), ("instruction", "output"), ("chosen", "rejected"))
_DOUBLED_QUOTE = re.compile(r'[^\t]""|""[^\t\n]')
_MEDIA = re.compile(r'"_type": "(Image|Audio|Video|Pdf|Nifti)"')


def read_csv(file: TextIO, suffix: str, known: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row after its first line. The `known` columns tell the header and delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MOST_CHARACTERS))
    lines = text_files.lines(file)
    head = list(itertools.islice(lines, MOST_TITLE_LINES + 1))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(head, "\t,;|" if suffix == ".tsv" else ",;\t|", known)
    # A space that starts a cell is text, unless the header too is typed with them.
    is_spaced = head[skipped].count(f"{delimiter} ") == head[skipped].count(delimiter) > 0
    rest = _RowLines(itertools.chain(head[skipped:], lines))
    rows = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = skipped + 1
    try:
        names = [_name(cell, known) for cell in next(rows)]
        counts = collections.Counter(names)
        if twice := [name for name, count in counts.items() if name and count > 1]:
            raise LineError(line, f'two columns are named "{twice[0][:40]}"')
        line = skipped + rows.line_num + 1
        rest.take()
        for row in rows:
            if len(taken := rest.take()) > 1 and delimiter == "\t" and _are_rows(taken, len(names)):
                raise LineError(
                    line,
                    f"a quote joins {len(taken)} lines that each look like a row. If it is part of "
                    "the text, save the table with quoting, or as JSON Lines",
                )
            is_header = all(x == _name(y, known) for x, y in zip(names, row, strict=False))
            if any(map(str.strip, row)) and not is_header:  # Files that were joined repeat it.
                if len(row) < len(names) - counts[""] or any(row[len(names) :]):
                    raise LineError(
                        line,
                        f"it has {len(row)} cells, but the header has {len(names)}. A cell with "
                        f"{delimiter!r} or a line break in it needs quotes",
                    )
                yield line, dict(zip(names, row, strict=False))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        fault = f"{error}. A cell that starts with a quote must end with one, and double any other"
        raise LineError(line, fault) from None


class _RowLines:
    """Keeps the lines that the reader has taken for its current row, and limits them."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._size = lines, 0
        self._taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._taken.append(line)
            self._size += len(line)
            if self._size > text_files.MOST_CHARACTERS:
                raise csv.Error(text_files.TOO_LONG)
            yield line

    def take(self) -> list[str]:
        taken, self._taken, self._size = self._taken, [], 0
        return taken


def _are_rows(lines: list[str], columns: int) -> bool:
    """Many TSV files have no quoting at all. Code in a cell may start its lines with a tab."""
    filled = [line for line in lines if line.strip()]
    if any(_DOUBLED_QUOTE.search(line) for line in filled):  # Its writer does quote.
        return False
    return columns > 1 and all(x.count("\t") == columns - 1 and x[0] != "\t" for x in filled)


def _name(cell: str, known: set[str]) -> str:
    name = cell.lstrip("\ufeff").strip().strip('"')
    return name.lower() if name not in known and name.lower() in known else name


def _find_header(lines: list[str], delimiters: str, known: set[str]) -> tuple[int, str]:
    """The first line that names a known column. Failing that, the first, for the refusal."""
    filled = [at for at, line in enumerate(lines) if line.strip(f"{delimiters} \n")]
    for at in filled:
        split = {x: {_name(cell, known) for cell in lines[at].split(x)} for x in delimiters}
        delimiter = max(delimiters, key=lambda x: len(split[x] & known))
        # Below a line that is as wide, a lone name may be an example that happens to say "text".
        width = lambda line: sum(bool(x.strip()) for x in line.split(delimiter))  # noqa: B023
        is_widest = all(width(line) < width(lines[at]) for line in lines[:at])
        if len(split[delimiter] & known) >= (1 if is_widest else 2):
            return at, delimiter
    at = min(filled, default=0)
    return at, max(delimiters, key=lines[at].count)


def typed(row: dict[str, str]) -> dict[str, Any]:
    """A cell is text, unless its column wants more. An empty one is absent, but within a pair."""
    record: dict[str, Any] = {key: cell for key, cell in row.items() if cell}
    for pair in PAIRS:
        if row.keys() >= {*pair} and record.keys() & pair:
            record |= {key: row[key] for key in pair}
    for key in record.keys() & {*SWITCHES, "enable_thinking"}:
        with contextlib.suppress(ValueError, RecursionError):
            record[key] = json.loads(record[key].lower())
    return record


def read_arrow(
    file: BinaryIO, suffix: str, dropped: set[str], show: Callable[[float], object]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row after its number. `show` is told what share of the file has been read."""
    require_packages("datasets")
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        if suffix == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema, batches = table.schema_arrow, table.iter_batches(ROWS, use_threads=False)
            share = lambda rows: rows / table.metadata.num_rows
        else:
            is_stream, size = file.read(6) != b"ARROW1", file.seek(0, 2)
            file.seek(0)
            table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
            count = 0 if is_stream else table.num_record_batches
            schema, batches = (
                table.schema,
                table if is_stream else map(table.get_batch, range(count)),
            )
            share = lambda rows: file.tell() / size

        # `datasets` notes in the schema which columns hold media, and which hold JSON as text.
        is_theirs = b"huggingface" in (schema.metadata or {})
        features = datasets.Features.from_arrow_schema(schema) if is_theirs else datasets.Features()
        kinds = {key: json.dumps(kind) for key, kind in features.to_dict().items()}
        media = {key: x[1] for key, kind in kinds.items() if (x := _MEDIA.search(kind))}
        coded = [key for key, kind in kinds.items() if '"_type": "Json"' in kind]
        coded = datasets.Features({key: features[key] for key in coded if key not in media})
        number = 0
        for batch in batches:
            for start in range(0, len(batch), ROWS):
                for row in batch.slice(start, ROWS).to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    row = {key: _without_nulls(value) for key, value in row.items()}
                    for key in filter(row.get, media.keys() - dropped):
                        fault = f'"{key}" holds {media[key].lower()} data, and finetune takes text'
                        raise LineError(number, fault, "row")
                    if coded:
                        row |= coded.decode_example({key: row[key] for key in coded})
                    yield number, row
                show(share(number))
    except (pyarrow.ArrowException, ValueError, KeyError) as error:
        raise OSError(error) from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all, and a template would print those that it lacked."""
    if type(value) is dict:
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if type(value) is list else value
