"""A text file as a stream of JSON values or of blocks of text, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jaxoffload._errors import InputError
from jaxoffload.finetune.data.forms import Text

MOST_CHARACTERS = 4_000_000  # Of a line or a record: about a million tokens.
BLOCK = 1 << 18  # Characters of plain text that are tokenized together.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

# What may stand between records. Joined files have a byte-order mark in the middle.
_GAP = re.compile(r"[\s\ufeff,\[\]]+")
_RECORD = re.compile(r"""[\s\ufeff]*\[?\s*+\{\s*["']""")
_UNDECODED = re.compile("[\ud800-\udfff]")  # Bytes that do not decode become surrogates.
TOO_LONG = f"it is longer than the limit of {MOST_CHARACTERS:,} characters"


class Record(NamedTuple):
    """A JSON value or a block of plain `Text`, with where it stands."""

    path: Path
    place: str  # Such as "line 3".
    value: Any
    file: int = 0  # Its number among those that are read together.

    def refusal(self, fault: object) -> InputError:
        return InputError(f"{self.path}, {self.place}: {_worded(fault)}")


class LineError(Exception):
    """A fault in the data, before the file's name is added."""

    def __init__(self, line: int, fault: object, unit: str = "line") -> None:
        super().__init__(f"{unit} {line}: {_worded(fault)}")


def _worded(fault: object) -> object:
    return "it is nested too deeply" if isinstance(fault, RecursionError) else fault


def read(file: TextIO, is_json: bool) -> Iterator[tuple[int, Any]]:
    """Yields each record of JSON Lines or of a JSON array, or else each `Text`, after its line."""
    head = _read_block(file)
    _require_no_nul(head, 1)
    # Half of the lines settle it too, so that no one bad line can make JSON plain text.
    votes = [bool(_RECORD.match(line)) for line in head.split("\n") if line.strip()]
    is_json = is_json or bool(_RECORD.match(head)) or 2 * sum(votes) >= len(votes)
    return (_records if is_json else _blocks)(file, head)


def lines(file: TextIO) -> Iterator[str]:
    """Yields each line, once it is known to be text of a bounded length."""
    for line, text in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(text) > MOST_CHARACTERS:
            raise LineError(line, TOO_LONG)
        _require_no_nul(text, line)
        _require_decoded(text, line, file)
        yield text


def _read_block(file: TextIO) -> str:
    return file.read(BLOCK) + file.readline(MOST_CHARACTERS + 1)


def _require_no_nul(text: str, line: int) -> None:
    if (at := text.find("\0")) >= 0:
        fault = "it has a NUL, so the file is compressed or binary, and not text"
        raise LineError(line + text.count("\n", 0, at), fault)


def _require_decoded(text: str, line: int, file: TextIO) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        encoding = file.encoding.removesuffix("-sig")
        fault = f"it is not {encoding} text; name its --encoding, such as cp1252"
        raise LineError(line + text.count("\n", 0, found.start()), fault)


def _blocks(file: TextIO, text: str) -> Iterator[tuple[int, Text]]:
    line = 1
    while text:
        _require_no_nul(text, line)
        _require_decoded(text, line, file)
        lengths = list(map(len, text.split("\n")))
        if (longest := max(lengths)) > MOST_CHARACTERS:
            raise LineError(line + lengths.index(longest), TOO_LONG)
        following = _read_block(file)
        text = text.lstrip("\ufeff\n") if line == 1 else text
        yield line, Text(text if following else text.rstrip("\n"), None, line == 1, not following)
        line, text = line + len(lengths) - 1, following


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    for key, value in pairs if len(record) < len(pairs) else ():
        if record[key] != value:
            raise ValueError(f"the key {key[:40]!r} has two values")
    return record


def _records(file: TextIO, text: str) -> Iterator[tuple[int, Any]]:
    """`text` is a window on the file that holds any record. An array may be one long line."""
    decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode
    start, line, open_arrays = 0, 1, 0
    while True:
        if len(text) - start <= MOST_CHARACTERS and (more := file.read(2 * MOST_CHARACTERS)):
            text, start = text[start:] + more, 0
        if start == len(text):
            break
        if gap := _GAP.match(text, start):
            end, open_arrays = gap.end(), open_arrays + gap[0].count("[") - gap[0].count("]")
        else:
            try:
                record, end = decode(text, start)
            except json.JSONDecodeError as error:
                end = len(text) if error.msg.startswith("Unterminated") else error.pos
                if end - start < MOST_CHARACTERS:
                    _require_decoded(text[start : error.pos + 1], line, file)
                    where = line + text.count("\n", start, error.pos)
                    is_cut = text[error.pos : error.pos + 1] == "\n"
                    fault = "The line ends within a string" if is_cut else error.msg
                    fault = f"{fault.removesuffix(' at')} at line {where}, column {error.colno}"
                    raise LineError(line, f"it is not valid JSON ({fault})") from None
            except (RecursionError, ValueError) as error:
                raise LineError(line, error) from None
            if end - start >= MOST_CHARACTERS:
                raise LineError(line, TOO_LONG)
            _require_decoded(text[start:end], line, file)
            yield line, record
        start, line = end, line + text.count("\n", start, end)
    if open_arrays > 0:
        raise LineError(line, "the file ends within an array, so it may have been cut short")
