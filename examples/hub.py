"""The files of a model, from a local folder or the Hugging Face hub."""

import sys
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from corpus import InputError


class UnreachableError(InputError):
    """Neither the hub nor its cache says whether a model has a file."""


class Source:
    """A model by the name that the user gave."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        huggingface_hub.logging.set_verbosity_error()  # It would log each of its retries.

    def find(self, file: str) -> Path | None:
        if self.folder.is_dir():
            return path if (path := self.folder / file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except errors.LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, errors.HfHubHTTPError):
                self._require_known_absent(file)
                return None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError):
            pass
        except Exception as error:  # Its HTTP clients raise many kinds.
            raise InputError(f"cannot download {self.name}: {error!r}") from None
        raise InputError(f"{self.name} is neither a folder nor a model that the hub will give you")

    def find_optional(self, file: str) -> Path | None:
        """A file that most models lack, so that a cached model need not wait for the network."""
        try:
            return self.find(file)
        except UnreachableError:
            print(f"Cannot reach the hub to ask for {file}; going on without", file=sys.stderr)
            return None

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise InputError(f"{self.name} has no {file}")
        return path

    def _require_known_absent(self, file: str) -> None:
        """Without a network, only the cache can say that the model has no such file."""
        if huggingface_hub.try_to_load_from_cache(self.name, file) is None:
            raise UnreachableError(
                f"cannot reach the Hugging Face hub, and {self.name} is neither cached nor a folder"
            )
