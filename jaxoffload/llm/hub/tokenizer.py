"""Text to tokens and back, and conversations to text."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxoffload._errors import InputError
from jaxoffload.llm.config import MAX_SIZE, their_config
from jaxoffload.llm.guards import asking_transformers
from jaxoffload.llm.hub.source import (
    GENERATION,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Document,
    Source,
    read_json,
)

# What `transformers` reads beside the vocabulary, in preference to tokenizer_config.json.
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
ROLES, PROCESSOR_TEMPLATE = "special_tokens_map.json", "chat_template.json"
ADDITIONS = (*TEMPLATES, ROLES, "added_tokens.json")
OLDER_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model", "tekken.json")
# Other programs read these, such as converters to GGUF.
COMPANIONS = (*OLDER_VOCABULARIES, "tokenizer.model.v*", "added_tokens.json", ROLES)
# The settings that the document does not hold, and that `transformers` may have changed.
KEPT = ["padding_side", "truncation_side", "add_prefix_space", "clean_up_tokenization_spaces"]
KEPT += ["response_template", "chat_control_tokens", "sanitize_control_tokens"]


class Tokenizer:
    """A model's tokenizer, with its special tokens, chat template and generation settings.

    Text is split by the document alone, so `Tokenizer(changed_document)` makes a variant.

    Attributes:
        document: The tokenizer as `transformers` builds it, in the format of tokenizer.json.
        settings: Those of tokenizer_config.json: "eos_token" and other roles, "chat_template".
        generation: Those of generation_config.json. An export writes all three.
        size: The number of tokens, which may be below the model's `vocabulary`.
        inherited: The whole tokenizer_config.json that it came with. `settings` overrule it.
        files: The contents of the other files that it came with, such as tokenizer.model.
        name: Tells this vocabulary from others, for a cache of tokenized text.
    """

    def __init__(
        self,
        document: Document,
        settings: Document | None = None,
        generation: Document | None = None,
    ) -> None:
        self.document = document | {"truncation": None, "padding": None}
        self.settings, self.generation = settings or {}, generation or {}
        self.inherited: Document = {}
        self.files: dict[str, bytes] = {}
        text = json.dumps(self.document)
        inner: Any = tokenizers.Tokenizer.from_str(text)
        self._inner = inner.compile() if hasattr(inner, "compile") else inner  # From 1.0 on.
        self.size: int = self._inner.get_vocab_size()
        self.name = f"subwords {zlib.crc32(text.encode())}"

    def changed(
        self, document: Document | None = None, settings: Document | None = None
    ) -> "Tokenizer":
        """A copy, with these entries in the place of its own."""
        parts = self.document | (document or {}), self.settings | (settings or {})
        copy = Tokenizer(*parts, dict(self.generation))
        copy.inherited, copy.files = dict(self.inherited), dict(self.files)
        return copy

    def encode(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        """The ids, as int32.

        Args:
            add_special_tokens: Adds what the model expects around plain text, such as Llama's
                first token. A rendered chat has those already.
        """
        return np.array(self._inner.encode(text, add_special_tokens=add_special_tokens).ids, "i4")

    def encode_batch(
        self, texts: Iterable[str], add_special_tokens: bool = False
    ) -> list[np.ndarray]:
        """`encode` for each text, on all cores. Its memory is about 100 bytes a token."""
        # The fast one does not work out where in the text each token lies.
        encode = getattr(self._inner, "encode_batch_fast", self._inner.encode_batch)
        encodings = encode(list(texts), add_special_tokens=add_special_tokens)
        return [np.array(encoding.ids, "i4") for encoding in encodings]

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._inner.decode(list(map(int, tokens)), skip_special_tokens=skip_special_tokens)

    def id_of(self, token: str | None) -> int | None:
        """None if the vocabulary has no such token."""
        return self._inner.token_to_id(token) if token else None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end a text: the tokenizer's own, then those that stop generation."""
        stops = self.generation.get("eos_token_id")
        ids = [self.id_of(self.settings.get("eos_token"))]
        ids += stops if isinstance(stops, list) else [stops]
        return tuple(dict.fromkeys(i for i in ids if isinstance(i, int)))

    @property
    def chat_template(self) -> str | None:
        """The Jinja source, or that named "default" if there are several. Base models lack one."""
        return self.templates.get("default")

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """The conversation as the model reads it, from the sandboxed renderer of `transformers`.

        Args:
            messages: Each with a "role" and a "content".
            add_generation_prompt: Ends with what opens the assistant's turn.
            variables: For the template, such as `tools` or `enable_thinking`.

        Raises:
            InputError: If there is no template, or it rejects the conversation.
        """
        tool_use = None if variables.get("tools") is None else self.templates.get("tool_use")
        if (template := tool_use or self.chat_template) is None:
            raise InputError("the model has no chat template")
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            return render_jinja_template(
                [list(map(dict, messages))],
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                **self.named_tokens | variables,
            )[0][0]
        except Exception as error:  # A template can raise whatever Python does.
            raise InputError(f"the chat template fails: {error}") from None

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens by the names that a chat template knows, such as "eos_token"."""
        roles = {key: x for key, x in self.settings.items() if key.endswith("_token") and x}
        return roles | self.settings.get("extra_special_tokens", {})

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. That named "tool_use" is for conversations with tools."""
        found = self.settings.get("chat_template") or []
        if isinstance(found, str):
            return {"default": found}
        return {entry["name"]: entry["template"] for entry in found}


