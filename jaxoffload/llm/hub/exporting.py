"""A model as a folder that `transformers` loads. It replaces only what an earlier export wrote."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from jax.typing import DTypeLike

from jaxoffload import _threads
from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.checkpoint.files import digest, flush, locked
from jaxoffload.llm.config import Tuning
from jaxoffload.llm.families import Naming
from jaxoffload.llm.hub import adapters, documents, loading, shards, source, storage
from jaxoffload.llm.hub.documents import SIGNATURE, TEMPLATE, TokenizerFiles
from jaxoffload.llm.hub.source import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    INDEX,
    WEIGHTS,
    Location,
)
from jaxoffload.llm.hub.storage import Storage
from jaxoffload.llm.hub.tokenizer import ADDITIONS, COMPANIONS, Tokenizer
from jaxoffload.llm.model import Model

SHARD_BYTES = (128 << 20, 1 << 30)  # The bounds of the default.
CHECKSUMS = "jaxoffload.sha256"  # What we wrote, in the format of `sha256sum`.
STAGING, LOCK = ".jaxoffload-exporting", ".jaxoffload-lock"
KEYSTONES = (CONFIG, ADAPTER)  # A folder loads only with one of these.
DOCUMENTS = (CONFIG, source.TOKENIZER, source.TOKENIZER_CONFIG)
SHARDS = "model-?????-of-?????.safetensors".replace("?", "[0-9]")
STORAGE, UNTRAINED = "storage.json", "untrained.safetensors"  # Only in a description.
# `transformers` would read these in preference to what we write, unless we wrote them too.
OVERRIDING = (*ADDITIONS, ADAPTER, "chat_template.json", "tekken.json")


def export(
    folder: Location,
    model: Model,
    params: PyTree,
    tokenizer: Tokenizer,
    *,
    dtype: DTypeLike | None = None,
    shard_bytes: int | None = None,
) -> None:
    """Writes the weights, the tokenizer, the chat template and the generation settings.

    What `load` found beside the text model, such as a vision tower or a licence, is passed on
    unchanged. An earlier export in the folder is replaced, once the new one is wholly on the disk.
    Other files stay as they are. The weights pass through memory and the page cache a few MiB at a
    time.

    Args:
        params: Arrays, or lazy leaves such as `jaxoffload.read_params` returns.
        dtype: float32, bfloat16 or float16. By default each weight's own in the source.
        shard_bytes: The most in one file, unless one tensor is larger. By default an eighth of the
            model, but between 128 MiB and 1 GiB.

    Raises:
        InputError: If `params` are not this model's, as `require_exportable` does, or if writing
            fails, as on a full disk.
    """
    write(folder, model, params, documents.of_tokenizer(model, tokenizer), dtype, shard_bytes)


def write(
    folder: Location,
    model: Model,
    params: PyTree,
    tokenizer: TokenizerFiles,
    dtype: DTypeLike | None = None,
    shard_bytes: int | None = None,
) -> None:
    """`export`, for a tokenizer that is only files."""
    exact = model.storage.float32 if dtype is None else frozenset()
    dtype = loading.weight_dtype(model.stored_dtype if dtype is None else dtype)
    weights = shards.trained(model, params, dtype, exact) | shards.untrained(model)
    default = int(np.clip(sum(x.nbytes for x in weights.values()) // 8, *SHARD_BYTES))
    split = huggingface_hub.split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes or default,
    )
    files = documents.contents(model, tokenizer, dtype)
    if split.is_sharded:
        files[INDEX] = documents.as_json(
            {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        )
    with _replacing(folder, files) as staging:
        for file, names in split.filename_to_tensors.items():
            shards.write(staging / file, {name: weights[name] for name in names})


def write_adapter(
    folder: Location, model: Model, params: PyTree, tokenizer: TokenizerFiles, base: adapters.Base
) -> None:
    """Likewise, a folder that `peft` loads. `params` need only have what trains."""
    files = documents.contents(model, tokenizer, model.stored_dtype)
    files[ADAPTER] = documents.as_json(adapters.document(model, base))
    del files[CONFIG]
    with _replacing(folder, files) as staging:
        shards.write(staging / ADAPTER_WEIGHTS, adapters.tensors(model, params))


def write_description(
    folder: Location, model: Model, tokenizer: TokenizerFiles, base: adapters.Base | None = None
) -> None:
    """Writes all of an export but the trained weights, into a folder that is ours alone."""
    kept: dict[str, object] = {
        "naming": model.storage.naming,
        "float32": sorted(model.storage.float32),
    }
    kept |= {"tuning": model.config.tuning._asdict(), "base": base}
    files = documents.contents(model, tokenizer, model.stored_dtype) | {
        STORAGE: documents.as_json(kept)
    }
    if not is_intact(Path(folder)):
        shutil.rmtree(folder, ignore_errors=True)
    with _replacing(folder, files) as staging:
        shards.write(staging / UNTRAINED, {} if base else shards.untrained(model))


def read_description(folder: Path) -> tuple[Model, TokenizerFiles]:
    """They make the same export as those that `write_description` was given."""
    kept, tensors = source.read_json(folder / STORAGE), storage.list_tensors([folder / UNTRAINED])
    paths = [path for path in listed(folder) if path.name not in (CONFIG, STORAGE, UNTRAINED)]
    found = Storage(
        Naming(*kept["naming"]),
        frozenset(kept["float32"]),
        {tensor.key: tensor for tensor in tensors},
    )
    tuning = Tuning(**{key: _hashable(x) for key, x in kept.get("tuning", {}).items()})
    model = dataclasses.replace(loading.as_stated(folder).with_tuning(tuning), storage=found)
    return model, TokenizerFiles({}, {path.name: path.read_bytes() for path in paths})


def read_base(description: Path) -> adapters.Base:
    return adapters.Base(*source.read_json(description / STORAGE)["base"])


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def require_exportable(folder: Location) -> None:
    """Makes the folder, and checks that `export` could write there. Call it before training.

    Raises:
        InputError: If the folder cannot be written, or holds a file that would change the
            export's meaning, or one that it would replace and that no export wrote just so.
    """
    with _opened(folder) as path:
        _earlier_export(path)


def listed(folder: Path) -> list[Path]:
    """The files that the export in this folder wrote."""
    return [folder / line.partition("  ")[2] for line in _recorded(folder) or []]


def is_intact(folder: Path) -> bool:
    """Whether it holds an export with every byte as it was written."""
    paths = listed(folder)
    if folder / CONFIG not in paths or not all(map(Path.is_file, paths)):
        return False
    return list(map(_checksum, paths)) == _recorded(folder)


def is_cut(path: Path) -> bool:
    """Whether the file ends too early, as after a failed copy. No edit leaves it so."""
    if not path.stat().st_size:
        return True
    if path.suffix == ".safetensors":
        return shards.is_cut(path)
    if path.suffix != ".json":
        return False
    try:
        json.loads(path.read_text(errors="replace"))
    except json.JSONDecodeError as error:
        is_at_end = "}" not in error.doc[error.pos :] or error.msg.startswith("Unterminated")
        return error.doc.startswith("{") and is_at_end
    return False


def clear_staging(folder: Path) -> None:
    """Frees the disk of what a killed export left."""
    if (folder / STAGING).exists():
        with _opened(folder):
            shutil.rmtree(folder / STAGING)


def _recorded(folder: Path) -> list[str] | None:
    record = folder / CHECKSUMS
    return record.read_text(errors="replace").splitlines() if record.exists() else None


@contextlib.contextmanager
def _replacing(folder: Location, files: dict[str, bytes]) -> Iterator[Path]:
    """Lends a folder to write into, so that a kill or a full disk spares the earlier export."""
    with _opened(folder) as path:
        earlier, staging = _earlier_export(path), path / STAGING
        if staging.exists():  # A killed export left it.
            shutil.rmtree(staging)
        staging.mkdir()
        try:
            for name, contents in files.items():
                is_the_users = name not in earlier and os.path.lexists(path / name)
                if not is_the_users:  # Such as a licence.
                    (staging / name).write_bytes(contents)
            yield staging
            _move_in(staging, path, earlier)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _opened(folder: Location) -> Iterator[Path]:
    path = Path(os.path.expanduser(folder))  # noqa: PTH111
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        with locked(path / LOCK, InputError(f"another process is exporting to {path}")):
            yield path
    except OSError as error:
        raise InputError(f"cannot export to {path}: {error.strerror or error}") from error


def _earlier_export(folder: Path) -> dict[str, str]:
    """The files of an earlier export, with their lines in `CHECKSUMS`. Raises at anyone else's."""
    recorded = _recorded(folder)
    unrecorded = _export_without_checksums(folder) if recorded is None else set()
    written = listed(folder)

    def line_of(path: Path) -> str | None:
        """None unless the file is ours."""
        if not path.is_file() or not (path in written or path.name in unrecorded):
            return None
        line = _checksum(path)
        return line if not recorded or line in recorded or is_cut(path) else None

    def find(*patterns: str) -> list[Path]:
        return sorted({path for pattern in patterns for path in folder.glob(pattern)})

    for path in find(*OVERRIDING):
        if not line_of(path):
            raise InputError(f"{path} would change what the export means; move it away")
    ours = {}
    weights = WEIGHTS, INDEX, SHARDS, ADAPTER, ADAPTER_WEIGHTS
    needed = find(*DOCUMENTS, GENERATION, *weights, TEMPLATE, *storage.PROCESSOR_FILES)
    for path in [*needed, *find(*COMPANIONS, *storage.LICENCES)]:
        if line := line_of(path):
            ours[path.name] = line
        elif path in needed:
            raise InputError(f"the export would overwrite {path}, which is not as it wrote it")
    return ours


