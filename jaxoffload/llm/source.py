"""The files of a model, from a local folder or the Hugging Face hub."""

import glob
import json
import os
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from jaxoffload.llm.errors import InputError

Document: TypeAlias = dict[str, Any]  # The contents of a JSON file.
Location: TypeAlias = str | os.PathLike[str]

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class _NoProgressBar(tqdm):
    """For files that take no time."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class Source:
    """A model by the name that the user gave. Only the files that are asked for are downloaded."""

    def __init__(self, name: Location) -> None:
        self.name = os.fspath(name)
        self._revision: str | None = None
        self._folder = Path(os.path.expanduser(self.name)).absolute()  # noqa: PTH111
        self._is_local = bool(self.name) and os.path.isdir(self._folder)  # noqa: PTH112

    def fetch(self, *patterns: str) -> list[Path]:
        """The files that match these glob patterns."""
        if not self._is_local:
            self._download(patterns)
        found = (path for pattern in patterns for path in sorted(self._folder.glob(pattern)))
        return [path for path in found if path.is_file()]

    def find(self, file: str) -> Path | None:
        return next(iter(self.fetch(glob.escape(file))), None)

    def require(self, *files: str) -> list[Path]:
        found = self.fetch(*map(glob.escape, files))
        for file in files:
            if self._folder / file not in found:
                raise InputError(f"{self.name} has no {file}")
        return found

    def _download(self, patterns: tuple[str, ...]) -> None:
        is_large = patterns[0].endswith(".safetensors")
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
        # A snapshot is named after its commit. All later files come from the same one.
        self._folder, self._revision = Path(folder), Path(folder).name

    def _explain(self, error: Exception) -> str:
        response = getattr(error.__cause__ or error, "response", None)
        is_denied = getattr(response, "status_code", None) in (401, 403, 404)
        if isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError) or (
            is_denied and self._revision is None
        ):
            return f"{self.name} is neither a folder nor a model that the hub will give you"
        if isinstance(error, errors.LocalEntryNotFoundError):
            cached = "only partly cached" if self._revision else "neither cached nor a folder"
            return f"cannot reach the Hugging Face hub, and {self.name} is {cached}"
        return f"cannot download {self.name}: {error!r}"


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
