"""Tiny language models, and batches for them."""

import functools
import json

import jax
import numpy as np
import tokenizers
from jax.extend.core import jaxprs_in_params

from jaxoffload import llm
from jaxoffload._compat import jaxprs

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 270,
}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 2}
GPT2 |= {"n_positions": 48, "vocab_size": 270}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 3.0, 9.0]}
SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
SMALL_IDS = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 0}


def tiny(model_type, layers=2, **settings):
    return LLAMA | SMALL_IDS | {"model_type": model_type, "num_hidden_layers": layers} | settings


def wrapped(model_type, text, **vision):
    """With a vision tower, as on the hub."""
    vision |= {"hidden_size": 8, "intermediate_size": 8}
    return {"model_type": model_type, "text_config": text, "vision_config": vision}


TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN3_5 = tiny("qwen3_5_text", 5, head_dim=16, layer_types=[DELTA, FULL] * 2 + [DELTA])
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
GEMMA3 = tiny("gemma3_text", 3, head_dim=8, sliding_window=9, sliding_window_pattern=2)
GEMMA3 |= {"query_pre_attn_scalar": 5, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = tiny("gemma4_text", head_dim=8, global_head_dim=16, sliding_window=9)
GEMMA4 |= {"vocab_size_per_layer_input": 270, "final_logit_softcapping": 2.0}
SHARING = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
SHARING |= {"hidden_size_per_layer_input": 4, "use_double_wide_mlp": True}
ONE_PROJECTION = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2}
QWEN3_5_MOE |= {"layer_types": [DELTA, FULL], "shared_expert_intermediate_size": 10}
MINISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}

# One line for each family, with the settings that tell it from the others.
TINY = {
    "gpt2": GPT2 | {"n_inner": 24, "bos_token_id": 256, "eos_token_id": 256},
    "llama3": LLAMA
    | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}, "head_dim": 16}
    | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "rope_scaling": YARN},
    "qwen3": LLAMA
    | {"model_type": "qwen3", "head_dim": 8}
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3_5": wrapped(
        "qwen3_5", QWEN3_5, depth=1, num_heads=2, out_hidden_size=16, num_position_embeddings=4
    ),
    "gemma3": wrapped("gemma3", GEMMA3, **TOWER) | {"mm_tokens_per_image": 1},
    "gemma4": wrapped(
        "gemma4",
        GEMMA4 | SHARING,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=4,
        position_embedding_size=4,
    ),
    "gemma4_text": GEMMA4 | ONE_PROJECTION | {"hidden_size_per_layer_input": 0},
    "gemma4_unified": wrapped(
        "gemma4_unified",
        tiny("gemma4_unified_text", head_dim=8, global_head_dim=16, sliding_window=9)
        | ONE_PROJECTION
        | {"final_logit_softcapping": 2.0},
        patch_size=2,
        mm_embed_dim=8,
        output_proj_dims=8,
        mm_posemb_size=4,
    ),
    "olmo3": tiny("olmo3", layer_types=[SLIDING, FULL], sliding_window=9, rope_scaling=YARN),
    "smollm3": tiny("smollm3", no_rope_layer_interval=2),
    "granite": tiny(
        "granite",
        attention_multiplier=0.3,
        embedding_multiplier=3,
        residual_multiplier=0.22,
        logits_scaling=0.7,
    ),
    "phi3": tiny(
        "phi3",
        num_attention_heads=2,
        sliding_window=70,
        rope_scaling=LONGROPE,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=64,
    ),
    "ministral3": wrapped(
        "mistral3", tiny("ministral3", head_dim=8, rope_parameters=MINISTRAL_ROPE), **TOWER
    ),
}
MIXTURES = {
    "granitemoe": TINY["granite"] | {"model_type": "granitemoe"} | LOCAL_EXPERTS,
    "qwen3_moe": tiny("qwen3_moe", 3, head_dim=8, mlp_only_layers=[0], norm_topk_prob=True)
    | EXPERTS,
    "olmoe": tiny("olmoe", num_experts=6, num_experts_per_tok=2),
    "mixtral": tiny("mixtral", sliding_window=7) | LOCAL_EXPERTS,
    "qwen3_5_moe": TINY["qwen3_5"] | {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE},
    "gemma4_moe": TINY["gemma4_text"] | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    "gpt_oss": tiny("gpt_oss", head_dim=8, sliding_window=9, swiglu_limit=0.8, hidden_size=32)
    | LOCAL_EXPERTS
    | {"intermediate_size": 32},
}
TINY |= MIXTURES
LARGE = {
    "Qwen3.5-9B": {"model_type": "qwen3_5_text"},  # The defaults are its shapes.
    "Gemma 3 12B": {"model_type": "gemma3_text", "num_hidden_layers": 48, "hidden_size": 3840}
    | {"intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"sliding_window": 1024},
}
TEMPLATE = """{% for m in messages %}
{% if m.role == 'tool' %}{{ raise_exception('no tools\nhere') }}{% endif %}
{{ m.role }}: {{ m.content + eos_token }}{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
CHAT = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}]


def tokenizer():
    """One token for each byte, then <|endoftext|> as 256."""
    letters = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), "<|endoftext|>"]
    pairs = tokenizers.ByteLevelBPETokenizer({letter: i for i, letter in enumerate(letters)}, [])
    pairs.add_special_tokens(letters[-1:])
    document = json.loads(pairs.to_str())
    settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    return llm.Tokenizer(document, settings, {"eos_token_id": [7, 256], "max_new_tokens": 9})


def weights(model, seed=0):
    """Large enough that each leaf, norms and biases included, shows in the logits."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), model.shapes())


def read(folder):
    return jax.tree.map(np.asarray, llm.load(folder)[1])


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def packed(lengths, vocabulary=270):
    """A batch with examples of these lengths in each row. About a quarter does not count."""
    rng = np.random.default_rng(1)
    segments = np.array([np.repeat(np.arange(len(row)), row) for row in lengths], "i4")
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in lengths], "i4")
    tokens, targets = rng.integers(vocabulary, size=(2, *segments.shape), dtype="i4")
    counts = rng.random(segments.shape) < 0.75
    return {
        "tokens": tokens,
        "targets": np.where(counts, targets, -100),
        "weights": counts.astype("f4"),
        "segments": segments,
        "positions": positions,
    }


