"""What a step takes on one GPU, without a compiler. It errs on the high side of what XLA needs."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxoffload.llm import Model, blockwise, cross_entropy

SPARE_BYTES = 256 << 20  # The workspaces of cuBLAS and cuDNN.


class DeviceUse(NamedTuple):
    """Bytes at the step's peak."""

    weights: int
    activations: int  # With the gradients that have not left yet.
    logits: int


@functools.lru_cache(256)
def device_use(model: Model, rows: int, length: int, dtype: str, is_streamed: bool) -> DeviceUse:
    """For `rows` on this GPU."""
    config, shapes, size = model.config, model.shapes(), np.dtype(dtype).itemsize
    count = lambda tree: sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
    layer, table = count(shapes["blocks"]) // config.layers, config.vocabulary * config.width
    tokens, queries = rows * length, config.heads * config.head_dim

    # Streamed, one layer computes while the next arrives, and backward needs the head.
    weights = size * (2 * layer + table if is_streamed else count(shapes))
    logits = tokens * min(config.vocabulary, cross_entropy.CHUNK) * (4 + size)
    inputs = config.layers * tokens * config.width * size  # That each layer is recomputed from.
    scores = rows * config.heads * min(length, blockwise.BLOCK) ** 2 * 12
    mask = rows * length**2 * size  # cuDNN reads one in place of the scores.
    in_layer = tokens * size * (4 * config.mlp_width + 6 * config.width + 6 * queries)
    in_layer += max(scores, mask) + 2 * layer * size
    # The head's gradient is joined from its chunks, and the embedding's is summed in float32.
    at_ends = table * (4 + size) + 8 * tokens * config.width
    waiting = table * size * config.tied  # The head's gradient, for the embedding's.
    # The logits are gone before the first layer's backward.
    activations = inputs + waiting + max(in_layer - logits, at_ends) + SPARE_BYTES
    return DeviceUse(weights, activations, logits)
