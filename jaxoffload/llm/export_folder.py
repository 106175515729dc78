"""The folder of an export. A new export replaces what an earlier one wrote, and nothing else."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxoffload.llm.errors import InputError
from jaxoffload.llm.source import CONFIG, GENERATION, INDEX, WEIGHTS, Location
from jaxoffload.llm.tokenizer_files import SETTINGS, TOKENIZER

CHECKSUMS = "jaxoffload.sha256"  # What we wrote, in the format of `sha256sum`.
STAGING = ".jaxoffload-exporting"
SIGNATURE = {"exported_by": "jaxoffload"}  # In config.json.
DOCUMENTS = (CONFIG, TOKENIZER, SETTINGS)
SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def require_exportable(folder: Location) -> None:
    """Makes the folder, and checks that `export` could write there. Call it before training.

    Raises:
        InputError: If the folder cannot be written, or holds a file that an export would replace
            and that is not just as an earlier export wrote it.
    """
    with _opened(folder) as path:
        _earlier_export(path)


@contextlib.contextmanager
def replacing(folder: Location) -> Iterator[Path]:
    """Lends a folder to write into, so that a kill or a full disk spares the earlier export."""
    with _opened(folder) as path, locked(path, f"another process is exporting to {path}"):
        earlier, staging = _earlier_export(path), path / STAGING
        if staging.exists():  # A killed export left it.
            shutil.rmtree(staging)
        staging.mkdir()
        try:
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
        yield path
    except OSError as error:
        raise InputError(f"cannot export to {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Raises `InputError(refusal)` if another process holds the folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(refusal) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)


def _earlier_export(folder: Path) -> dict[str, str]:
    """The files of an earlier export, with their lines in `CHECKSUMS`. Raises at anyone else's."""
    record = folder / CHECKSUMS
    recorded = record.read_text(errors="replace").splitlines() if record.exists() else None
    unrecorded = _export_without_checksums(folder) if recorded is None else set()
    ours = {}
    for path in sorted(folder.iterdir()):
        if path.name in (*DOCUMENTS, GENERATION, WEIGHTS, INDEX) or SHARD.fullmatch(path.name):
            may_be_ours = path.is_file() and (recorded or path.name in unrecorded)
            line = _checksum(path) if may_be_ours else None
            if line is None or (recorded and line not in recorded):
                raise InputError(f"the export would overwrite {path}, which is not as it wrote it")
            ours[path.name] = line
    return ours


def _move_in(staging: Path, folder: Path, earlier: dict[str, str]) -> None:
    """The folder lacks its config.json meanwhile, so that old and new never load as one model."""
    written = {path.name: _checksum(path) for path in sorted(staging.iterdir())}

    def record(lines: Iterable[str]) -> None:
        (staging / CHECKSUMS).write_text("".join(f"{line}\n" for line in lines))
        _flush(staging / CHECKSUMS)
        (staging / CHECKSUMS).replace(folder / CHECKSUMS)

    for name in written:
        shutil.copymode(staging / CONFIG, staging / name)  # safetensors keeps its files private.
        _flush(staging / name)
    record([*earlier.values(), *written.values()])  # A kill may leave some files of each.
    for name in sorted(earlier, key=lambda name: name != CONFIG):
        (folder / name).unlink()
    for name in sorted(written, key=lambda name: name == CONFIG):
        (staging / name).replace(folder / name)
    record(written.values())
    _flush(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}"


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
