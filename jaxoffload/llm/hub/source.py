"""The files of a model, from a local folder or the Hugging Face hub."""

import glob
import json
import logging
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub
import xxhash
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from jaxoffload._errors import InputError
from jaxoffload.checkpoint.files import digest

Document: TypeAlias = dict[str, Any]  # The contents of a JSON file.
Location: TypeAlias = str | os.PathLike[str]

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
POINTER, MOST_POINTER_BYTES = re.compile(rb"version \S+\s+oid sha256:"), 1024

log = logging.getLogger("jaxoffload")
hub_log = logging.getLogger("huggingface_hub._snapshot_download")


class _NoProgressBar(tqdm):
    """For files that take no time."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class Source:
    """A model by the name that the user gave. Only the files that are asked for are downloaded.

    Attributes:
        is_local: Whether the name is that of a folder, rather than of a model on the hub.
        folder: Where the files lie, once one has been fetched.
    """

    def __init__(self, name: Location, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self.folder = Path(os.path.expanduser(self.name)).absolute()  # noqa: PTH111
        self.is_local = bool(self.name) and os.path.isdir(self.folder)  # noqa: PTH112
        self._is_resolved = self.is_local
        if self.is_local and revision:
            raise InputError(f"{self.name} is a folder, which has no revision {revision}")

    @property
    def revision(self) -> str | None:
        """The hub's commit that all files come from, or None for a folder."""
        if not self._is_resolved:
            self.fetch(CONFIG)
        return self._revision

    def digest(self) -> str:
        """A hash of the config and the weights, which is the same wherever they lie."""
        total = xxhash.xxh3_128()
        paths = self.fetch(ADAPTER, ADAPTER_WEIGHTS) if self.find(ADAPTER) else []
        for path in paths or [*self.require(CONFIG), *self.weight_files()]:
            total.update(digest(path, xxhash.xxh3_128).digest())
        return total.hexdigest()

    def weight_files(self) -> list[Path]:
        """Those that `transformers` reads: what the config names, one file, or else the shards."""
        named = read_json(*self.require(CONFIG)).get("transformers_weights")
        if named is not None:
            _require_beside(CONFIG, named, ".safetensors", ".safetensors.index.json")
        if (index := self.find(named or WEIGHTS) or self.find(named or INDEX)) is None:
            raise InputError(f"{self.name} has no {named or WEIGHTS}; only safetensors are read")
        if index.suffix == ".safetensors":
            return [index]
        if not isinstance(files := read_json(index).get("weight_map"), dict) or not files:
            raise InputError(f"{index} is damaged: it has no weight_map")
        for file in files.values():
            _require_beside(index, file, ".safetensors")
        return self.require(*sorted(set(files.values())))

    def fetch(self, *patterns: str) -> list[Path]:
        """The files that match these glob patterns."""
        if not self.is_local:
            self._download(patterns)
        found = (path for pattern in patterns for path in sorted(self.folder.glob(pattern)))
        files = [path for path in found if path.is_file()]
        for path in files:
            require_contents(path)
        return files

    def read_companions(self, *patterns: str) -> dict[str, bytes]:
        """The contents of files that only an export needs, so that their absence stops no run."""
        try:
            paths = self.fetch(*patterns)
        except InputError as error:
            log.warning("jaxoffload: an export may lack files such as %s: %s", patterns[0], error)
            return {}
        return {path.name: path.read_bytes() for path in paths}

    def find(self, file: str) -> Path | None:
        return next(iter(self.fetch(glob.escape(file))), None)

    def require(self, *files: str) -> list[Path]:
        found = self.fetch(*map(glob.escape, files))
        for file in files:
            if self.folder / file not in found:
                raise InputError(f"{self.name} has no {file}")
        return found

    def _download(self, patterns: tuple[str, ...]) -> None:
        is_large = patterns[0].endswith(".safetensors")
        # Many files that we ask for need not exist.
        hub_log.addFilter(quiet := lambda record: "No files matched" not in record.getMessage())
        try:
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=list(patterns),
                tqdm_class=None if is_large else _NoProgressBar,
            )
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is gated: accept its terms on the hub, and run `hf auth login`"
            ) from None
        except Exception as error:  # Its HTTP clients raise many kinds.
            raise InputError(self._explain(error)) from None
        finally:
            hub_log.removeFilter(quiet)
        # A snapshot is named after its commit. All later files come from the same one.
        self.folder, self._revision = Path(folder), Path(folder).name
        self._is_resolved = True

    def _explain(self, error: Exception) -> str:
        response = getattr(error.__cause__ or error, "response", None)
        is_denied = getattr(response, "status_code", None) in (401, 403, 404)
        if isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError) or (
            is_denied and not self._is_resolved
        ):
            pinned = f" at revision {self._revision}" if self._revision else ""
            return f"{self.name} is neither a folder nor a model that the hub will give you{pinned}"
        if isinstance(error, errors.LocalEntryNotFoundError):
            cached = "only partly cached" if self._is_resolved else "neither cached nor a folder"
            return f"cannot reach the Hugging Face hub, and {self.name} is {cached}"
        return f"cannot download {self.name}: {error!r}"


def _require_beside(listing: Location, file: Any, *endings: str) -> None:
    is_name = isinstance(file, str) and file.isprintable() and Path(file).name == file
    if not (is_name and file.endswith(endings)):
        raise InputError(f"{listing} names {file!r}, which is no safetensors file beside it")


def require_contents(path: Path) -> None:
    """Refuses what a clone without Git LFS has in the place of a large file."""
    is_small = path.is_file() and path.stat().st_size < MOST_POINTER_BYTES
    if is_small and POINTER.match(path.read_bytes()):
        raise InputError(f"{path} is only a pointer of Git LFS. Run `git lfs pull` in its folder")


def read_json(path: Path) -> Document:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object")
    return document
