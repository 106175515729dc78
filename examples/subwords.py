"""Tokenizers in the format of Hugging Face's tokenizer.json."""

import json
import zlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tokenizers

END_OF_TEXT = "<|endoftext|>"


class Subwords:
    """Built from the document alone, which all releases of `tokenizers` read alike."""

    def __init__(self, document: dict[str, Any], settings: dict[str, Any] | None = None) -> None:
        self.settings = settings or {}  # Special tokens and chat template, for the export.
        self.document = document | {"truncation": None, "padding": None}
        text = json.dumps(self.document)
        inner: Any = tokenizers.Tokenizer.from_str(text)
        self._inner = inner.compile() if hasattr(inner, "compile") else inner  # From 1.0 on.
        self.size: int = self._inner.get_vocab_size()
        self.name = f"subwords {zlib.crc32(text.encode())}"

    @classmethod
    def byte_pairs(cls, vocabulary: dict[str, int], merges: Sequence[str]) -> Self:
        """GPT-2's kind."""
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        end = _added_token(vocabulary.get(END_OF_TEXT), content=END_OF_TEXT, special=True)
        return cls(
            {
                "version": "1.0",
                "added_tokens": [end] if END_OF_TEXT in vocabulary else [],
                "normalizer": None,
                "pre_tokenizer": level,
                "post_processor": None,
                "decoder": level,
                "model": {"type": "BPE", "vocab": vocabulary, "merges": list(merges)},
            }
        )

    @classmethod
    def single_bytes(cls) -> Self:
        """`corpus.Bytes` in this format, which spells invisible bytes with letters above 255."""
        stand_ins = map(chr, range(256, 512))
        is_visible = lambda letter: letter.isprintable() and letter != " "
        letters = [c if is_visible(c) else next(stand_ins) for c in map(chr, range(256))]
        return cls.byte_pairs({letter: byte for byte, letter in enumerate(letters)}, [])

    def extended(self, added: dict[int, dict[str, Any]], settings: dict[str, Any]) -> Self:
        """With the added tokens, by id, and the settings that transformers keeps in other files."""
        tokens = {token["id"]: token for token in self.document.get("added_tokens") or []}
        for index, token in added.items():
            if (
                tokens.setdefault(index, _added_token(index, **token))["content"]
                != token["content"]
            ):
                raise ValueError(f"{token['content']!r} has the id {index} of another token")
        ordered = [tokens[index] for index in sorted(tokens)]
        extended = type(self)(self.document | {"added_tokens": ordered}, settings)
        for index, token in added.items():  # The library numbers them itself.
            if (found := extended.id_of(token["content"])) != index:
                raise ValueError(f"{token['content']!r} has the id {index}, but would get {found}")
        return extended

    def id_of(self, token: str | None) -> int | None:
        return self._inner.token_to_id(token) if token else None

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._inner.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, tokens: list[int]) -> str:
        return self._inner.decode(tokens, skip_special_tokens=False)


def _added_token(index: int | None, **fields: Any) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return flags | {"id": index} | fields
