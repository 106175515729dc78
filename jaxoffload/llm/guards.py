"""Checks of packages and settings, and a guard around `transformers`."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jaxoffload._errors import InputError


def require_packages(*names: str) -> None:
    """Raises an ImportError that names the extra, unless all of these are installed."""
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f'jaxoffload.llm needs {", ".join(missing)}: pip install "jaxoffload[llm]"'
        )


def require_positive(name: str, key: str, value: Any, limit: int | None = None) -> None:
    """Of a setting of the model `name`. With a limit, it must be an integer too."""
    kinds = (int,) if limit else (int, float)
    if type(value) not in kinds or not 0 < value <= (limit or sys.float_info.max):
        wanted = f"an integer from 1 to {limit:,}" if limit else "a positive number"
        raise InputError(f"{name} has {key}={value!r}, which must be {wanted}")


@contextlib.contextmanager
def asking_transformers(failure: str) -> Iterator[ModuleType]:
    """Lends `transformers`, silenced. Whatever it raises becomes an InputError that starts so."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It misses PyTorch.
    import transformers  # That takes a second, which `import jaxoffload.llm` need not pay.

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield transformers
    except Exception as error:  # It has no type of its own, and a template can raise anything.
        raise InputError(f"{failure}: {error}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
