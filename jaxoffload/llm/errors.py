"""What goes wrong on the user's side."""

import importlib.util


class InputError(ValueError):
    """A model, file or setting that the user gave cannot be used. The message is one line."""

    def __init__(self, message: str) -> None:
        lines = (line.strip() for line in message.splitlines())
        # It may quote a downloaded file, which must not reach a terminal as control codes.
        super().__init__("".join(c if c.isprintable() else "?" for c in " ".join(lines)))


def require_packages(*names: str) -> None:
    """Raises an ImportError that names the extra, unless all of these are installed."""
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f'jaxoffload.llm needs {" and ".join(missing)}: pip install "jaxoffload[llm]"'
        )
