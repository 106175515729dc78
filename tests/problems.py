"""A small model, and the plain Optax loop that the Trainer is held to."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxoffload

SHAPES = {"layers": (3, 8, 8), "bias": (3, 8), "head": (8, 5), "odd": (5,), "gain": ()}
# So that the Trainer's tests can be run on another route.
TRANSFER = os.environ.get("JAXOFFLOAD_TEST_TRANSFER", "pinned")


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: np.array(rng.normal(0.1, 0.4, shape), np.float32) for name, shape in SHAPES.items()
    }


def batches(count, poisoned=()):
    """They differ in scale, which Adam would otherwise hide."""
    rng = np.random.default_rng(1)
    xs = rng.normal(size=(count, 8, 8)).astype(np.float32)
    ys = (rng.normal(size=(count, 8, 5)) * rng.uniform(0.3, 3, (count, 1, 1))).astype(np.float32)
    ys[list(poisoned), 7, 0] = np.nan
    return list(zip(xs, ys, strict=True))


def loss(params, batch):
    x, y = batch
    layer = lambda h, p: (jnp.tanh(h @ p[0] + p[1]), None)
    h, _ = jax.lax.scan(layer, x.astype(params["head"].dtype), (params["layers"], params["bias"]))
    return jnp.mean((h @ params["head"] * (1 + params["gain"]) + params["odd"] - y) ** 2)


grad = jax.jit(jax.grad(loss))


def trainer(optimizer=None, loss_fn=loss, params=None, **options):
    optimizer = optimizer or jaxoffload.cpu_adamw(optax.linear_schedule(0.02, 0.005, 10))
    params = weights() if params is None else params
    options = {"compute_dtype": "float32", "transfer": TRANSFER, **options}
    return jaxoffload.Trainer(loss_fn, params, optimizer, **options)


def train(trainer, data):
    for batch in data:
        trainer.step(batch)
    return trainer


def state_of(trainer):
    return trainer.params, trainer.opt_state


def optax_loop(optimizer, data, clip_norm=None, accumulate=1, delay=None, params=None):
    """The recurrence of docs/design.md, written out."""
    params = weights() if params is None else params
    state, late = optimizer.init(params), [params, params]  # What a delayed update n would see.

    @jax.jit
    def advance(params, state, grads):
        if clip_norm:
            grads, _ = optax.clip_by_global_norm(clip_norm).update(grads, None)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for n in range(len(data) // accumulate):
        seen = late[n] if delay and n > delay.warmup else params
        window = map(functools.partial(grad, seen), data[n * accumulate : (n + 1) * accumulate])
        grads = jax.tree.map(lambda *g: sum(map(np.asarray, g)) / accumulate, *window)
        if not all(np.isfinite(g).all() for g in jax.tree.leaves(grads)):
            late.append(late[-1])
            continue
        params, state = advance(params, state, grads)
        looks_ahead = delay and delay.lookahead and n + 2 > delay.warmup
        late.append(advance(params, state, grads)[0] if looks_ahead else params)
    return params, state
