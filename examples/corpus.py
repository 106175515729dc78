"""Text as tokens, and batches of them."""

import codecs
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Protocol

import chardet
import numpy as np

CHUNK = 1 << 20  # Characters that are tokenized at a time.
MAP_FROM_BYTES = 32 << 20  # A larger file is tokenized once, to the disk.
SAMPLE_BYTES = 32 << 20  # That the encoding is guessed from.


class InputError(Exception):
    """Something that the user gave cannot be used. The message is one line."""


class Tokenizer(Protocol):
    name: str  # Tells its cached tokens from another's.
    size: int

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, tokens: list[int]) -> str: ...


class Bytes:
    name = "utf-8 bytes"
    size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


@dataclass(frozen=True)
class Corpus:
    """The last tenth is held out. A row has one token more than `length`: the last target."""

    tokens: np.ndarray
    length: int

    @property
    def boundary(self) -> int:
        return len(self.tokens) * 9 // 10

    def training_batch(self, seed: int, step: int, rows: int) -> np.ndarray:
        """Depends on nothing but its arguments, so a resumed run sees the same data."""
        rng = np.random.default_rng([seed, step])
        return self._rows(rng.integers(self.boundary - self.length, size=rows))

    def validation_batches(self, rows: int, most: int) -> list[np.ndarray]:
        """Up to `most` batches, spread evenly over the held-out text."""
        held_out = len(self.tokens) - self.boundary
        count = np.clip(held_out // (self.length * rows), 1, most)
        starts = np.linspace(0, held_out - self.length - 1, count * rows, dtype=np.int64)
        return [self._rows(self.boundary + batch) for batch in starts.reshape(count, rows)]

    def _rows(self, starts: np.ndarray) -> np.ndarray:
        return np.array(self.tokens[starts[:, None] + np.arange(self.length + 1)], np.int32)


def load(path: Path | None, encoding: str | None, tokenizer: Tokenizer, length: int) -> Corpus:
    """Without a path, the text is Python's own reference manual."""
    name = str(path or "the built-in text")
    try:
        if path is None:
            tokens = tokenizer.encode("\n".join(topics.values()))
        else:
            tokens = _tokenize_file(path, encoding, tokenizer)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or name}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot decode {name} ({error}); pass --encoding") from None
    if len(tokens) == 0:
        raise InputError(f"{name} is empty")
    if len(tokens) < (least := 10 * (length + 1)):
        raise InputError(
            f"{name} is too short: {len(tokens)} tokens, but --seq-len {length} needs {least}"
        )
    return Corpus(tokens, length)


def _tokenize_file(path: Path, encoding: str | None, tokenizer: Tokenizer) -> np.ndarray:
    status, dtype = path.stat(), np.min_scalar_type(tokenizer.size - 1)
    if not path.is_file():  # A pipe, which can be read only once.
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, path.name)).write_bytes(path.read_bytes())
            return _join(map(tokenizer.encode, _read(copy, encoding, path)), dtype)
    chunks = map(tokenizer.encode, _read(path, encoding, path))
    if status.st_size < MAP_FROM_BYTES:
        return _join(chunks, dtype)

    key = repr((path.resolve(), status.st_size, status.st_mtime_ns, encoding, tokenizer.name))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxoffload")
    stored = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.tokens"
    if not stored.exists():
        print(f"Tokenizing {path} into {stored}", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            with (partial := Path(folder, stored.name)).open("wb") as file:
                file.writelines(chunk.astype(dtype).tobytes() for chunk in chunks)
                file.flush()
                os.fsync(file.fileno())  # A crash must not leave a short file under the name.
            partial.rename(stored)
    return np.memmap(stored, dtype, "r")


def _join(chunks: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *(chunk.astype(dtype) for chunk in chunks)])


def _read(path: Path, encoding: str | None, name: Path) -> Iterator[str]:
    """The text with plain line ends, in chunks that end with a line."""
    replaced = 0

    def replace(error: Any) -> tuple[str, int]:
        nonlocal replaced
        replaced += error.end - error.start
        return "\ufffd", error.end

    codecs.register_error("replace and count", replace)
    errors = "replace and count" if encoding else "strict"  # A guess must fit every byte.
    with path.open(encoding=encoding or _detect_encoding(path, name), errors=errors) as file:
        while chunk := file.read(CHUNK):
            yield (chunk + file.readline(CHUNK)).removeprefix("\ufeff")
    if replaced:
        count = f"{replaced:,} byte{'s' * (replaced > 1)}"
        print(f"Replaced {count} of {name} that {encoding} cannot decode", file=sys.stderr)


def _detect_encoding(path: Path, name: Path) -> str:
    with path.open("rb") as file:
        guess = chardet.detect(
            file.read(SAMPLE_BYTES), max_bytes=SAMPLE_BYTES, prefer_superset=False
        )
    if (encoding := guess["encoding"]) is None:
        raise UnicodeError("it does not look like text")
    encoding = encoding.replace("ascii", "utf-8")  # A large file goes on past the sample.
    print(f"Reading {name} as {encoding}; pass --encoding if that is wrong", file=sys.stderr)
    return encoding
