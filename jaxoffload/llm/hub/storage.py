"""The tensors in a model's files, and what an export must pass on besides the trained weights."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxoffload._errors import InputError
from jaxoffload.checkpoint import files
from jaxoffload.checkpoint.header import LENGTH_BYTES
from jaxoffload.llm import lazy
from jaxoffload.llm.families import Naming
from jaxoffload.state.in_files import Extent, version_of

# What a processor of images or sound reads beside the tokenizer.
PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]
PROCESSOR_FILES += ["video_preprocessor_config.json", "chat_template.json"]
LICENCES = ["LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"]
DTYPES = {"F32": np.dtype("float32"), "F16": np.dtype("float16"), "BF16": np.dtype(jnp.bfloat16)}


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a file. What is read of it stays neither resident nor in the page cache."""

    path: Path
    version: tuple[int, ...]  # Of the file, when it was listed.
    key: str
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it.
    offset: int
    nbytes: int

    def read(self, begin: int, end: int) -> np.ndarray:
        """These elements of the flattened tensor, whose dtype is one of `DTYPES`."""
        dtype = DTYPES[self.dtype]
        return self.read_bytes(begin * dtype.itemsize, end * dtype.itemsize).view(dtype)

    def extent(self, dtype: np.dtype) -> Extent | None:
        """None unless its bytes are of that dtype."""
        is_alike = DTYPES[self.dtype] == dtype
        return Extent(self.path, self.version, self.offset, self.nbytes) if is_alike else None

    def read_bytes(self, begin: int, end: int) -> np.ndarray:
        with _explained(self.path):
            try:
                return files.read_once(self.path, self.offset + begin, end - begin)
            finally:
                if version_of(self.path) != self.version:
                    raise InputError(f"{self.path} has changed since the model was loaded")


@dataclass(frozen=True)
class Storage:
    """How a model lay in its folder.

    Attributes:
        float32: The names of the weights that were stored so, if most have 16 bits.
        untrained: The tensors that are no part of the text model, such as a vision tower's.
        files: The contents of its `PROCESSOR_FILES` and `LICENCES`.
        is_widened: Whether its experts are packed there.
    """

    naming: Naming
    float32: frozenset[str] = frozenset()
    untrained: dict[str, StoredTensor] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    is_widened: bool = False


def list_tensors(paths: Iterable[Path]) -> Iterator[StoredTensor]:
    for path in paths:
        # The library checks the header, but does not say where a tensor lies.
        with _explained(path), safetensors.safe_open(os.fspath(path), "numpy") as checked:
            version, keys = version_of(path), checked.keys()
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
                start = file.tell()
        for key in keys:
            shape, (begin, end) = tuple(header[key]["shape"]), header[key]["data_offsets"]
            dtype = header[key]["dtype"]
            yield StoredTensor(path, version, key, shape, dtype, start + begin, end - begin)


def join(
    shape: tuple[int, ...], dtype: np.dtype | None, parts: list[StoredTensor]
) -> lazy.LazyWeight:
    """The leaf that these tensors fill, one after another. Without a dtype, it has theirs."""
    if dtype is None:
        dtype = DTYPES[parts[0].dtype if len({x.dtype for x in parts}) == 1 else "F32"]
    weight = lazy.join(shape, dtype, [part.read for part in parts])
    extents = [extent for part in parts if (extent := part.extent(dtype))]
    return replace(weight, extents=extents) if len(extents) == len(parts) else weight


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
