"""All of an export but its weights: the config, the tokenizer, and what came beside them."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from jaxoffload.llm.config import DTYPE_KEYS
from jaxoffload.llm.families import WRAPPERS
from jaxoffload.llm.hub.source import CONFIG, GENERATION, TOKENIZER, TOKENIZER_CONFIG, Document
from jaxoffload.llm.hub.tokenizer import ROLES, Tokenizer
from jaxoffload.llm.model import Model

SIGNATURE = {"exported_by": "jaxoffload"}  # In config.json.
TEMPLATE = "chat_template.jinja"  # A processor does not look for its template in the tokenizer.
USUAL_ROLES = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# What points at files of the source, or at the machine that it was saved on.
PATH_KEY = re.compile(r"transformers_weights|auto_map|.*_(path|dir|files?)")
PATH_VALUE = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\].+[/\\]")


class TokenizerFiles(NamedTuple):
    """By their names."""

    passed_on: dict[str, bytes]
    written: dict[str, bytes]  # They win over any file that came with the model.


def of_tokenizer(model: Model, tokenizer: Tokenizer) -> TokenizerFiles:
    documents = {
        TOKENIZER_CONFIG: _tokenizer_config(model, tokenizer),
        TOKENIZER: tokenizer.document,
    }
    if generation := _without_paths(tokenizer.generation):
        documents[GENERATION] = generation
    if ROLES in tokenizer.files:  # It would overrule a change of the settings.
        documents[ROLES] = tokenizer.named_tokens
    written = {name: as_json(document) for name, document in documents.items()}
    template = tokenizer.settings.get("chat_template")
    if model.document["model_type"] in WRAPPERS and isinstance(template, str):
        written[TEMPLATE] = template.encode()
    return TokenizerFiles(tokenizer.files, written)


def contents(model: Model, tokenizer: TokenizerFiles, dtype: np.dtype) -> dict[str, bytes]:
    """By the files' names."""
    config = {CONFIG: as_json(_config(model, dtype))}
    return tokenizer.passed_on | model.storage.files | config | tokenizer.written


def as_json(document: Document) -> bytes:
    return json.dumps(document, indent=2).encode()


def _config(model: Model, dtype: np.dtype) -> Document:
    config = _without_paths(model.document) | dict.fromkeys(DTYPE_KEYS, dtype.name) | SIGNATURE
    text: Any = config.get("text_config") or {}
    text |= {key: dtype.name for key in DTYPE_KEYS if key in text}
    return config


def _tokenizer_config(model: Model, tokenizer: Tokenizer) -> Document:
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # It takes tokenizer.json as it is.
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    inherited = _without_paths(tokenizer.inherited)
    for key in ("chat_template", "extra_special_tokens"):  # The settings have them.
        inherited.pop(key, None)
    config = defaults | inherited | tokenizer.settings
    # Version 4 of `transformers` finds a model's own roles, such as image_token, only here.
    named = tokenizer.named_tokens.items()
    own_roles = {role: token for role, token in named if role not in USUAL_ROLES}
    return config | ({"extra_special_tokens": own_roles} if own_roles else {})


def _without_paths(document: Document) -> Document:
    kept = {}
    for key, value in document.items():
        is_token = key == "content"  # It may be any text.
        if PATH_KEY.fullmatch(str(key)) or (PATH_VALUE.match(str(value)) and not is_token):
            continue
        kept[key] = _without_paths(value) if isinstance(value, dict) else value
    return kept
