"""Which experts each token takes, how it gets to them and back, and how evenly they are used.

No token is dropped. Both ways are lookups, forward and backward, so nothing is added atomically.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

CHOICE = jnp.int16  # An expert's number. Their count stands for none.


class Routes(NamedTuple):
    """What a router is told of each token.

    Attributes:
        is_used: Whether anything depends on it. Padding goes to no expert.
        choices: Those of forward, in backward. Computed again, a near tie might fall the other way.
    """

    is_used: jax.Array
    choices: jax.Array | None = None


class Decision(NamedTuple):
    """For each token, the experts that it takes and the router's probabilities of all."""

    choices: jax.Array
    probabilities: jax.Array


class Routing(NamedTuple):
    """How a batch has used a model's experts. The first axis runs over the layers that have any.

    Attributes:
        balance: [layers, rows]. See `balance`.
        loads: [layers, experts]. How many tokens took each.
    """

    balance: jax.Array
    loads: jax.Array


def decide(
    logits: jax.Array, routes: Routes, count: int, renormalizes: bool
) -> tuple[Decision, jax.Array]:
    """With the share that each of a token's `count` choices has in its result, in float32."""
    logits = logits.astype(jnp.float32)
    choices = _largest(logits, count) if routes.choices is None else routes.choices
    choices = jnp.where(routes.is_used[..., None], choices, logits.shape[-1])
    probabilities = jax.nn.softmax(logits)
    shares = jax.nn.softmax(pick(logits, choices)) if renormalizes else pick(probabilities, choices)
    return Decision(choices, probabilities), shares


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """`lax.top_k` would sort them all."""
    choices = []
    for _ in range(count):
        choices.append(jnp.argmax(logits, -1, keepdims=True))
        logits = jnp.where(choices[-1] == jnp.arange(logits.shape[-1]), -jnp.inf, logits)
    return jnp.concatenate(choices, -1).astype(CHOICE)


def _is_choice(choices: jax.Array, experts: int) -> jax.Array:
    return choices[..., None] == jnp.arange(experts, dtype=CHOICE)


def pick(values: jax.Array, choices: jax.Array) -> jax.Array:
    """From a value for each expert to one for each choice."""
    return jnp.where(_is_choice(choices, values.shape[-1]), values[..., None, :], 0).sum(-1)


def place(values: jax.Array, choices: jax.Array, experts: int) -> jax.Array:
    """From a value for each choice to one for each expert."""
    return jnp.where(_is_choice(choices, experts), values[..., None], 0).sum(-2)


def loads(choices: jax.Array, experts: int) -> jax.Array:
    """[rows, experts]: how many of a row's tokens take each."""
    return _is_choice(choices, experts).sum((1, 2), jnp.float32)


def balance(decision: Decision, is_used: jax.Array) -> jax.Array:
    """[rows, length]: each token's part in its row's auxiliary loss (Fedus et al., 2022).

    That is `experts * sum(f * p)`, where f is an expert's share of the row's choices, and p its
    mean probability there. It is 1 for an even use. A row's does not depend on the other rows.
    """
    experts = decision.probabilities.shape[-1]
    counts = loads(decision.choices, experts)
    fractions = counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)
    terms = experts * (decision.probabilities * fractions[:, None]).sum(-1)
    return jnp.where(is_used, terms, 0) / jnp.maximum(is_used.sum(1, keepdims=True), 1)


class Sorting(NamedTuple):
    """Of all the choices, by expert and then by token. An index past the end stands for none.

    Attributes:
        places: [tokens, choices]: where each goes.
        order: Which one is in each place, by its flat index.
    """

    places: jax.Array
    order: jax.Array

    def one_by_one(self) -> Self:
        """As if each choice were a token."""
        return self._replace(places=self.places.reshape(-1, 1))


def sort(choices: jax.Array, experts: int) -> tuple[Sorting, jax.Array]:
    """By counting. Also returns the places at which the experts begin, and the last one ends."""
    so_far = jnp.cumsum(_is_choice(choices, experts).any(1), 0, jnp.int32)
    bounds = jnp.cumsum(jnp.pad(so_far[-1], (1, 0)))
    numbers = jnp.arange(choices.size, dtype=jnp.int32)
    nowhere = choices.size + numbers.reshape(choices.shape)
    places = jnp.where(choices < experts, pick(bounds[:-1] + so_far - 1, choices), nowhere)
    order = jnp.full_like(numbers, choices.size)
    order = order.at[places.ravel()].set(numbers, mode="drop", unique_indices=True)
    return Sorting(places, order), bounds


@jax.custom_vjp
def spread(x: jax.Array, sorting: Sorting) -> jax.Array:
    """Copies each token's row to its places. The others get zeros."""
    return jnp.take(x, sorting.order // sorting.places.shape[1], 0, fill_value=0)


@jax.custom_vjp
def collect(rows: jax.Array, sorting: Sorting) -> jax.Array:
    """Adds up the rows in each token's places, in float32."""
    own = (jnp.take(rows, places, 0, fill_value=0) for places in sorting.places.T)
    return jnp.asarray(sum(x.astype(jnp.float32) for x in own), rows.dtype)


# Each is the other's transpose.
spread.defvjp(lambda x, by: (spread(x, by), by), lambda by, d_y: (collect(d_y, by), None))
collect.defvjp(lambda x, by: (collect(x, by), by), lambda by, d_y: (spread(d_y, by), None))
