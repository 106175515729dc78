"""The model families, as tables: the parts of their blocks, and the names in their files."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jaxoffload.llm.network.rope import Rope


class Naming(NamedTuple):
    """Where a text model's tensors are in its files."""

    prefix: str  # Before each name but the head's.
    head: str = "lm_head.weight"
    experts: str | None = None  # One of the family's `layouts`. By default the first.


@dataclass(frozen=True)
class Family:
    """One `model_type`. Loading and export read the same tables.

    Attributes:
        settings: For a field of `Config` or `Layer`, its attribute in the config of `transformers`.
        fixed: The fields of `Config` that all models of the family share.
        derived: From the config of `transformers`, the fields that take some arithmetic.
        layer_changes: From that config, a layer's number and the `Layer`, its fields that differ.
        mlp: From that config and a layer's number, its kind of MLP.
        only: The attributes of which we implement only these values.
        allowed: The keys of `config.REFUSED` that do no harm here.
        rope_keys: What its `rope_parameters` may have besides the usual.
        modules: Their name for each of our modules or lone weights. Our matrices lie as theirs do.
            A key such as "router.weight" gives that weight's whole name.
        layouts: More of those, for each way to store experts, with the hub's usual one first. If
            each expert has its own tensors, a tuple names them, with a place for its number.
        namings: The usual one first.
        layer: Before the names within a layer, with a place for its number.
        buffers: The endings of stored tensors that hold no weights, and are dropped.
        untrained: A pattern for stored tensors that we do not use, and an export passes on.
    """

    settings: dict[str, str]
    only: dict[str, tuple[object, ...]]
    modules: dict[str, str]
    fixed: dict[str, object] = field(default_factory=dict)
    derived: Callable[[Any], dict[str, object]] = lambda theirs: {}
    layer_changes: Callable[[Any, int, Any], dict[str, Any]] = lambda theirs, number, layer: {}
    mlp: Callable[[Any, int], str] = lambda theirs, number: "dense"
    layouts: dict[str, dict[str, str | tuple[str, ...]]] = field(default_factory=dict)
    allowed: tuple[str, ...] = ()
    rope_keys: tuple[str, ...] = ()
    namings: tuple[Naming, ...] = (Naming("model."),)
    layer: str = "layers.{}."
    buffers: tuple[str, ...] = (".rotary_emb.inv_freq",)
    untrained: str = "(?!)"

    def tensor_names(self, naming: Naming, keys: list[str], layer: int | None = None) -> list[str]:
        """Their names for the weight at this path, which starts within the layer if there is one.

        Names with a place for a number are those of one expert's parts.
        """
        if keys == ["head"]:
            return [naming.head]
        layout = self.layouts[naming.experts or next(iter(self.layouts))] if self.layouts else {}
        modules = {**self.modules, **layout}
        if (names := modules.get(".".join(keys))) is None:
            names = f"{modules[keys[0]]}.{'bias' if keys[-1] == 'bias' else 'weight'}"
        start = naming.prefix + ("" if layer is None else self.layer.format(layer))
        return [start + name for name in ([names] if isinstance(names, str) else names)]


class Wrapper(NamedTuple):
    """A `model_type` whose `text_config` we train. An export passes the rest of it on."""

    families: tuple[str, ...]  # The default first.
    namings: tuple[Naming, ...]
    only: dict[str, tuple[object, ...]] = {}  # noqa: RUF012
    is_usually_tied: bool = True  # In the published models whose config.json does not say.


