"""How long an update takes, by formula. No card has checked it.

The card's part follows `python -m benchmarks.step_cost`, and the host's the run on an H200.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxoffload.finetune.sizing import estimate
from jaxoffload.fit.gpus import Gpu
from jaxoffload.fit.jobs import Layout
from jaxoffload.llm.model import Model

# What all but the products move for a token in a layer, for each of these features.
MLP_BYTES, WIDTH_BYTES, DELTA_NET_BYTES = 22, 165, 400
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
    update, adding = size * UPDATE_SECONDS, size * ADDING_SECONDS if batches > 1 else 0
    is_direct = layout.transfer == "direct"

    # Backward recomputes each layer, so it takes three quarters. Transfers run beside the compute.
    forward, backward = card / 4, max(card * 3 / 4, crossing)
    backward = max(backward, adding) if is_direct else backward + adding
    between, link = max(update, disk.updating), (batches + 1) * crossing
    if layout.stream_params:
        forward = max(forward, crossing) + size * STREAMING_SECONDS
        link = 2 * batches * crossing
        if is_direct:
            between = max(between - forward, 0)  # The next forward follows it layer by layer.
    else:
        between += crossing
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
    products, attention, moved = 8 * _multiplied(work.model), 0.0, 0
    for layer in config.all_layers:
        moved += MLP_BYTES * layer.mlp_width + WIDTH_BYTES * config.width
        if not config.post_norms:  # Backward then has no use for the layer's last product.
            products -= 2 * layer.mlp_width * config.width
        if layer.mixer == "delta_net":
            moved += DELTA_NET_BYTES * config.delta_value_heads * config.delta_value_dim
            continue
        window = min(layer.window or work.example, work.example)
        keys = window - window**2 / (2 * work.example) + BLOCK_WASTE
        attention += ATTENTION_PRODUCTS * 2 * keys * config.heads * layer.head_dim
    seconds = (products + attention / KERNEL_SHARE) / gpu.flops
    seconds += moved / (MEMORY_SHARE * gpu.bandwidth_gb * 1e9)
    return tokens * (products + attention), tokens * seconds


@functools.lru_cache(16)
def _multiplied(model: Model) -> int:
    """The parameters that each token is multiplied with: the layers', and the head's."""
    layers = [model.shapes()[name] for name in model.config.stacks]
    in_layers = sum(leaf.size for leaf in jax.tree.leaves(layers))
    return in_layers + model.config.vocabulary * model.config.width
