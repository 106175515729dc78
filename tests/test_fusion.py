"""Optax recipes on the kernel's path: what fuses, what must not, and that both match Optax."""

import dataclasses
import doctest
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optax import add_decayed_weights as decay
from optax import chain, masked, partition, scale
from optax import clip_by_global_norm as clip
from optax import inject_hyperparams as inject

import jaxoffload
import problems
from jaxoffload import fusion
from jaxoffload.kernel import rules
from support import assert_close, assert_same_bits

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


def assert_fuses_like_optax(recipe, params=WEIGHTS, grads=GRADS, tolerance=1e-5):
    fused = fusion.analyze(recipe(OURS), types_of(params))
    assert isinstance(fused, fusion.Fused), fused.reason
    assert_close(
        run_fused(fused, params, grads), run_optax(recipe(optax), params, grads), tolerance
    )
    return fused


def groups(o, rate=COSINE, labels=LABELS):
    transforms = {"a": o.adamw(rate, 0.8, weight_decay=0.3), "b": optax.set_to_zero()}
    return partition(transforms | {"c": o.lion(0.01, b2=0.9)}, labels)


def jitted(optimizer):
    return optax.GradientTransformation(jax.jit(optimizer.init), jax.jit(optimizer.update))


def tampered(optimizer, start=lambda state, _: state, before=lambda x: x, after=lambda x: x):
    """`optimizer` in a wrapper that meddles with its state."""

    def update(grads, state, params=None):
        updates, state = optimizer.update(grads, before(state), params)
        return updates, after(state)

    return optax.GradientTransformation(lambda p: start(optimizer.init(p), p), update)


def halve_mu(state):
    return state._replace(mu=jax.tree.map(lambda x: x / 2, state.mu))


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


@pytest.mark.parametrize("name", FUSED)
def test_everyday_recipes_fuse_and_match_optax(name):
    fused = assert_fuses_like_optax(FUSED[name])
    assert fused.state_types == jax.eval_shape(FUSED[name](optax).init, TYPES)


def random_start(state, params):
    return state._replace(
        mu=jax.tree.map(lambda x: jnp.arange(x.size).reshape(x.shape) * 1.0, params)
    )


def printing(updates, params):
    jax.debug.print("step")
    return updates


def rate_from_a_moment(o):
    adam = o.scale_by_adam()

    def update(grads, state, params):
        updates, new_state = adam.update(grads, state)
        return jax.tree.map(lambda u: u * state.nu["gain"], updates), new_state

    return optax.GradientTransformation(adam.init, update)


