"""A tokenizer from its files, in any of the layouts that `transformers` has written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxoffload.llm.errors import InputError
from jaxoffload.llm.source import GENERATION, Document, Source, read_json
from jaxoffload.llm.tokenizer import Tokenizer

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
ROLES, ADDED, TEMPLATE = "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"
OTHER_TEMPLATES = "additional_chat_templates"
END_OF_TEXT = "<|endoftext|>"
# What we keep of tokenizer_config.json, besides each token's role, such as pad_token.
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
KEPT = (*TOKEN_LISTS, "chat_template", "padding_side", "truncation_side", "model_max_length")


def read_tokenizer(source: Source, config: Document) -> Tokenizer:
    """`config` is the model's config.json."""
    is_gpt2 = config["model_type"] == "gpt2"
    wanted = (TOKENIZER, SETTINGS, ROLES, ADDED, TEMPLATE, GENERATION, f"{OTHER_TEMPLATES}/*.jinja")
    files = {path.name: path for path in source.fetch(*wanted)}
    if TOKENIZER in files:
        paths = [files[TOKENIZER]]
    else:  # Only GPT-2's way of splitting text is known without that file.
        paths = source.require("vocab.json", "merges.txt") if is_gpt2 else source.require(TOKENIZER)
    document = read_json(paths[0])
    try:
        if len(paths) == 2:
            lines = paths[1].read_text("utf-8-sig").splitlines()
            document = byte_pairs(document, [x for x in lines if not x.startswith("#version")])
        tokenizer = Tokenizer(document)
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"{' or '.join(map(str, paths))} is damaged: {error}") from None
    try:
        tokenizer = _with_additions(tokenizer, files)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the added tokens or chat template of {source.name}: {error}") from None

    if is_gpt2 and tokenizer.id_of(END_OF_TEXT) is not None:  # Its files leave the roles unsaid.
        tokenizer.settings = dict.fromkeys(("bos_token", "eos_token"), END_OF_TEXT) | (
            tokenizer.settings
        )
    if GENERATION in files:
        tokenizer.generation = read_json(files[GENERATION])
    else:  # As in transformers, the model's own ids then apply.
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        tokenizer.generation = {key: config[key] for key in keys if config.get(key) is not None}
    return tokenizer


def byte_pairs(vocabulary: dict[str, int], merges: Sequence[str]) -> Document:
    """The tokenizer.json of GPT-2's kind of tokenizer."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    end = _added_token(vocabulary.get(END_OF_TEXT), content=END_OF_TEXT, special=True)
    return {
        "version": "1.0",
        "added_tokens": [end] if END_OF_TEXT in vocabulary else [],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": None,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(merges)},
    }


def _with_additions(tokenizer: Tokenizer, files: dict[str, Path]) -> Tokenizer:
    """Adds what transformers keeps beside the vocabulary, in its newer files or its older ones."""
    optional = lambda file: read_json(files[file]) if file in files else {}
    found = optional(SETTINGS)
    added = {int(index): token for index, token in found.get("added_tokens_decoder", {}).items()}
    if not added:
        found |= optional(ROLES)
        added = {index: {"content": text} for text, index in optional(ADDED).items()}
    found["chat_template"] = _read_templates(files, found.get("chat_template"))

    spelling = lambda token: token["content"] if isinstance(token, dict) else token
    is_role = lambda key: key.endswith("_token") and not key.startswith("add_")
    roles = {key: spelling(token) for key, token in found.items() if is_role(key)}
    settings = {key: found[key] for key in KEPT if found.get(key)}
    special = list(roles.values())
    for key in TOKEN_LISTS:
        if isinstance(settings.get(key), list):
            settings[key] = list(map(spelling, settings[key]))
            special += settings[key]
    for text in special:  # One that is in the vocabulary must be matched whole too.
        if (index := tokenizer.id_of(text)) is not None:
            added.setdefault(index, {"content": text})
    added = {i: {"special": token["content"] in special} | token for i, token in added.items()}
    tokenizer = _with_tokens(tokenizer, added)
    tokenizer.settings = roles | settings
    return tokenizer


def _read_templates(files: dict[str, Path], inline: Any) -> str | list[dict[str, str]] | None:
    """In the form of tokenizer_config.json: one template, or a list of named ones."""
    named = {
        "default" if name == TEMPLATE else path.stem: path.read_text("utf-8-sig")
        for name, path in files.items()
        if path.suffix == ".jinja"
    }
    if not named and isinstance(inline, str | None):
        return inline
    named = named or {entry["name"]: entry["template"] for entry in inline}
    if list(named) == ["default"]:
        return named["default"]
    return [{"name": name, "template": template} for name, template in named.items()]


def _with_tokens(tokenizer: Tokenizer, added: dict[int, Document]) -> Tokenizer:
    tokens = {token["id"]: token for token in tokenizer.document.get("added_tokens") or []}
    known = len(tokens)
    for index, token in added.items():
        if tokens.setdefault(index, _added_token(index, **token))["content"] != token["content"]:
            raise ValueError(f"{token['content']!r} has the id {index} of another token")
    if len(tokens) > known:
        ordered = [tokens[index] for index in sorted(tokens)]
        tokenizer = Tokenizer(tokenizer.document | {"added_tokens": ordered})
    for index, token in added.items():  # The library numbers them itself.
        if (found := tokenizer.id_of(token["content"])) != index:
            raise ValueError(f"{token['content']!r} has the id {index}, but would get {found}")
    return tokenizer


def _added_token(index: int | None, **fields: Any) -> Document:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return flags | {"id": index} | fields
