"""Fine-tuning a language model: the commands, and the same from Python. Start at commands.py.

Importing this loads none of the "llm" extra.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxoffload.finetune.library import batches, run, tokenize

__all__ = ["batches", "run", "tokenize"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxoffload.finetune import library

    return getattr(library, name)