# Each comes with what its reason must say.
UNFUSED = {
    "optax's own": (lambda o: optax.adam(0.1), "none of jaxoffload's"),
    "late clip": (lambda o: chain(o.adam(), clip(1.0)), "optax.clip_by_global_norm does more"),
    "two clips": (lambda o: chain(clip(2.0), clip(1.0), o.adam()), "one optax.clip_by_global_norm"),
    "masked clip": (lambda o: chain(masked(clip(1.0), MASK), o.adam()), "every trained leaf"),
    "clip of a group": (
        lambda o: optax.selective_transform(chain(clip(1.0), o.adam()), freeze_mask=MASK),
        "every trained leaf",
    ),
    "scale, then clip": (lambda o: chain(scale(2.0), clip(1.0), o.adam()), "comes first"),
    "elementwise clip": (lambda o: chain(optax.clip(1.0), o.adam()), "optax.clip changes"),
    "decay first": (lambda o: chain(decay(0.1), o.adam()), "optax.add_decayed_weights changes"),
    "freeze first": (lambda o: chain(optax.freeze(MASK), o.adam()), "zeroed or replaced"),
    "trust ratio": (
        lambda o: chain(o.scale_by_adam(), optax.scale_by_trust_ratio(), scale(-0.1)),
        "optax.scale_by_trust_ratio does more to the update of params['bias']",
    ),
    "ema": (lambda o: chain(o.adam(), optax.ema(0.9)), "optax.ema"),
    "raw gradients": (lambda o: masked(o.adam(), MASK), "params['bias'] is updated, but not by"),
    "sgd for a group": (
        lambda o: partition({"a": o.adam(), "b": optax.sgd(0.1), "c": o.adam()}, LABELS),
        "params['gain'] is updated, but not by",
    ),
    "two rules": (lambda o: chain(o.scale_by_adam(), o.lion()), "two of jaxoffload's"),
    "constant added": (lambda o: chain(o.adam(), each(lambda u, w: u + 0.1)), "test_fusion.py"),
    "times the weight": (lambda o: chain(o.adam(), each(lambda u, w: u * w)), "does more"),
    "rounded": (
        lambda o: chain(o.adam(), each(lambda u, w: u.astype("bfloat16").astype("float32"))),
        "does more",
    ),
    "array of rates": (
        lambda o: masked(
            o.adam(lambda n: jnp.arange(3.0) * n),
            like_weights(dict.fromkeys(SHAPES, False) | {"bias": True}),
        ),
        "optax.scale_by_schedule does more",
    ),
    "plateau": (
        lambda o: chain(o.adam(), optax.contrib.reduce_on_plateau()),
        "optax.reduce_on_plateau",
    ),
    "recorded norm": (
        lambda o: chain(optax.snapshot("norm", lambda g: {"l2": optax.tree.norm(g)}), o.adam()),
        "['l2'] depends on the gradients",
    ),
    "if finite": (lambda o: optax.apply_if_finite(o.adam(), 3), "optax.apply_if_finite"),
    "multi-steps": (lambda o: optax.MultiSteps(o.adam(), 2), "optax.MultiSteps"),
    "moments before": (lambda o: tampered(o.scale_by_adam(), before=halve_mu), "the moments of"),
    "moments after": (lambda o: tampered(o.scale_by_adam(), after=halve_mu), "the moments of"),
    "moments swapped": (
        lambda o: tampered(o.scale_by_adam(), after=lambda s: s._replace(mu=s.nu, nu=s.mu)),
        "the moments of",
    ),
    "moments from weights": (
        lambda o: tampered(o.scale_by_adam(), start=lambda s, p: s._replace(mu=p)),
        "initial state of params['bias']",
    ),
    "uneven start": (lambda o: tampered(o.scale_by_adam(), start=random_start), "one number"),
    "rate from a moment": (rate_from_a_moment, "depends on the moments"),
    "float8": (lambda o: o.adam(mu_dtype=jnp.float8_e5m2), "in float8_e5m2"),
    "lion, late decay": (lambda o: chain(o.lion(WARM_UP), decay(-0.1)), "after the learning rate"),
    "discarded NaN": (lambda o: chain(o.adam(eps=0), optax.freeze(MASK)), "eps=0"),
    "printing": (lambda o: chain(o.adam(), optax.stateless(printing)), "side effect"),
    "untraceable": (
        lambda o: chain(o.adam(), optax.scale_by_schedule(lambda n: 1 if n else 2)),
        "could not be traced (TracerBoolConversionError",
    ),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_look_alikes_are_refused_with_the_cause(name):
    recipe, cause = UNFUSED[name]
    unfused = fusion.analyze(recipe(OURS), TYPES)
    assert isinstance(unfused, fusion.Unfused)
    assert cause in unfused.reason
    assert unfused.is_ours == (name != "optax's own")
    assert unfused.state_types == jax.eval_shape(recipe(OURS).init, TYPES)


def test_what_passes_through_a_mutable_array_is_not_taken_for_a_constant():
    def by_mean(update, weight):
        factor = jax.new_ref(jnp.float32(1))
        factor[...] = jnp.sum(weight)
        return update * factor[...]

    assert "side effect" in fusion.analyze(chain(OURS.adam(), each(by_mean)), TYPES).reason


def test_a_rate_that_follows_the_loss_is_refused():
    by_loss = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda u, state, params, *, value: (optax.tree.scale(value, u), state),
    )
    assert "does more" in fusion.analyze(chain(OURS.adam(), by_loss), TYPES).reason


def test_only_a_transformation_is_accepted():
    with pytest.raises(TypeError, match="must be an Optax transformation"):
        fusion.analyze(jaxoffload.cpu_adam, TYPES)


