"""A step's memory by formula, to decide which layouts the compiler is asked about."""

import functools
import math

import jax
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.fit.layouts import Estimate, Layout
from jaxoffload.llm.config import Config
from jaxoffload.llm.model import Model
from jaxoffload.llm.network import attention, blockwise, cross_entropy, tiles

WORKSPACE_BYTES = 256 << 20  # Of cuBLAS and cuDNN.


@functools.lru_cache(256)
def device_use(model: Model, rows: int, length: int, layout: Layout) -> Estimate:
    """For `rows` on this GPU, without the rings. It errs on the high side of what XLA needs."""
    dtype, is_streamed = layout.dtype, layout.stream_params
    config, shapes, size = model.config, model.shapes(), np.dtype(dtype).itemsize
    scans = [[_count(shapes[x.name]) // len(x.numbers) for x in scan] for scan in config.scans]
    layer = max(map(max, scans))
    # On the pinned route a whole period travels together. One layer at a time has float32 sums.
    period = size * (layer if layout.transfer == "direct" else max(map(sum, scans)))
    sums = 4 * layer
    own_embeddings = config.layers * config.layer_embedding
    table = size * (config.vocabulary * config.width + config.layer_vocabulary * own_embeddings)
    tokens = rows * length
    hidden = tokens * size * config.width
    # The pinned route fetches a layer ahead, and holds a gradient until it has been copied. The
    # direct one, which offloading implies, has its rings for both.
    may_be_pinned = not layout.offload_activations

    weights = (1 + may_be_pinned) * period + table if is_streamed else size * _count(shapes)
    tiling = cross_entropy.tiling_for(rows, length, config.width)
    tile = tiling.size if tiling else tokens
    logits = tile * min(config.vocabulary, cross_entropy.CHUNK) * (4 + size)
    # The head's gradient is joined from its chunks, and the hidden states' is summed in float32.
    at_ends = weights + table * (1 if is_streamed else 2) + logits
    at_ends += 5 * hidden // 2 + 4 * tokens * config.width

    in_layers = weights - table * is_streamed + period
    in_layers += table * (config.tied or may_be_pinned)  # The head's gradient.
    is_fused = bool(model.implementations and model.implementations.attention == "fused")
    in_layers += _layer_bytes(config, rows, length, size, sums, is_fused)

    peak = max(at_ends, in_layers) + 3 * tokens * size * own_embeddings + WORKSPACE_BYTES
    activations, kept = peak - weights - logits, kept_bytes(model, rows, length, dtype)
    if layout.offload_activations:
        return Estimate(weights, activations, logits, kept)
    return Estimate(weights, activations + kept, logits)


def kept_bytes(model: Model, rows: int, length: int, dtype: str) -> int:
    """The layers' inputs, from which backward recomputes them. Offloaded, they lie on the host."""
    return rows * length * model.config.layers * model.config.width * np.dtype(dtype).itemsize


def _layer_bytes(
    config: Config, rows: int, length: int, size: int, sums: int, is_fused: bool
) -> int:
    """The temporaries of one layer's backward, with `sums` bytes for each loop over tiles."""
    most, hidden = tiles.most_tokens(config.width), rows * length * size * config.width
    tile_rows = tiles.best_size(rows, max(most // length, 1))
    total = sums + 9 * hidden // 2 if tile_rows else 0
    rows = tile_rows or rows

    mlp_width = max(x.mlp_width * (x.mlp != "sparse") for x in config.all_layers)
    # Each of a token's experts has a copy of it, and hidden features of its own.
    routed = config.experts_per_token * (3 * config.width + 6 * config.expert_width)
    mixed = config.heads * max(x.head_dim for x in config.all_layers)
    # The delta net has float32 temporaries, and keeps a state for each chunk.
    mixed = max(mixed, 3 * config.delta_value_heads * config.delta_value_dim)
    tokens = rows * length
    if length > tiles.LONG_ROW * most:  # Only the mixer sees the whole row.
        total += sums + tokens * size * (6 * mixed + (1 if tile_rows else 4) * config.width)
        tokens = most
    total += tokens * size * (4 * mlp_width + routed + 6 * config.width + 6 * mixed)
    if is_fused:
        return total

    scores = config.heads * min(length, blockwise.BLOCK) ** 2 * 12
    # cuDNN reads a mask in place of the scores.
    mask = rows * length**2 * size * (length <= attention.CUDNN_MAX_LENGTH)
    return total + max(scores, mask)


@functools.lru_cache(16)
def parameters(model: Model) -> int:
    return _count(model.shapes())


def _count(shapes: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