def multiplications(jaxpr):
    """In all the products of a program, with each loop's counted as often as it runs."""
    total = 0
    for eqn in jaxprs.opened(jaxpr)[0].eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            depth = np.prod([eqn.invars[0].aval.shape[axis] for axis in summed], dtype=int)
            total += eqn.outvars[0].aval.size * depth
        inner = sum(map(multiplications, jaxprs_in_params(eqn.params)))
        total += inner * eqn.params.get("length", 1)
    return total


def check_grouped_product(multiply, loads, rows, sizes, inputs_first, dtype):
    """Every element against float64, with and without a sum. The last load is of no expert."""
    rng, bounds = np.random.default_rng(0), np.cumsum([0, *loads[:-1]], dtype=np.int32)
    x, d_y = (rng.normal(size=(rows, size)).astype(dtype) for size in sizes)
    matrices, total = rng.normal(size=(2, len(loads) - 1, *sizes)).astype(dtype)
    is_own = (bounds[:-1] <= np.arange(rows)[:, None]) & (np.arange(rows)[:, None] < bounds[1:])
    exact = lambda spec, *x: np.einsum(spec, is_own, *map(np.float64, x), optimize=True)
    lay = lambda x: x if inputs_first else x.swapaxes(1, 2)
    y, d_x = exact("rg,ri,gio->ro", x, matrices), exact("rg,ro,gio->ri", d_y, matrices)
    d_matrices = lay(exact("rg,ri,ro->gio", x, d_y))

    for so_far in (None, np.float32(lay(total))):
        got = _both_ways(multiply, inputs_first, x, lay(matrices), bounds, so_far, d_y)
        want = y, d_x, d_matrices if so_far is None else d_matrices + so_far
        for ours, theirs in zip(got, want, strict=True):
            rounding = float(jax.numpy.finfo(ours.dtype).eps) / 2
            np.testing.assert_allclose(np.float64(ours), theirs, rounding, 1e-4)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _both_ways(multiply, inputs_first, x, matrices, bounds, total, d_y):
    run = lambda x, matrices, total: multiply(x, matrices, bounds, total, inputs_first)
    y, backward = jax.vjp(run, x, matrices, total)
    d_x, d_matrices, new_total = backward(d_y)
    return y, d_x, d_matrices if total is None else new_total