# A link of a chain is a function from the optimizers' module to a transformation.
numbers = st.sampled_from([0.0, 0.05, 0.3])
rates = numbers | st.sampled_from([WARM_UP, COSINE])
masks = st.fixed_dictionaries(dict.fromkeys(SHAPES, st.booleans())).map(like_weights)


def links(make, *arguments):
    return st.tuples(*arguments).map(lambda drawn: lambda o: make(o, *drawn))


def chains(*parts):
    return links(lambda o, *drawn: chain(*(x(o) for part in drawn for x in part)), *parts)


clips = links(lambda o, limit: clip(limit), st.sampled_from([0.5, 4]))
scalings = st.one_of(
    links(lambda o, x: optax.scale_by_learning_rate(x), rates),
    links(lambda o, x, mask: masked(scale(x), mask), numbers, masks),
    links(lambda o, x: inject(scale)(x), rates),
    links(lambda o, mask: optax.freeze(mask), masks),
)
decays = links(lambda o, x, mask: decay(x, mask), rates, st.none() | masks)
adams = st.one_of(
    links(lambda o, x: o.scale_by_adam(0.8, 0.9, nesterov=x), st.booleans()),
    links(lambda o, x, y, mask: o.adamw(x, b2=0.9, weight_decay=y, mask=mask), rates, rates, masks),
    links(lambda o, x: inject(o.adamw)(x, b2=0.9, weight_decay=0.1), rates),
)
others = links(lambda o, x: o.lion(x), rates) | links(lambda o, x: o.adagrad(x), rates)
bodies = st.one_of(
    chains(st.tuples(adams), st.lists(scalings | decays, max_size=3)),
    chains(st.tuples(others), st.lists(scalings, max_size=2)),
)
partitions = links(
    lambda o, a, c: partition({"a": a(o), "b": optax.set_to_zero(), "c": c(o)}, LABELS),
    bodies,
    bodies,
)
fusable = chains(st.lists(clips, max_size=1), st.tuples(bodies | partitions))
look_alikes = st.sampled_from(
    [
        lambda o: optax.clip(0.5),
        lambda o: optax.ema(0.5),
        lambda o: optax.scale_by_trust_ratio(),
        lambda o: optax.identity(),
        lambda o: masked(clip(0.5), MASK),
        lambda o: masked(o.adam(0.1, b2=0.9), MASK),
    ]
)
anything = st.lists(look_alikes | clips | decays | scalings, max_size=1)


@settings(max_examples=25)
@given(fusable)
def test_generated_recipes_fuse_and_match_optax(recipe):
    assert_fuses_like_optax(recipe)


@settings(max_examples=50)
@given(chains(anything, st.tuples(fusable), anything))
def test_generated_look_alikes_are_refused_or_match_optax(recipe):
    fused = fusion.analyze(recipe(OURS), TYPES)
    if isinstance(fused, fusion.Fused):
        assert_close(run_fused(fused), run_optax(recipe(optax)))
    else:
        assert fused.is_ours
        assert "could not be traced" not in fused.reason


def steps_of(optimizer, count=4):
    """The `LeafStep`s of the leaf "kernel"."""
    fused = fusion.analyze(optimizer, TYPES)
    scalars = fused.initial_scalars()
    for _ in range(count):
        advance = fused.advance(scalars)
        scalars = advance.scalars
        yield advance.leaves[-1]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: chain(clip(1.0), x)], ids=["bare", "clip"])
@pytest.mark.parametrize("rate", [COSINE, WARM_UP, lambda n: 1e-3 if n < 2 else 1e-4, 3e-4])
def test_the_kernel_gets_python_coefficients_and_eager_schedules(wrap, rate):
    """Earlier releases computed them so, and a resumed run must keep its bits."""
    shrink = lambda n: 0.1 / (1 + int(n))
    optimizer = wrap(OURS.adamw(rate, 0.9, 0.999, weight_decay=shrink, nesterov=True))
    for n, step in enumerate(steps_of(optimizer)):
        coefficients = rules.Adam(0.9, 0.999, 1e-8, nesterov=True).coefficients(n + 1)
        number = rate(jnp.int32(n)) if callable(rate) else rate
        as_floats = (float(np.float32(x)) for x in (number, shrink(n)))
        assert step == fusion.LeafStep(coefficients, *as_floats, n + 1)


