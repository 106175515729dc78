"""The error for what goes wrong on the user's side. `jaxoffload.llm` exports it."""


class InputError(ValueError):
    """A model, file or setting that the user gave cannot be used. The message is one line."""

    def __init__(self, message: str) -> None:
        lines = (line.strip() for line in message.splitlines())
        # It may quote a downloaded file, which must not reach a terminal as control codes.
        super().__init__("".join(c if c.isprintable() else "?" for c in " ".join(lines)))
