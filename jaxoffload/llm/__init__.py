"""Pretrained language models in Flax, read from and written to the folders of `transformers`."""

from jaxoffload._errors import InputError
from jaxoffload.llm.guards import require_packages

require_packages("filelock", "huggingface_hub", "tokenizers", "transformers", "jinja2")

from jaxoffload.llm.config import Config  # noqa: E402
from jaxoffload.llm.hub.exporting import export, require_exportable  # noqa: E402
from jaxoffload.llm.hub.loading import describe, load, load_tokenizer  # noqa: E402
from jaxoffload.llm.hub.tokenizer import Tokenizer  # noqa: E402
from jaxoffload.llm.model import Model  # noqa: E402

__all__ = [
    "Config",
    "InputError",
    "Model",
    "Tokenizer",
    "describe",
    "export",
    "load",
    "load_tokenizer",
    "require_exportable",
]
