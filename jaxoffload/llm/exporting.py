"""A model as a folder that `transformers` loads. It replaces only what an earlier export wrote."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
from jax.typing import DTypeLike

from jaxoffload import _threads
from jaxoffload._types import PyTree
from jaxoffload.checkpoint.files import digest, flush, locked
from jaxoffload.llm import loading, shards, source, storage
from jaxoffload.llm.errors import InputError
from jaxoffload.llm.families import WRAPPERS, Naming
from jaxoffload.llm.model import Model
from jaxoffload.llm.source import CONFIG, GENERATION, INDEX, WEIGHTS, Document, Location
from jaxoffload.llm.storage import Storage
from jaxoffload.llm.tokenizer import ADDITIONS, Tokenizer

SHARD_BYTES = (128 << 20, 1 << 30)  # The bounds of the default.
CHECKSUMS = "jaxoffload.sha256"  # What we wrote, in the format of `sha256sum`.
STAGING, LOCK = ".jaxoffload-exporting", ".jaxoffload-lock"
SIGNATURE = {"exported_by": "jaxoffload"}  # In config.json.
DOCUMENTS = (CONFIG, source.TOKENIZER, source.TOKENIZER_CONFIG)
SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
TEMPLATE = "chat_template.jinja"  # A processor does not look for its template in the tokenizer.
STORAGE, UNTRAINED = "storage.json", "untrained.safetensors"  # Only in a description.
# `transformers` would read these in preference to what we write, unless we wrote them too.
OVERRIDING = (*ADDITIONS, source.ADAPTER, "chat_template.json", "tekken.json")
# What points at files of the source, or at the machine that it was saved on.
PATH_KEY = re.compile(r"transformers_weights|auto_map|.*_(path|dir|files?)")
PATH_VALUE = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\].+[/\\]")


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

    What `load` found beside the text model, such as a vision tower, is passed on unchanged. An
    earlier export in the folder is replaced, once the new one is wholly on the disk. Other files
    stay as they are. The weights pass through memory and the page cache a few MiB at a time.

    Args:
        params: Arrays, or lazy leaves such as `jaxoffload.read_params` returns.
        dtype: float32, bfloat16 or float16. By default each weight's own in the source.
        shard_bytes: The most in one file, unless one tensor is larger. By default an eighth of the
            model, but between 128 MiB and 1 GiB.

    Raises:
        InputError: If `params` are not this model's, as `require_exportable` does, or if writing
            fails, as on a full disk.
    """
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
    documents = _documents(model, tokenizer, dtype)
    if split.is_sharded:
        documents[INDEX] = _json(
            {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        )
    with _replacing(folder, documents) as staging:
        for file, names in split.filename_to_tensors.items():
            shards.write(staging / file, {name: weights[name] for name in names})


def write_description(folder: Location, model: Model, tokenizer: Tokenizer) -> None:
    """Writes all of an export but the trained weights, into a folder that is ours alone."""
    kept = {"naming": model.storage.naming, "float32": sorted(model.storage.float32)}
    documents = _documents(model, tokenizer, model.stored_dtype) | {STORAGE: _json(kept)}
    with _replacing(folder, documents) as staging:
        shards.write(staging / UNTRAINED, shards.untrained(model))


def read_description(folder: Path) -> tuple[Model, Tokenizer]:
    """They make the same export as those that `write_description` was given."""
    kept, tensors = source.read_json(folder / STORAGE), storage.list_tensors([folder / UNTRAINED])
    paths = filter(Path.exists, (folder / name for name in storage.PROCESSOR_FILES))
    found = Storage(
        Naming(*kept["naming"]),
        frozenset(kept["float32"]),
        {tensor.key: tensor for tensor in tensors},
        {path.name: path.read_bytes() for path in paths},
    )
    model = dataclasses.replace(loading.describe(folder), storage=found)
    return model, loading.load_tokenizer(folder)


def require_exportable(folder: Location) -> None:
    """Makes the folder, and checks that `export` could write there. Call it before training.

    Raises:
        InputError: If the folder cannot be written, or holds a file that would change the
            export's meaning, or one that it would replace and that no export wrote just so.
    """
    with _opened(folder) as path:
        _earlier_export(path)


def _documents(model: Model, tokenizer: Tokenizer, dtype: np.dtype) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # It takes tokenizer.json as it is.
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    dtypes = {"dtype": dtype.name, "torch_dtype": dtype.name}  # The newer and the older spelling.
    documents = {
        CONFIG: _without_paths(model.document) | dtypes | SIGNATURE,
        source.TOKENIZER_CONFIG: settings | tokenizer.settings,
        source.TOKENIZER: tokenizer.document,
    }
    generation = _without_paths(tokenizer.generation)
    documents |= {GENERATION: generation} if generation else {}
    files = {name: _json(document) for name, document in documents.items()} | model.storage.files
    is_single = isinstance(template := tokenizer.settings.get("chat_template"), str)
    if model.document["model_type"] in WRAPPERS and is_single:
        files[TEMPLATE] = str(template).encode()
    return files


def _json(document: Document) -> bytes:
    return json.dumps(document, indent=2).encode()


def _without_paths(document: Document) -> Document:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in document.items()
        if not (PATH_KEY.fullmatch(str(key)) or PATH_VALUE.match(str(value)))
    }


@contextlib.contextmanager
def _replacing(folder: Location, documents: dict[str, bytes]) -> Iterator[Path]:
    """Lends a folder to write into, so that a kill or a full disk spares the earlier export."""
    with _opened(folder) as path:
        earlier, staging = _earlier_export(path), path / STAGING
        if staging.exists():  # A killed export left it.
            shutil.rmtree(staging)
        staging.mkdir()
        try:
            for file, document in documents.items():
                (staging / file).write_bytes(document)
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
    record = folder / CHECKSUMS
    recorded = record.read_text(errors="replace").splitlines() if record.exists() else None
    unrecorded = _export_without_checksums(folder) if recorded is None else set()
    ours = {}
    for path in (path for pattern in OVERRIDING for path in folder.glob(pattern)):
        if not (recorded and path.is_file() and _checksum(path) in recorded):
            raise InputError(f"{path} would change what the export means; move it away")
    names = (*DOCUMENTS, GENERATION, WEIGHTS, INDEX, TEMPLATE, *storage.PROCESSOR_FILES)
    for path in sorted(folder.iterdir()):
        if path.name in names or SHARD.fullmatch(path.name):
            may_be_ours = path.is_file() and (recorded or path.name in unrecorded)
            line = _checksum(path) if may_be_ours else None
            if line is None or (recorded and line not in recorded):
                raise InputError(f"the export would overwrite {path}, which is not as it wrote it")
            ours[path.name] = line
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
    for name in sorted(earlier, key=lambda name: name != CONFIG):
        (folder / name).unlink()
    for name in sorted(written, key=lambda name: name == CONFIG):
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