def test_a_schedule_is_read_afresh_at_every_step():
    @dataclasses.dataclass
    class Dial:  # Unhashable, too.
        rate: float

        def __call__(self, count):
            return self.rate

    steps = steps_of(OURS.adagrad(dial := Dial(0.5)))
    assert next(steps) == fusion.LeafStep((1e-7,), 0.5, 0.0, None)
    dial.rate = 0.25
    assert next(steps).learning_rate == 0.25


@pytest.mark.parametrize("name", ["clip", "inject"])
def test_advance_is_pure_and_counts_saturate(name):
    fused = fusion.analyze(FUSED[name](OURS), TYPES)
    for array in fused.initial_scalars().values():
        array[...] = 7
    scalars = fused.initial_scalars()
    first = fused.advance(scalars)
    assert first.leaves[0].count == 1
    for array in first.scalars.values():
        array[...] = 7
    assert_same_bits(scalars, fused.initial_scalars())
    assert fused.advance(scalars).leaves == first.leaves

    counts = {i: np.int32(2**31 - 1) for i, x in scalars.items() if x.dtype == np.int32}
    after = fused.advance(scalars | counts).scalars
    assert_same_bits({i: after[i] for i in counts}, counts)


def test_analysis_leaves_a_jitted_optimizer_usable():
    optimizer = FUSED["jitted"](OURS)
    fusion.analyze(optimizer, TYPES)
    assert_close(run_optax(optimizer), run_optax(FUSED["jitted"](optax)))


@pytest.mark.parametrize("name", ["clip around groups", "inject"])
def test_pinned_moments_make_no_difference(name, monkeypatch):
    want = run_fused(fusion.analyze(FUSED[name](OURS), TYPES))
    monkeypatch.setenv("JAXOFFLOAD_PINNED", "1")
    assert_same_bits(run_fused(fusion.analyze(FUSED[name](OURS), TYPES)), want)


@pytest.mark.parametrize("name", ["clip", "inject"])
def test_x64_makes_no_difference(name):
    want = run_fused(fusion.analyze(FUSED[name](OURS), TYPES))
    with jax.enable_x64():
        assert_close(run_fused(fusion.analyze(FUSED[name](OURS), TYPES)), want, 1e-6)


def test_a_float64_rate_fuses():
    with jax.enable_x64():
        (step,) = steps_of(OURS.adamw(np.float64(0.1), weight_decay=np.float64(0.2)), 1)
    assert (step.learning_rate, step.weight_decay) == (0.1, 0.2)


def test_hyperparameters_may_live_on_another_device():
    def recipe(put):
        return chain(clip(put(1.0)), inject(OURS.adamw)(put(0.1), put(0.8)), scale(put(0.5)))

    elsewhere = recipe(lambda x: jax.device_put(np.float32(x), jax.devices()[-1]))
    assert list(steps_of(elsewhere)) == list(steps_of(recipe(float)))


def test_mu_dtype_reaches_the_state():
    fused = fusion.analyze(chain(clip(1.0), OURS.adam(mu_dtype=jnp.bfloat16)), TYPES)
    state = jax.tree.leaves(fused.state_types)
    assert [state[i].dtype for i in fused.leaves[0].moments] == [jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize("library", ["flax.nnx", "equinox"])
def test_the_trees_of_model_libraries(library):
    nn = pytest.importorskip(library)
    if library == "equinox":
        model = jax.eval_shape(lambda: nn.nn.Linear(2, 3, key=jax.random.key(0)))
    else:
        model = jax.eval_shape(lambda: nn.state(nn.Linear(2, 3, rngs=nn.Rngs(0))))
    rng = np.random.default_rng(0)
    draw = lambda: jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), model)
    matrices = lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    adamw = lambda o: inject(o.adamw, static_args="mask")(0.1, weight_decay=0.5, mask=matrices)
    fused = assert_fuses_like_optax(lambda o: chain(clip(1.0), adamw(o)), draw(), [draw(), draw()])
    assert len(fusion.find_hyperparams(fused.state_types, ["b1"])["b1"]) == 1