def _move_in(staging: Path, folder: Path, earlier: dict[str, str]) -> None:
    """The folder lacks its config.json meanwhile, so that old and new never load as one model."""
    written = dict.fromkeys(sorted(path.name for path in staging.iterdir()), "")
    _threads.for_each(lambda name: written.update({name: _checksum(staging / name)}), [*written])

    def record(lines: Iterable[str]) -> None:
        (staging / CHECKSUMS).write_text("".join(f"{line}\n" for line in lines))
        flush(staging / CHECKSUMS)
        (staging / CHECKSUMS).replace(folder / CHECKSUMS)

    for name in written:
        flush(staging / name)
    record([*earlier.values(), *written.values()])  # A kill may leave some files of each.
    for name in sorted(earlier, key=lambda name: name not in KEYSTONES):
        (folder / name).unlink()
    for name in sorted(written, key=lambda name: name in KEYSTONES):
        (staging / name).replace(folder / name)
    record(written.values())
    flush(folder)


def _checksum(path: Path) -> str:
    return f"{digest(path, hashlib.sha256).hexdigest()}  {path.name}"


def _export_without_checksums(folder: Path) -> set[str]:
    """The files of an export in the first format, which has only its signature."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        # A model that transformers has loaded and saved keeps the signature, but is the user's.
        if not SIGNATURE.items() <= config.items() or "transformers_version" in config:
            return set()
        if not (folder / INDEX).exists():
            return {*DOCUMENTS, WEIGHTS}
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return {*DOCUMENTS, INDEX, *shards}
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return set()
