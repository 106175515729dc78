"""How long an update takes, by formula. No card has checked it.

The card's part follows `python -m benchmarks.step_cost`, and the host's the run on an H200.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxoffload.finetune.sizing import estimate
from jaxoffload.fit.gpus import Gpu
from jaxoffload.fit.layouts import Layout
from jaxoffload.llm.model import Model
from jaxoffload.llm.network import tiles

# What all but the products move for a token in a layer, for each of these features.
MLP_BYTES, WIDTH_BYTES, DELTA_NET_BYTES = 22, 165, 400
ROUTED_BYTES = 20, 40  # For each of a token's experts: by the model's width, and by the expert's.
SUM_BYTES = 10  # For each of the experts' parameters in a tile, whose gradient has a float32 sum.
EXPERT_WASTE = 64  # Rows of an expert's last block that are empty.
MEMORY_SHARE, KERNEL_SHARE = 0.9, 0.84  # Of the memory's peak, and of the rate of cuBLAS.
BLOCK_WASTE = 80  # Keys that a query does not see, but which lie in a block with some that it does.
ATTENTION_PRODUCTS = 11  # Two in forward, twice, and seven in backward.
LAUNCH_SECONDS = 1e-3
# For each parameter. Adding a gradient to a sum moves a third of an update's bytes.
UPDATE_SECONDS, ADDING_SECONDS, STREAMING_SECONDS = 230e-12, 77e-12, 50e-12


class Work(NamedTuple):
    """One micro-batch on one GPU."""

    model: Model
    rows: int
    length: int
    example: int  # The length of the example that a token lies in, on average.
    trained: int  # How many parameters are.


class DiskTime(NamedTuple):
    """Seconds for which an update keeps the disk busy."""

    updating: float = 0.0
    passes: float = 0.0  # During forward and backward.


class Pace(NamedTuple):
    """The seconds from one update to the next, and for how many of them each part is busy."""

    seconds: float
    busy: dict[str, float]
    flops: float  # On each GPU, with what is recomputed.

    @property
    def limit(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


def of_update(work: Work, layout: Layout, gpu: Gpu, devices: int, disk: DiskTime) -> Pace:
    size, batches = estimate.parameters(work.model), layout.accumulate
    flops, card = _on_the_card(work, gpu)
    if layout.dtype == "float32":  # Tensor cores take it at half the rate.
        card *= 2
    crossing = size * np.dtype(layout.dtype).itemsize / devices / (gpu.link_gb * 1e9)
    update = work.trained * UPDATE_SECONDS
    adding = work.trained * ADDING_SECONDS if batches > 1 else 0
    share = work.trained / size
    is_direct = layout.transfer == "direct"

    # Backward recomputes each layer, so it takes three quarters. Transfers run beside the compute.
    forward, backward = (
        card / 4,
        max(card * 3 / 4, crossing * (1 if layout.stream_params else share)),
    )
    backward = max(backward, adding) if is_direct else backward + adding
    between, link = max(update, disk.updating), (batches + 1) * crossing * share
    if layout.stream_params:
        forward = max(forward, crossing) + size * STREAMING_SECONDS
        link = 2 * batches * crossing
        if is_direct:
            between = max(between - forward, 0)  # The next forward follows it layer by layer.
    else:
        between += crossing * share
    passes = batches * (forward + backward + LAUNCH_SECONDS)
    if layout.offload_activations:  # No GPU has shown how much of the round trip is hidden.
        kept = estimate.kept_bytes(work.model, work.rows, work.length, layout.dtype)
        round_trips = 2 * batches * kept / (gpu.link_gb * 1e9)
        passes, link = passes + round_trips, link + round_trips
    busy = {
        "card": batches * card,
        "link": link,
        "host": update + batches * adding,
        "disk": sum(disk),
    }
    return Pace(max(passes + between, sum(disk)), busy, batches * flops)


def _on_the_card(work: Work, gpu: Gpu) -> tuple[float, float]:
    """The operations of forward and backward, and the seconds that they and the rest take."""
    config, tokens = work.model.config, work.rows * work.length
    products, in_kernels, moved = 8.0 * _multiplied(work.model), 0.0, 0.0
    for layer in config.all_layers:
        moved += WIDTH_BYTES * config.width
        if layer.mlp != "sparse":
            moved += MLP_BYTES * layer.mlp_width
        if layer.mlp == "dense" and not config.post_norms:
            products -= 2 * layer.mlp_width * config.width  # Backward has no use for the last one.
        if layer.has_experts:
            flops, size = _in_experts(work)
            in_kernels, moved = in_kernels + flops, moved + size
        if layer.mixer == "delta_net":
            moved += DELTA_NET_BYTES * config.delta_value_heads * config.delta_value_dim
            continue
        window = min(layer.window or work.example, work.example)
        keys = window - window**2 / (2 * work.example) + BLOCK_WASTE
        in_kernels += ATTENTION_PRODUCTS * 2 * keys * config.heads * layer.head_dim
    # A frozen matrix needs three products of the four.
    products *= (3 + work.trained / estimate.parameters(work.model)) / 4
    seconds = (products + in_kernels / KERNEL_SHARE) / gpu.flops
    seconds += moved / (MEMORY_SHARE * gpu.bandwidth_gb * 1e9)
    return tokens * (products + in_kernels), tokens * seconds


def _in_experts(work: Work) -> tuple[float, float]:
    """The operations and the bytes of one layer's, for a token."""
    config, chosen = work.model.config, work.model.config.experts_per_token
    tile = min(work.rows * work.length, tiles.most_tokens(config.width))
    matrix = config.width * config.expert_width  # An expert has three.
    flops = ((18 if config.post_norms else 16) + (0 if config.tuning.rank else 6)) * matrix
    moved = chosen * int(np.dot(ROUTED_BYTES, (config.width, config.expert_width)))
    moved += SUM_BYTES * 3 * matrix * config.experts // tile
    return flops * (chosen + EXPERT_WASTE * config.experts / tile), moved


@functools.lru_cache(16)
def _multiplied(model: Model) -> int:
    """The parameters that every token is multiplied with: the head's and most of the layers'."""
    config, layers = model.config, [model.base.shapes()[name] for name in model.config.stacks]
    in_layers = sum(leaf.size for leaf in jax.tree.leaves(layers))
    experts = config.experts * sum(layer.has_experts for layer in config.all_layers)
    in_layers -= experts * 3 * config.width * config.expert_width
    return in_layers + config.vocabulary * config.width
