"""The folder of an export. A new export replaces what an earlier one wrote, and nothing else."""

import contextlib
import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from corpus import InputError

CHECKSUMS = "jaxoffload.sha256"  # What we wrote, in the format of `sha256sum`.
SIGNATURE = {"exported_by": "jaxoffload"}  # In config.json.
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DOCUMENTS = ("config.json", "tokenizer.json", "tokenizer_config.json")
SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def claim(folder: Path) -> dict[Path, str]:
    """The files of an earlier export, with their lines in `CHECKSUMS`. Raises at anyone else's."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    record = folder / CHECKSUMS
    recorded = record.read_text(errors="replace").splitlines() if record.exists() else None
    unrecorded = _export_without_checksums(folder) if recorded is None else set()
    ours = {}
    for path in sorted(folder.iterdir()):
        if path.name in (*DOCUMENTS, WEIGHTS, INDEX) or SHARD.fullmatch(path.name):
            line = _checksum(path) if path.is_file() else ""
            if not line or not (line in (recorded or ()) or path.name in unrecorded):
                raise InputError(f"--export would overwrite {path}, which is not as it wrote it")
            ours[path] = line
    return ours


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Lends a folder to write into, so that a full disk does not cost the earlier export."""
    earlier = claim(folder)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder) as name:
        yield (staging := Path(name))
        written = {path: _checksum(path) for path in sorted(staging.iterdir())}

        def record(*lines: str) -> None:
            (staging / CHECKSUMS).write_text("\n".join(lines) + "\n")
            (staging / CHECKSUMS).replace(folder / CHECKSUMS)

        record(*earlier.values(), *written.values())  # A kill may leave some files of each.
        for path in written:
            path.chmod((folder / CHECKSUMS).stat().st_mode)  # safetensors keeps its files private.
            path.replace(folder / path.name)
        for path in earlier:
            if staging / path.name not in written:
                path.unlink()
        record(*written.values())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}"


def _export_without_checksums(folder: Path) -> set[str]:
    """The files of an export in the first format, which has only its signature."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        # A model that transformers has loaded and saved keeps the signature, but is the user's.
        if not SIGNATURE.items() <= config.items() or "transformers_version" in config:
            return set()
        if not (folder / INDEX).exists():
            return {*DOCUMENTS, WEIGHTS}
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return {*DOCUMENTS, INDEX, *shards}
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return set()
