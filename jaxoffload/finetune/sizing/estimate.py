"""A step's memory and time by formula, to decide which layouts the compiler is asked about."""

import functools
import math

import jax
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.fit.jobs import Estimate, Layout
from jaxoffload.llm.config import Config
from jaxoffload.llm.model import Model
from jaxoffload.llm.network import attention, blockwise, cross_entropy, tiles

WORKSPACE_BYTES = 256 << 20  # Of cuBLAS and cuDNN.

# From the run on an H200 in docs/measurements.md. Only their ratios count, to order layouts.
FLOPS = 400e12  # Of forward and backward, without what is recomputed.
LINK_BYTES_PER_SECOND = 50e9
UPDATE_SECONDS = 0.23e-9  # For each parameter.
STREAMING_SLOWDOWN = 1.085
# Inferred: adding a gradient to a sum moves a third of an update's bytes, and a launch is not free.
ADDING_SECONDS, LAUNCH_SECONDS = UPDATE_SECONDS / 3, 1e-3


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
    in_layers += _layer_bytes(config, rows, length, size, sums)

    peak = max(at_ends, in_layers) + 3 * tokens * size * own_embeddings + WORKSPACE_BYTES
    activations, kept = peak - weights - logits, kept_bytes(model, rows, length, dtype)
    if layout.offload_activations:
        return Estimate(weights, activations, logits, kept)
    return Estimate(weights, activations + kept, logits)


def kept_bytes(model: Model, rows: int, length: int, dtype: str) -> int:
    """The layers' inputs, from which backward recomputes them. Offloaded, they lie on the host."""
    return rows * length * model.config.layers * model.config.width * np.dtype(dtype).itemsize


def _layer_bytes(config: Config, rows: int, length: int, size: int, sums: int) -> int:
    """The temporaries of one layer's backward, with `sums` bytes for each loop over tiles."""
    most, hidden = tiles.most_tokens(config.width), rows * length * size * config.width
    tile_rows = tiles.best_size(rows, max(most // length, 1))
    total = sums + 9 * hidden // 2 if tile_rows else 0
    rows = tile_rows or rows

    mlp_width = max(x.mlp_width for x in config.all_layers)
    mixed = config.heads * max(x.head_dim for x in config.all_layers)
    # The delta net has float32 temporaries, and keeps a state for each chunk.
    mixed = max(mixed, 3 * config.delta_value_heads * config.delta_value_dim)
    tokens = rows * length
    if length > tiles.LONG_ROW * most:  # Only the mixer sees the whole row.
        total += sums + tokens * size * (6 * mixed + (1 if tile_rows else 4) * config.width)
        tokens = most
    total += tokens * size * (4 * mlp_width + 6 * config.width + 6 * mixed)

    scores = config.heads * min(length, blockwise.BLOCK) ** 2 * 12
    # cuDNN reads a mask in place of the scores.
    mask = rows * length**2 * size * (length <= attention.CUDNN_MAX_LENGTH)
    return total + max(scores, mask)


def update_seconds(model: Model, rows: int, length: int, layout: Layout, devices: int) -> float:
    """The time from one update to the next, with `rows` of a micro-batch on each GPU."""
    size, is_direct = parameters(model), layout.transfer == "direct"
    compute = 6 * size * rows * length / FLOPS
    link = size * np.dtype(layout.dtype).itemsize // devices / LINK_BYTES_PER_SECOND
    update = size * UPDATE_SECONDS
    adding = size * ADDING_SECONDS if layout.accumulate > 1 else 0
    # Backward recomputes each layer, so it takes three quarters. Transfers run beside the compute.
    if layout.stream_params:
        compute *= STREAMING_SLOWDOWN
        forward = max(compute / 4, link)
        if is_direct:
            update = max(update - forward, 0)  # The next forward follows it layer by layer.
    else:
        forward = compute / 4
        update += link
    backward = max(compute * 3 / 4, link)
    backward = max(backward, adding) if is_direct else backward + adding
    seconds = layout.accumulate * (forward + backward + LAUNCH_SECONDS) + update
    if layout.offload_activations:  # No GPU has shown how much of the round trip is hidden.
        both_ways = 2 * layout.accumulate * kept_bytes(model, rows, length, layout.dtype)
        seconds += both_ways / LINK_BYTES_PER_SECOND
    return seconds


@functools.lru_cache(16)
def parameters(model: Model) -> int:
    return _count(model.shapes())


def _count(shapes: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