def test_a_model_larger_than_any_memory():
    huge = {name: jax.ShapeDtypeStruct((2**22, 2**22), np.float32) for name in SHAPES}
    fused = fusion.analyze(FUSED["clip around groups"](OURS), like_weights(huge))
    assert [leaf and leaf.rule for leaf in fused.leaves] == ["adam", "adam", None, "lion"]


def test_hyperparameters_are_found_wherever_they_are():
    def recipe(o, rate=0.1):
        inner = {"a": inject(o.adam)(rate), "b": optax.set_to_zero(), "c": inject(o.lion)(rate)}
        return inject(lambda limit: chain(clip(limit), partition(inner, LABELS)))(1.0)

    fused = fusion.analyze(recipe(OURS), TYPES)
    found = fusion.find_hyperparams(fused.state_types, ["learning_rate", "limit"])
    changed = dict.fromkeys(found["learning_rate"], 0.5) | dict.fromkeys(found["limit"], 3.0)
    advance = fused.advance(fused.initial_scalars() | changed)
    assert [step and step.learning_rate for step in advance.leaves] == [0.5, 0.5, None, 0.5]
    assert advance.max_norm == 3.0


@pytest.mark.parametrize(
    ("optimizer", "name", "message"),
    [
        (optax.adam(0.1), "learning_rate", "build it with optax.inject_hyperparams"),
        (inject(optax.scale_by_rss)(), "lr", "'lr'; it has eps, initial_accumulator_value"),
        (inject(optax.sgd)(COSINE), "learning_rate", "schedule, which would overwrite"),
    ],
)
def test_hyperparameters_that_cannot_be_set(optimizer, name, message):
    with pytest.raises(ValueError, match=message):
        fusion.find_hyperparams(fusion.analyze(optimizer, TYPES).state_types, [name])


LAYER_RATES = {name: 0.8**i for i, name in enumerate(problems.SHAPES)}
ROLES = {"layers": "a", "bias": "a", "head": "c", "odd": "b", "gain": "c"}
END_TO_END = {
    "clip around groups": lambda o: chain(clip(0.5), groups(o, labels=ROLES)),
    "inject": FUSED["inject"],
    "layer-wise, decay last": lambda o: chain(
        o.scale_by_adam(),
        *(masked(scale(x), {n: n == name for n in ROLES}) for name, x in LAYER_RATES.items()),
        optax.scale_by_learning_rate(WARM_UP),
        decay(-0.05),
    ),
}


@pytest.mark.filterwarnings("error:jaxoffload")
@pytest.mark.parametrize("name", END_TO_END)
def test_the_trainer_fuses_and_keeps_the_state_tree_of_optax(name):
    data = problems.batches(4)
    trainer = problems.train(problems.trainer(END_TO_END[name](OURS)), data)
    assert trainer.update_path == "fused"
    assert_close(problems.state_of(trainer), problems.optax_loop(END_TO_END[name](optax), data))


def test_the_trainer_runs_a_look_alike_as_written_and_says_why():
    recipe, data = lambda o: chain(decay(0.1), o.adam(0.1)), problems.batches(3)
    with pytest.warns(UserWarning, match="optax.add_decayed_weights changes the gradients"):
        trainer = problems.train(problems.trainer(recipe(OURS)), data)
    assert trainer.update_path != "fused"
    assert_close(problems.state_of(trainer), problems.optax_loop(recipe(optax), data))


@pytest.mark.parametrize("name", vars(OURS))
def test_the_example_in_each_docstring_runs(name):
    params = jax.tree.map(jnp.asarray, problems.weights())
    names = {"functools": functools, "jax": jax, "jnp": jnp, "optax": optax}
    names |= {"jaxoffload": jaxoffload, "loss_fn": lambda p, batch: optax.tree.sum(p)}
    names |= {"params": params, "grads": params, "batch": None}
    example = doctest.DocTestParser().get_doctest(getattr(OURS, name).__doc__, names, name, "", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
