"""A data file as a stream of JSON values or of blocks of text, each with its line number."""

import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jaxoffload.llm import InputError

MOST_CHARACTERS = 4_000_000  # Of a line or a record: about a million tokens.
BLOCK = 1 << 18  # Characters of plain text that are tokenized together.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".pdf")

_GAP = re.compile(r"[\s\ufeff]*")  # Joined files have a byte-order mark in the middle.
_RECORD = re.compile(r"""[\s\ufeff]*\[?\s*+\{\s*["']""")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that do not decode become surrogates.
_TOO_LONG = f"it is longer than the limit of {MOST_CHARACTERS:,} characters"


class LineError(Exception):
    """A fault in the data, before the file's name is added."""

    def __init__(self, line: int, fault: object) -> None:
        super().__init__(f"line {line}: {fault}")


class Block(NamedTuple):
    """Whole lines of a plain text file."""

    text: str
    is_first: bool
    is_last: bool


def read(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yields each record of JSON Lines or of a JSON array, or else each `Block`, after its line."""
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(f"{path} is a {path.suffix} file; --data takes JSON Lines or plain text")
    with path.open("rb") as raw:
        encoding = encoding or json.detect_encoding(raw.peek(4))
        with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
            head = _read_block(file)
            if path.suffix.lower() in JSON_SUFFIXES or _looks_like_json(head):
                yield from _JsonReader(file, head)
            else:
                yield from _blocks(file, head)


def _read_block(file: TextIO) -> str:
    return file.read(BLOCK) + file.readline(MOST_CHARACTERS + 1)


def _looks_like_json(head: str) -> bool:
    """By its start or by half of its lines, so that no one bad line can make it plain text."""
    lines = [line for line in head.split("\n") if line.strip()]
    return bool(_RECORD.match(head)) or 2 * sum(map(bool, map(_RECORD.match, lines))) >= len(lines)


def _require_text(text: str, line: int, file: TextIO) -> None:
    if found := _NOT_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        if found[0] == "\0":
            raise LineError(line, "it has a NUL, so it is no text, or has another --encoding")
        encoding = file.encoding.removesuffix("-sig")
        raise LineError(line, f"it is not {encoding} text; name its --encoding, such as cp1252")


def _blocks(file: TextIO, head: str) -> Iterator[tuple[int, Block]]:
    line, text = 1, head
    while text:
        _require_text(text, line, file)
        lengths = list(map(len, text.split("\n")))
        if (longest := max(lengths)) > MOST_CHARACTERS:
            raise LineError(line + lengths.index(longest), _TOO_LONG)
        following = _read_block(file)
        text = text.lstrip("\ufeff\n") if line == 1 else text
        yield line, Block(text if following else text.rstrip("\n"), line == 1, not following)
        line, text = line + len(lengths) - 1, following


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise ValueError(f"the key {key[:40]!r} has two values")
    return record


class _JsonReader:
    """Walks a window over the file. An array may be one long line, so the limit is a record's."""

    def __init__(self, file: TextIO, head: str) -> None:
        self._file, self._text, self._at, self._line = file, head, 0, 1
        self._decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._record()
                self._take(",")
                continue
            opened = self._line
            while not self._take("]"):
                if not self._peek():
                    raise LineError(opened, "the array that opens here is never closed")
                yield self._record()
                self._take(",")

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _peek(self) -> str:
        """The next character that is no space. The window then holds any record that may follow."""
        while True:
            if len(self._text) - self._at <= MOST_CHARACTERS and (
                more := self._file.read(2 * MOST_CHARACTERS)
            ):
                self._text, self._at = self._text[self._at :] + more, 0
            gap = _GAP.match(self._text, self._at)
            if not gap or gap.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._advance(gap.end())

    def _take(self, character: str) -> bool:
        is_there = self._peek() == character
        self._at += is_there
        return is_there

    def _record(self) -> tuple[int, Any]:
        text, start, line = self._text, self._at, self._line
        fail = functools.partial(LineError, line)
        try:
            record, end = self._decode(text, start)
        except json.JSONDecodeError as error:
            reached = len(text) if error.msg.startswith("Unterminated") else error.pos
            if reached - start >= MOST_CHARACTERS:
                raise fail(_TOO_LONG) from None
            _require_text(text[start : error.pos + 1], line, self._file)
            raise fail(f"it is not valid JSON ({self._explain(error)})") from None
        except RecursionError:
            raise fail("it is nested too deeply") from None
        except ValueError as error:
            raise fail(error) from None
        if end - start > MOST_CHARACTERS:
            raise fail(_TOO_LONG)
        _require_text(text[start:end], line, self._file)
        self._advance(end)
        return line, record

    def _explain(self, error: json.JSONDecodeError) -> str:
        reason = error.msg.removesuffix(" at")
        if self._text[error.pos : error.pos + 1] == "\n":
            reason = "The line ends within a string"
        below = self._text.count("\n", self._at, error.pos)
        return f"{reason} at {f'line {self._line + below}, ' * bool(below)}column {error.colno}"