def read_tokenizer(source: Source, config: Document | None) -> Tokenizer:
    """Has `transformers` build it. `config` is the model's config.json, if we train it."""
    files = source.fetch("tokenizer*.json", GENERATION, PROCESSOR_TEMPLATE, *ADDITIONS)
    has_document = source.folder / TOKENIZER in files
    if not has_document and not source.fetch(*OLDER_VOCABULARIES):
        raise InputError(f"{source.name} has no {TOKENIZER}")
    # Its own errors would not say which file is damaged.
    documents = {path.name: read_json(path) for path in files if path.suffix == ".json"}
    options: dict[str, Any] = {"mistral_format": False}
    if config:
        options["config"] = their_config(config, source.name)
    inherited = documents.get(TOKENIZER_CONFIG, {})
    with asking_transformers(f"cannot read the tokenizer of {source.name}") as transformers:
        # Some of Mistral's folders split text otherwise than their models were trained on.
        added = documents.get(TOKENIZER, {}).get("added_tokens", [])
        if any(token["content"] == "[INST]" for token in added):
            options["fix_mistral_regex"] = True
        theirs = transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False, local_files_only=True, **options
        )
        if (generation := documents.get(GENERATION)) is None:
            generation = transformers.GenerationConfig.from_model_config(
                {**(config or {})}
            ).to_diff_dict()
        backend = theirs.backend_tokenizer
        # This class drops steps that the model was trained with, such as SmolLM2's split of digits.
        if has_document and isinstance(theirs, transformers.GPT2Tokenizer):
            stored = tokenizers.Tokenizer.from_file(str(source.folder / TOKENIZER)).pre_tokenizer
            if isinstance(stored, tokenizers.pre_tokenizers.Sequence):
                backend.pre_tokenizer = stored
                inherited.pop("tokenizer_class", None)
        if theirs.chat_template is None:
            theirs.chat_template = documents.get(PROCESSOR_TEMPLATE, {}).get("chat_template")
        document = json.loads(backend.to_str())
        tokenizer = Tokenizer(document, _settings(theirs), generation or {"eos_token_id": None})
        _require_sound(theirs, tokenizer)
    tokenizer.inherited, tokenizer.files = inherited, source.read_companions(*COMPANIONS)
    return tokenizer


def _settings(theirs: Any) -> Document:
    """In a form of tokenizer_config.json that versions 4 and 5 of `transformers` both read."""
    roles, templates = theirs.special_tokens_map, theirs.chat_template
    if isinstance(templates, dict):
        templates = [{"name": name, "template": templates[name]} for name in sorted(templates)]
    settings = {key: getattr(theirs, key, None) for key in KEPT} | {
        "chat_template": templates,
        "additional_special_tokens": list(map(str, theirs.extra_special_tokens)),
        "extra_special_tokens": {key: x for key, x in roles.items() if not key.endswith("_token")},
        "model_max_length": theirs.model_max_length < MAX_SIZE and theirs.model_max_length,
    }
    # A role that is left unsaid would get the default of the class that reads the export.
    unset = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    roles = {key: x for key, x in roles.items() if key.endswith("_token")}
    return unset | roles | {key: value for key, value in settings.items() if value}


def _require_sound(theirs: Any, tokenizer: Tokenizer) -> None:
    """Refuses what `transformers` loads without a word, although no model was trained with it."""
    if theirs.vocab_size <= len(theirs.all_special_tokens):
        raise ValueError(f"{type(theirs).__name__} finds no vocabulary; it needs a {TOKENIZER}")
    if theirs.split_special_tokens:
        raise ValueError("split_special_tokens is not supported")
    for index, token in theirs.init_kwargs.get("added_tokens_decoder", {}).items():
        if (found := tokenizer.id_of(str(token))) != index:
            raise ValueError(f"{str(token)!r} has the id {index}, but would get {found}")
