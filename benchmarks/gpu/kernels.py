"""Each of our kernels against cuDNN and the plain form: forward and backward, on two rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import SHAPES
from jaxoffload import llm
from jaxoffload.llm.network import trials

LENGTH, TINY_LENGTH = 4096, 70
MODELS = ("llama-8b", "qwen3.5-9b", "gemma3-12b", "qwen3-30b-a3b", "gpt-oss-20b")
TINY = SHAPES["qwen3.5-35b-a3b"] | {"hidden_size": 64, "num_hidden_layers": 4, "head_dim": 16}
TINY |= {"moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
TINY |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def compare(is_tiny: bool) -> dict[str, Any]:
    """Milliseconds, or why an implementation cannot be used. Ours must be usable."""
    documents = {"tiny": TINY} if is_tiny else {name: SHAPES[name] for name in MODELS}
    length = TINY_LENGTH if is_tiny else LENGTH
    dtype, findings = np.dtype(jnp.bfloat16), dict[str, Any]()
    for model, document in documents.items():
        for contest in trials.contests(llm.describe(document).config):
            for name in contest.implementations if contest.shapes else ():
                obstacle = contest.obstacle(name, length, dtype)
                key = f"{model}, {name} {contest.title}"
                findings[key] = obstacle or 1e3 * contest.seconds(name, length, dtype)
                if obstacle and name == "fused":
                    is_absent = obstacle == "JAX sees no GPU" or "Triton" in obstacle
                    findings["skipped" if is_absent else "error"] = f"{key}: {obstacle}"
    return findings