_ROTARY = Family(
    modules={
        "tokens": "embed_tokens",
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp_gate": "mlp.gate_proj",
        "mlp_in": "mlp.up_proj",
        "mlp_out": "mlp.down_proj",
        "final_norm": "norm",
    },
    settings={
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "mlp_width": "intermediate_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "vocabulary": "vocab_size",
        "context": "max_position_embeddings",
        "norm_eps": "rms_norm_eps",
    },
    only={
        "hidden_act": ("silu",),
        "attention_dropout": (0.0,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "use_bidirectional_attention": (False,),
    },
)
_GPT2 = Family(
    namings=(Naming("transformer."),),
    layer="h.{}.",
    modules={
        "tokens": "wte",
        "positions": "wpe.weight",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "attention_out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp_in": "mlp.c_fc",
        "mlp_out": "mlp.c_proj",
        "final_norm": "ln_f",
    },
    buffers=(".attn.bias", ".attn.masked_bias"),
    settings={
        "layers": "n_layer",
        "width": "n_embd",
        "mlp_width": "n_inner",
        "heads": "n_head",
        "vocabulary": "vocab_size",
        "context": "n_positions",
        "norm_eps": "layer_norm_epsilon",
    },
    fixed={"norm": "layer", "linear": "dense", "projection": "fused", "mlp": "gelu"}
    | dict.fromkeys(("learned_positions", "qkv_bias", "attention_out_bias", "mlp_bias"), True),
    only={
        "activation_function": ("gelu_new",),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
)


def _like(base: Family, **changes: Any) -> Family:
    """Tables are added to, and all else is replaced."""
    for key, value in changes.items():
        if isinstance(value, dict):
            changes[key] = getattr(base, key) | value
    return replace(base, **changes)


def _still_layers(theirs: Any, number: int, layer: Any) -> dict[str, Any]:
    """Frequencies of zero leave a layer without positions."""
    still = Rope((0.0,) * len(layer.rope.frequencies))
    return {} if theirs.no_rope_layers[number] else {"rope": still}


def _sharing_layers(theirs: Any, number: int, layer: Any) -> dict[str, Any]:
    """The last layers read the keys and values of the last one of their type that has its own."""
    reuses = number >= theirs.num_hidden_layers - theirs.num_kv_shared_layers
    return {
        "shares": theirs.layer_types[number] if theirs.num_kv_shared_layers else None,
        "reuses": reuses,
        "keys_are_values": theirs.attention_k_eq_v and layer.window is None,
        "mlp_width": layer.mlp_width * (2 if reuses and theirs.use_double_wide_mlp else 1),
    }


_BIAS = {"qkv_bias": "attention_bias", "attention_out_bias": "attention_bias"}
_MLP_BIAS = {"mlp_bias": "mlp_bias"}
_WINDOW = {"window": "sliding_window"}
_PADDING = {"padding_id": "pad_token_id"}
_NO_MLP_BIAS: dict[str, tuple[object, ...]] = {"mlp_bias": (False,)}
_NO_BIAS = _NO_MLP_BIAS | {"attention_bias": (False,)}
_POST_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_NESTED = Naming("model.language_model.")
_BESIDE = Naming("language_model.model.", "language_model.lm_head.weight")

_GEMMA = _like(
    _ROTARY,
    settings=_BIAS | _WINDOW | _PADDING | {"logit_cap": "final_logit_softcapping"},
    fixed={"mlp": "geglu", "post_norms": True, "qk_norm": "head"},
    only={
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (None,),
    },
    modules=_POST_NORMS,
)
_GEMMA4 = _like(
    _GEMMA,
    fixed={"score_scale": 1.0, "value_norm": True, "layer_scale": True},
    derived=lambda theirs: {"embedding_scale": theirs.hidden_size**0.5},
    layer_changes=_sharing_layers,
    only={"use_bidirectional_attention": ("vision",)},
    allowed=("per_layer_config",),
    modules={"layer_scale": "layer_scalar"},
    untrained=r".*\.self_attn\.[kv]_(proj|norm)\..*",  # Of layers that reuse another's.
)
_GRANITE = _like(
    _ROTARY,
    settings=_BIAS
    | _PADDING
    | {
        "score_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    },
    only={"sliding_window": (None,)},
)
_QWEN3_5 = _like(
    _ROTARY,
    settings=_BIAS
    | _PADDING
    | {
        "conv_width": "linear_conv_kernel_dim",
        "delta_key_heads": "linear_num_key_heads",
        "delta_value_heads": "linear_num_value_heads",
        "delta_key_dim": "linear_key_head_dim",
        "delta_value_dim": "linear_value_head_dim",
    },
    fixed={"norm": "offset", "projection": "gated", "qk_norm": "head"},
    only=_NO_MLP_BIAS | {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},
    # A text token has the same position along all three of M-RoPE's axes.
    rope_keys=("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    modules={
        "delta_qkv": "linear_attn.in_proj_qkv",
        "delta_gate": "linear_attn.in_proj_z",
        "delta_strength": "linear_attn.in_proj_b",
        "delta_decay": "linear_attn.in_proj_a",
        "delta_norm": "linear_attn.norm",
        "delta_out": "linear_attn.out_proj",
        "convolution": "linear_attn.conv1d.weight",
        "decay_log": "linear_attn.A_log",
        "decay_bias": "linear_attn.dt_bias",
    },
    namings=(Naming("model."), _NESTED),
    untrained=r"mtp\..*|model\.visual\..*",
)


def _fused_experts(module: str) -> dict[str, Any]:
    """As `transformers` holds them."""
    into, out = f"{module}.gate_up_proj", f"{module}.down_proj"
    weights = {"experts_in.weight": into, "experts_out.weight": out}
    return weights | {"experts_in.bias": f"{into}_bias", "experts_out.bias": f"{out}_bias"}


def _each_expert(module: str, gate: str, up: str, down: str) -> dict[str, Any]:
    own = lambda name: f"{module}.{{}}.{name}.weight"
    return {"experts_in.weight": (own(gate), own(up)), "experts_out.weight": (own(down),)}


def _sparse_steps(theirs: Any, number: int) -> str:
    is_dense = number in theirs.mlp_only_layers or (number + 1) % theirs.decoder_sparse_step
    return "dense" if is_dense else "sparse"


_ALL_SPARSE = lambda theirs, number: "sparse"
_EXPERTS = {"experts": "num_experts", "experts_per_token": "num_experts_per_tok"}
_EXPERTS |= {"expert_width": "moe_intermediate_size"}
_LOCAL_EXPERTS = _EXPERTS | {"experts": "num_local_experts", "expert_width": "intermediate_size"}
_RENORMALIZES = {"renormalizes": "norm_topk_prob"}
_FUSED = _fused_experts("mlp.experts") | {"router": "mlp.gate"}
_EACH = _each_expert("mlp.experts", "gate_proj", "up_proj", "down_proj") | {"router": "mlp.gate"}

FAMILIES = {
    "gpt2": _GPT2,
    "llama": _like(_ROTARY, settings=_BIAS | _MLP_BIAS, only={"sliding_window": (None,)}),
    "mistral": _like(_ROTARY, settings=_WINDOW, only=_NO_BIAS),
    "qwen2": _like(
        _ROTARY,
        settings=_WINDOW,
        fixed={"qkv_bias": True},
        only=_NO_MLP_BIAS | {"attention_bias": (True,)},
    ),
    "qwen3": _like(_ROTARY, settings=_BIAS | _WINDOW, fixed={"qk_norm": "head"}, only=_NO_MLP_BIAS),
    "qwen3_5_text": _QWEN3_5,
    "gemma3_text": _like(
        _GEMMA,
        fixed={"norm": "offset"},
        derived=lambda theirs: {
            "embedding_scale": theirs.hidden_size**0.5,
            "score_scale": theirs.query_pre_attn_scalar**-0.5,
        },
    ),
    "gemma4_unified_text": _GEMMA4,
    "gemma4_text": _like(
        _GEMMA4,
        settings={
            "layer_embedding": "hidden_size_per_layer_input",
            "layer_vocabulary": "vocab_size_per_layer_input",
        }
        | _EXPERTS
        | {"experts_per_token": "top_k_experts"},
        mlp=lambda theirs, number: "beside_an_mlp" if theirs.enable_moe_block else "dense",
        allowed=("per_layer_config", "enable_moe_block"),
        layouts={"fused": _fused_experts("experts")},
        modules={
            "layer_tokens": "embed_tokens_per_layer",
            "layer_projection": "per_layer_model_projection",
            "layer_projection_norm": "per_layer_projection_norm",
            "embedding_gate": "per_layer_input_gate",
            "embedding_out": "per_layer_projection",
            "embedding_post_norm": "post_per_layer_input_norm",
            "router": "router.proj",
            "router_norm.scale": "router.scale",
            "expert_scales": "router.per_expert_scale",
            "dense_post_norm": "post_feedforward_layernorm_1",
            "experts_norm": "pre_feedforward_layernorm_2",
            "experts_post_norm": "post_feedforward_layernorm_2",
        },
    ),
    "olmo3": _like(
        _ROTARY,
        settings=_BIAS | _WINDOW | _PADDING,
        fixed={"pre_norms": False, "post_norms": True, "qk_norm": "token"},
        modules=_POST_NORMS,
    ),
    "smollm3": _like(
        _ROTARY, settings=_BIAS | _MLP_BIAS | _WINDOW | _PADDING, layer_changes=_still_layers
    ),
    "granite": _like(_GRANITE, settings=_MLP_BIAS),
    "phi3": _like(
        _ROTARY,
        settings=_WINDOW | _PADDING,
        fixed={"projection": "fused", "mlp": "fused_swiglu"},
        only=_NO_BIAS
        | {"resid_pdrop": (0.0,), "embd_pdrop": (0.0,)}
        | {"lm_head_bias": (False,), "layer_types": (None,)},
        allowed=("auto_map",),  # From before `transformers` had this family, which it now prefers.
        rope_keys=("partial_rotary_factor",),
        modules={"qkv": "self_attn.qkv_proj", "mlp_in": "mlp.gate_up_proj"},
    ),
    "ministral3": _like(
        _ROTARY,
        settings=_WINDOW | _PADDING,
        only=_NO_BIAS | {"layer_types": (None,)},
        rope_keys=("llama_4_scaling_beta", "max_position_embeddings"),
    ),
    "granitemoe": _like(
        _GRANITE,
        settings=_LOCAL_EXPERTS,
        mlp=_ALL_SPARSE,
        layouts={
            "linear": {
                "experts_in": "block_sparse_moe.input_linear",
                "experts_out": "block_sparse_moe.output_linear",
                "router": "block_sparse_moe.router.layer",
            },
            "fused": _fused_experts("block_sparse_moe.experts")
            | {"router": "block_sparse_moe.router"},
        },
    ),
    "qwen3_moe": _like(
        _ROTARY,
        settings=_BIAS | _WINDOW | _PADDING | _EXPERTS | _RENORMALIZES,
        fixed={"qk_norm": "head"},
        only={"layer_types": (None,)},
        mlp=_sparse_steps,
        layouts={"each": _EACH, "fused": _FUSED},
    ),
    "olmoe": _like(
        _ROTARY,
        settings=_BIAS | _PADDING | _LOCAL_EXPERTS | _RENORMALIZES | {"experts": "num_experts"},
        fixed={"qk_norm": "token"},
        only=dict.fromkeys(("clip_qkv", "sliding_window", "layer_types"), (None,)),
        mlp=_ALL_SPARSE,
        layouts={"each": _EACH, "fused": _FUSED},
    ),
    "mixtral": _like(
        _ROTARY,
        settings=_WINDOW | _PADDING | _LOCAL_EXPERTS,
        only=_NO_BIAS | {"router_jitter_noise": (0.0,), "layer_types": (None,)},
        mlp=_ALL_SPARSE,
        layouts={
            "each": _each_expert("block_sparse_moe.experts", "w1", "w3", "w2")
            | {"router": "block_sparse_moe.gate"},
            "fused": _FUSED,
        },
    ),
    "qwen3_5_moe_text": _like(
        _QWEN3_5,
        settings=_EXPERTS | {"mlp_width": "shared_expert_intermediate_size"},
        mlp=lambda theirs, number: "with_shared_expert",
        modules={
            "mlp_gate": "mlp.shared_expert.gate_proj",
            "mlp_in": "mlp.shared_expert.up_proj",
            "mlp_out": "mlp.shared_expert.down_proj",
            "shared_gate": "mlp.shared_expert_gate",
        },
        layouts={"fused": _FUSED, "each": _EACH},
    ),
    "gpt_oss": _like(
        _ROTARY,
        settings=_BIAS
        | _WINDOW
        | _PADDING
        | _LOCAL_EXPERTS
        | {"gate_limit": "swiglu_limit", "gate_slope": "swiglu_alpha"},
        fixed={"mlp": "clamped", "mlp_bias": True, "sinks": True, "experts_inputs_first": True},
        mlp=_ALL_SPARSE,
        modules={"sinks": "self_attn.sinks"},
        layouts={"fused": _FUSED | {"router": "mlp.router"}},
    ),
}

WRAPPERS = {
    "qwen3_5": Wrapper(("qwen3_5_text",), (_NESTED,)),
    "qwen3_5_moe": Wrapper(("qwen3_5_moe_text",), (_NESTED,)),
    # Its own head would leave the logits uncapped.
    "gemma3": Wrapper(("gemma3_text",), (_BESIDE, _NESTED), {"final_logit_softcapping": (None,)}),
    "gemma4": Wrapper(("gemma4_text",), (_NESTED,)),
    "gemma4_unified": Wrapper(("gemma4_unified_text",), (_NESTED,)),
    "mistral3": Wrapper(("mistral", "ministral3"), (_BESIDE, _NESTED), is_usually_tied=False),
}


def namings_of(model_type: str) -> tuple[Naming, ...]:
    return (WRAPPERS.get(model_type) or FAMILIES[model_type]).namings


def naming_in_memory(model_type: str) -> Naming:
    """That of a model which `transformers` has loaded."""
    naming = _NESTED if model_type in WRAPPERS else FAMILIES[model_type].namings[0]
    return naming._replace(experts="fused")
