"""Optax recipes that fuse, on a small tree, and two ways to run one: as analyzed, and by Optax."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import add_decayed_weights as decay
from optax import chain, masked, partition, scale
from optax import clip_by_global_norm as clip
from optax import inject_hyperparams as inject

import jaxoffload

NAMES = ("adam", "adamw", "lion", "adagrad")
OURS = types.SimpleNamespace(
    scale_by_adam=jaxoffload.scale_by_cpu_adam,
    **{name: getattr(jaxoffload, f"cpu_{name}") for name in NAMES},
)
SHAPES = {"bias": (3,), "empty": (0, 2), "gain": (), "kernel": (2, 3)}
MASK = {"bias": False, "empty": True, "gain": False, "kernel": True}
LABELS = {"bias": "a", "empty": "a", "gain": "b", "kernel": "c"}
WARM_UP = optax.linear_schedule(0.0, 0.1, 2)
COSINE = optax.cosine_decay_schedule(0.1, 5)


def arrays(seed, size=1.0):
    rng = np.random.default_rng(seed)
    tree = {name: np.array(rng.normal(0, size, x), np.float32) for name, x in SHAPES.items()}
    return tree | {"frozen": None}


def types_of(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), tree)


def like_weights(tree):
    return tree | {"frozen": None}


MASK, LABELS = like_weights(MASK), like_weights(LABELS)
WEIGHTS = arrays(0)
TYPES = types_of(WEIGHTS)
# Some are under every threshold used here and some over, so that a wrong clip shows.
GRADS = [arrays(seed, size) for seed, size in enumerate((3.0, 0.05, 1.0, 10.0), 1)]


def direction(rule, coefficients, grad, moments):
    """The kernel's rules, which advance `moments` in place."""
    if rule == "adagrad":
        moments[0] += grad**2
        return grad / np.sqrt(moments[0] + coefficients[0])
    b1, one_minus_b1, b2, one_minus_b2, *rest = coefficients
    if rule == "lion":
        blend = b1 * moments[0] + one_minus_b1 * grad
        moments[0][...] = b2 * moments[0] + one_minus_b2 * grad
        return np.sign(blend)
    mu_weight, grad_weight, nu_weight, eps_root, eps = rest
    mu, nu = moments
    mu[...], nu[...] = b1 * mu + one_minus_b1 * grad, b2 * nu + one_minus_b2 * grad**2
    along = mu_weight * mu + (grad_weight * grad if rule == "nadam" else 0)
    return along / (np.sqrt(nu_weight * nu + eps_root) + eps)


def run_fused(fused, params=WEIGHTS, all_grads=GRADS):
    """What the engine does with the analysis, in NumPy."""
    weights = [np.array(x) for x in jax.tree.leaves(params)]
    state_types, scalars = jax.tree.leaves(fused.state_types), fused.initial_scalars()
    moments = {
        i: np.full(state_types[i].shape, leaf.initial_moment, state_types[i].dtype)
        for leaf in filter(None, fused.leaves)
        for i in leaf.moments
    }
    assert sorted([*moments, *scalars]) == list(range(len(state_types)))
    for grads in map(jax.tree.leaves, all_grads):
        advance = fused.advance(scalars)
        scalars, norm = advance.scalars, np.sqrt(sum(np.sum(np.square(g)) for g in grads))
        factor = 1 if advance.max_norm is None else min(1, advance.max_norm / norm)
        for w, g, leaf, step in zip(weights, grads, fused.leaves, advance.leaves, strict=True):
            assert (leaf is None) == (step is None)
            if leaf:
                own = [moments[i] for i in leaf.moments]
                along = direction(leaf.rule, step.coefficients, np.asarray(g) * factor, own)
                w -= np.float32(step.learning_rate) * (along + np.float32(step.weight_decay) * w)
    state = [x for _, x in sorted((moments | scalars).items())]
    return jax.tree.structure((params, fused.state_types)).unflatten(weights + state)


