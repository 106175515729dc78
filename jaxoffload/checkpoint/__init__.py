"""Named host arrays on disk: written and checked in bounded parts, and never left half done."""

from jaxoffload.checkpoint.manifest import CheckpointError
from jaxoffload.checkpoint.reader import open_newest
from jaxoffload.checkpoint.writer import save

__all__ = ["CheckpointError", "open_newest", "save"]
