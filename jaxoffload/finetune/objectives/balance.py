"""The routers' auxiliary loss, and the metrics of how evenly a model's experts are used."""

import jax
import jax.numpy as jnp

from jaxoffload.llm.network.routing import Routing

Metrics = dict[str, jax.Array]


def add(
    loss: jax.Array, routing: Routing | None, row_weights: jax.Array, factor: float
) -> tuple[jax.Array, Metrics]:
    """Returns what to minimize, and metrics in which "loss" stays the objective's own.

    Each row counts with as many units as it has in `loss`. So an update does not depend on how its
    rows are cut into micro-batches.
    """
    if routing is None:
        return loss, {}
    balance = (routing.balance.mean(0) * row_weights).sum() / jnp.maximum(row_weights.sum(), 1)
    busiest = routing.loads.max(1) / jnp.maximum(routing.loads.mean(1), 1 / routing.loads.shape[1])
    metrics = {"loss": loss, "balance": balance, "busiest_expert": busiest.mean()}
    metrics["idle_experts"] = jnp.mean(routing.loads == 0)
    return loss + factor * balance if factor else loss, metrics
