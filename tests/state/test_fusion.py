"""Optax recipes on the kernel's path: what fuses, what must not, and that both match Optax."""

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
from jaxoffload.fusion.analysis import Unfused, analyze, find_hyperparams
from jaxoffload.fusion.fused import Fused
from recipes import (
    COSINE,
    FUSED,
    GRADS,
    LABELS,
    MASK,
    OURS,
    SHAPES,
    TYPES,
    WARM_UP,
    WEIGHTS,
    each,
    groups,
    like_weights,
    run_fused,
    run_optax,
    types_of,
)
from support import assert_close, assert_same_bits


def assert_fuses_like_optax(recipe, params=WEIGHTS, grads=GRADS, tolerance=1e-5):
    fused = analyze(recipe(OURS), types_of(params))
    assert isinstance(fused, Fused), fused.reason
    assert_close(
        run_fused(fused, params, grads), run_optax(recipe(optax), params, grads), tolerance
    )
    return fused


def tampered(optimizer, start=lambda state, _: state, before=lambda x: x, after=lambda x: x):
    """`optimizer` in a wrapper that meddles with its state."""

    def update(grads, state, params=None):
        updates, state = optimizer.update(grads, before(state), params)
        return updates, after(state)

    return optax.GradientTransformation(lambda p: start(optimizer.init(p), p), update)


def halve_mu(state):
    return state._replace(mu=jax.tree.map(lambda x: x / 2, state.mu))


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
    unfused = analyze(recipe(OURS), TYPES)
    assert isinstance(unfused, Unfused)
    assert cause in unfused.reason
    assert unfused.is_ours == (name != "optax's own")
    assert unfused.state_types == jax.eval_shape(recipe(OURS).init, TYPES)


def test_what_passes_through_a_mutable_array_is_not_taken_for_a_constant():
    def by_mean(update, weight):
        factor = jax.new_ref(jnp.float32(1))
        factor[...] = jnp.sum(weight)
        return update * factor[...]

    assert "side effect" in analyze(chain(OURS.adam(), each(by_mean)), TYPES).reason


def test_a_rate_that_follows_the_loss_is_refused():
    by_loss = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda u, state, params, *, value: (optax.tree.scale(value, u), state),
    )
    assert "does more" in analyze(chain(OURS.adam(), by_loss), TYPES).reason


def test_only_a_transformation_is_accepted():
    with pytest.raises(TypeError, match="must be an Optax transformation"):
        analyze(jaxoffload.cpu_adam, TYPES)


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


@settings(max_examples=15)
@given(fusable)
def test_generated_recipes_fuse_and_match_optax(recipe):
    assert_fuses_like_optax(recipe)


@settings(max_examples=30)
@given(chains(anything, st.tuples(fusable), anything))
def test_generated_look_alikes_are_refused_or_match_optax(recipe):
    fused = analyze(recipe(OURS), TYPES)
    if isinstance(fused, Fused):
        assert_close(run_fused(fused), run_optax(recipe(optax)))
    else:
        assert fused.is_ours
        assert "could not be traced" not in fused.reason


def test_analysis_leaves_a_jitted_optimizer_usable():
    optimizer = FUSED["jitted"](OURS)
    analyze(optimizer, TYPES)
    assert_close(run_optax(optimizer), run_optax(FUSED["jitted"](optax)))


@pytest.mark.parametrize("name", ["clip around groups", "inject"])
def test_pinned_moments_make_no_difference(name, monkeypatch):
    want = run_fused(analyze(FUSED[name](OURS), TYPES))
    monkeypatch.setenv("JAXOFFLOAD_PINNED", "1")
    assert_same_bits(run_fused(analyze(FUSED[name](OURS), TYPES)), want)


@pytest.mark.parametrize("name", ["clip", "inject"])
def test_x64_makes_no_difference(name):
    want = run_fused(analyze(FUSED[name](OURS), TYPES))
    with jax.enable_x64():
        assert_close(run_fused(analyze(FUSED[name](OURS), TYPES)), want, 1e-6)


def test_mu_dtype_reaches_the_state():
    fused = analyze(chain(clip(1.0), OURS.adam(mu_dtype=jnp.bfloat16)), TYPES)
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
    assert len(find_hyperparams(fused.state_types, ["b1"])["b1"]) == 1


def test_a_model_larger_than_any_memory():
    huge = {name: jax.ShapeDtypeStruct((2**22, 2**22), np.float32) for name in SHAPES}
    fused = analyze(FUSED["clip around groups"](OURS), like_weights(huge))
    assert [leaf and leaf.rule for leaf in fused.leaves] == ["adam", "adam", None, "lion"]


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
