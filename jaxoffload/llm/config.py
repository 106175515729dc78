"""What the decoder computes, in our own words."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3 slows the rotations whose wavelength is long beside the original context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings."""

    theta: float
    scaling: Llama3Scaling | None = None


@dataclass(frozen=True)
class Config:
    """The architecture of a model, as read from its config.json.

    Attributes:
        family: "llama", "mistral", "qwen2", "qwen3" or "gpt2". GPT-2 has layer norms, one matrix
            for queries, keys and values, and a plain MLP. The rest have RMS norms and a gated MLP.
        heads, kv_heads: Query heads, and the key and value heads that groups of them share.
        context: The longest example that the model was made for.
        tied: Whether the embedding is also the output head.
        rope: None if positions are learned, which limits a row to `context` tokens.
        window: How many tokens each one sees, itself included. None for all before it.
        qk_norm: Whether each head's queries and keys are normalized.
    """

    family: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    tied: bool
    rope: Rope | None = None
    window: int | None = None
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
