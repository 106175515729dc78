"""The config.json of some real models, as far as it gives their shapes."""

from typing import Any

_SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_SIZES += ["num_key_value_heads", "vocab_size"]


def _config(kind: str, sizes: tuple[int, ...], **others: Any) -> dict[str, Any]:
    common = {"model_type": kind, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    return common | dict(zip(_SIZES, sizes, strict=True)) | others


SHAPES = {
    "llama-8b": _config("llama", (4096, 14336, 32, 32, 8, 128256)),
    "qwen3.5-9b": _config("qwen3_5_text", (4096, 12288, 32, 16, 4, 248320)),
    "gemma3-12b": _config("gemma3_text", (3840, 15360, 48, 16, 8, 262208), sliding_window=1024),
}
PERIODS = {"llama-8b": 2, "qwen3.5-9b": 4, "gemma3-12b": 6}  # After which the kinds repeat.