def run_optax(optimizer, params=WEIGHTS, all_grads=GRADS):
    """Op by op, so that all recipes share their compilations."""
    params, all_grads = jax.tree.map(jnp.asarray, (params, all_grads))
    state = optimizer.init(params)
    for grads in all_grads:
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def groups(o, rate=COSINE, labels=LABELS):
    transforms = {"a": o.adamw(rate, 0.8, weight_decay=0.3), "b": optax.set_to_zero()}
    return partition(transforms | {"c": o.lion(0.01, b2=0.9)}, labels)


def jitted(optimizer):
    return optax.GradientTransformation(jax.jit(optimizer.init), jax.jit(optimizer.update))


def each(function):
    return optax.stateless_with_tree_map(function)


# Each takes the module that its Adam, Lion or Adagrad comes from.
FUSED = {
    "adam": lambda o: o.adam(0.1, 0.8, 0.9, 1e-3, 1e-2),
    "nadamw": lambda o: o.adamw(COSINE, b2=0.9, weight_decay=WARM_UP, mask=MASK, nesterov=True),
    "mask function": lambda o: o.adamw(
        0.1, weight_decay=0.5, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    ),
    "lion": lambda o: o.lion(WARM_UP, 0.7, 0.9, weight_decay=0.2, mask=MASK),
    "adagrad": lambda o: o.adagrad(COSINE, 0.3, 1e-2),
    "no rate": lambda o: o.scale_by_adam(b2=0.9),
    "arrays": lambda o: chain(
        clip(jnp.array(1.0)), o.adamw(jnp.array(0.1), jnp.array(0.8), weight_decay=np.float32(0.2))
    ),
    "clip": lambda o: chain(clip(1), o.adamw(COSINE, weight_decay=0.1)),
    "named clip": lambda o: optax.named_chain(("clip", clip(0.5)), ("adam", o.adam(0.1))),
    "scheduled clip": lambda o: chain(inject(clip)(lambda n: 0.5 + n), o.adagrad(0.1)),
    "groups": groups,
    "clip around groups": lambda o: chain(clip(1.0), groups(o), scale(0.5)),
    "unused group": lambda o: optax.multi_transform(
        {"all": o.adam(0.1), "none": o.adamw(COSINE)}, lambda p: jax.tree.map(lambda _: "all", p)
    ),
    "many schedules": lambda o: partition(
        {name: o.adam(lambda n, i=i: COSINE(n) / i) for i, name in enumerate("abc", 1)}, LABELS
    ),
    "selective": lambda o: optax.selective_transform(o.adamw(0.1), freeze_mask=MASK),
    "freeze": lambda o: chain(o.adamw(0.1), optax.freeze(MASK)),
    "decay of the frozen": lambda o: chain(o.adam(0.1), optax.freeze(MASK), decay(-0.1)),
    "inject": lambda o: chain(clip(1.0), inject(o.adamw)(COSINE, b1=lambda n: 0.9 / (1.0 + n))),
    "inject adagrad": lambda o: inject(o.adagrad)(0.1, initial_accumulator_value=0.4),
    "inject a chain": lambda o: inject(lambda rate, limit: chain(clip(limit), groups(o, rate)))(
        WARM_UP, 1
    ),
    "inject into a schedule": lambda o: inject(lambda peak: o.adam(lambda n: peak / (n + 1)))(0.1),
    "by hand": lambda o: chain(
        o.scale_by_adam(), decay(COSINE, MASK), optax.scale_by_schedule(WARM_UP), scale(-1)
    ),
    "layer-wise": lambda o: chain(
        o.scale_by_adam(), masked(scale(0.3), MASK), decay(0.2), optax.scale_by_learning_rate(0.1)
    ),
    "decay after a rate of zero": lambda o: chain(
        o.adamw(WARM_UP, weight_decay=0.3, nesterov=True), decay(-0.05)
    ),
    "decay after a tiny rate": lambda o: chain(o.adam(1e-30), scale(1e-12), decay(-0.05)),
    "own arithmetic": lambda o: chain(o.scale_by_adam(), each(lambda u, w: -(u * 0.1) - w * 0.01)),
    "jitted": lambda o: jitted(chain(clip(1.0), o.adamw(COSINE))),
}
