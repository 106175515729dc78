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
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8}
_GPT_OSS = {"head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4}
_GEMMA4 = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
_GEMMA4 |= {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
MIXTURES = {
    "qwen3-30b-a3b": _config("qwen3_moe", (2048, 6144, 48, 32, 4, 151936), head_dim=128)
    | _EXPERTS
    | {"moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3.5-35b-a3b": _config("qwen3_5_moe_text", (2048, 512, 40, 16, 2, 248320), head_dim=256)
    | _EXPERTS
    | {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "gemma4-26b-a4b": _config("gemma4_text", (2816, 2112, 30, 16, 8, 262144), **_GEMMA4),
    "gpt-oss-20b": _config("gpt_oss", (2880, 2880, 24, 64, 8, 201088), num_local_experts=32)
    | _GPT_OSS,
    "gpt-oss-120b": _config("gpt_oss", (2880, 2880, 36, 64, 8, 201088), num_local_experts=128)
    | _GPT_OSS,
}
SHAPES |= MIXTURES
# After so many layers their kinds repeat, if not after two.
PERIODS = {"qwen3.5-9b": 4, "gemma3-12b": 6, "qwen3.5-35b-a3b": 4, "gemma4-26b-a4b": 6}
