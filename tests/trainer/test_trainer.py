"""The Trainer computes what a plain Optax loop does."""

import functools
import logging

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffload
from jaxoffload import Delay
from jaxoffload.device import pinned
from jaxoffload.engine import assembly, progress
from problems import batches, grad, loss, optax_loop, state_of, train, trainer, weights
from support import assert_close, assert_same_bits

RATE = optax.warmup_cosine_decay_schedule(0.0, 0.02, 2, 12)
MASK = {"layers": True, "bias": False, "head": True, "odd": False, "gain": False}
ROUTES = [{}, {"transfer": "callback"}, {"stream_params": True}]
ROUTES += [{"transfer": "direct", "stream_params": True}]
RECIPES = [
    ("adam", {"learning_rate": 0.01}),
    ("lion", {"learning_rate": RATE, "b1": 0.8, "weight_decay": 0.3, "mask": MASK}),
    ("adagrad", {"learning_rate": RATE, "initial_accumulator_value": 0.2}),
    ("adam", {"learning_rate": RATE, "b1": 0.7, "eps": 1e-3, "eps_root": 1e-4, "nesterov": True}),
    ("adamw", {"learning_rate": RATE, "b2": 0.9, "weight_decay": 0.3, "mask": MASK}),
    (
        "adamw",
        {
            "learning_rate": jnp.float32(0.01),
            "weight_decay": optax.linear_schedule(0.0, 1.0, 8),
            "mask": lambda tree: jax.tree.map(lambda leaf: leaf.ndim > 1, tree),
        },
    ),
]


@functools.partial(jax.jit, static_argnums=0)
def advance(optimizer, params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("name, arguments", RECIPES)
def test_fused_optimizers_match_optax(name, arguments):
    ours = train(trainer(getattr(jaxoffload, f"cpu_{name}")(**arguments)), batches(8))
    assert ours.update_path == "fused"
    assert_close(state_of(ours), optax_loop(getattr(optax, name)(**arguments), batches(8)))


@settings(max_examples=16)
@given(
    options=st.fixed_dictionaries(
        {
            "clip_norm": st.sampled_from([None, 0.5, 3.0]),
            "accumulate": st.integers(1, 3),
            "delay": st.none() | st.builds(Delay, st.integers(0, 3), st.booleans()),
        }
    ),
    route=st.sampled_from(ROUTES),
    adamw=st.sampled_from([jaxoffload.cpu_adamw, optax.adamw]),
    poisoned=st.sets(st.integers(0, 11), max_size=2),
)
@pytest.mark.slow
def test_any_options_match_optax(options, route, adamw, poisoned):
    data = batches(12, poisoned)
    ours = train(trainer(adamw(RATE, weight_decay=0.2), **options, **route), data)
    assert_close(state_of(ours), optax_loop(optax.adamw(RATE, weight_decay=0.2), data, **options))
    assert ours.skipped_updates == len({i // options["accumulate"] for i in poisoned})


PARTLY_OURS = optax.partition(
    {True: jaxoffload.cpu_adamw(0.01), False: optax.sgd(0.1)}, lambda _: MASK
)


@pytest.mark.parametrize(
    "optimizer, placement",
    [
        (optax.adafactor(0.01, min_dim_size_to_factor=4), "plain"),
        (optax.noisy_sgd(0.05, key=jax.random.key(0, impl="rbg")), "pinned"),
        (PARTLY_OURS, "plain"),
        (PARTLY_OURS, "pinned"),
    ],
    ids=["adafactor", "noise", "partition", "partition pinned"],
    indirect=["placement"],
)
@pytest.mark.filterwarnings("ignore:jaxoffload. this optimizer is not fused")
@pytest.mark.slow
def test_other_optimizers_match_optax(optimizer, placement):
    options = {"delay": Delay(2), "clip_norm": 1.0}
    ours = train(trainer(optimizer, **options), batches(6))
    assert ours.update_path == "optax"
    assert_close(ours.params, optax_loop(optimizer, batches(6), **options)[0])


def test_an_optimizer_that_wants_the_loss_gets_it():
    ours = trainer(optax.polyak_sgd(max_learning_rate=100.0))
    (batch,) = batches(1)
    grads = grad(weights(), batch)
    size = ours.step(batch).loss / optax.tree.norm(grads, squared=True)
    assert_close(ours.params, jax.tree.map(lambda p, g: p - size * g, weights(), grads))


def test_mu_dtype_rounds_to_nearest():
    ours = train(trainer(jaxoffload.cpu_adam(b1=0.5, mu_dtype="bfloat16")), batches(1))
    exact = train(trainer(jaxoffload.cpu_adam(b1=0.5)), batches(1)).opt_state[0]
    assert_same_bits(ours.opt_state[0], exact._replace(mu=optax.tree.cast(exact.mu, "bfloat16")))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_compute_with_float32_master_weights(dtype):
    optimizer, params = optax.adam(0.01), weights()
    ours = trainer(jaxoffload.cpu_adam(0.01), compute_dtype=dtype, transfer="callback")
    twin = trainer(jaxoffload.cpu_adam(0.01), compute_dtype=dtype)
    scaled = jax.jit(jax.grad(lambda p, batch, scale: loss(p, batch).astype("float32") * scale))
    state = optimizer.init(params)
    for batch in batches(5):
        seen = optax.tree.cast(ours.params, dtype)
        result, _ = ours.step(batch), twin.step(batch)
        grads = scaled(seen, batch, np.float32(result.loss_scale))
        grads = {name: np.float32(grad) / result.loss_scale for name, grad in grads.items()}
        assert result.skipped != all(np.isfinite(grad).all() for grad in grads.values())
        if not result.skipped:
            params, state = advance(optimizer, params, state, grads)
    assert state[0].count >= 3
    assert_close(ours.params, params)
    assert_same_bits(state_of(twin), state_of(ours))


def linear(params, slope):
    return jnp.sum(params["w"].astype(jnp.float32) * slope)


def linear_trainer(**options):
    return trainer(optax.sgd(1.0), linear, {"w": np.zeros(4, np.float32)}, **options)


@pytest.mark.parametrize(
    "delay, exponents",
    [(None, [15, 14, 13, 13, 13, 14, 13]), (Delay(0), [15, 15, 14, 14, 13, 13, 13, 13, 14])],
)
def test_loss_scale_falls_once_for_each_scale_that_failed(delay, exponents, monkeypatch):
    monkeypatch.setattr(progress, "GROWTH_INTERVAL", 3)
    ours = linear_trainer(compute_dtype="float16", delay=delay)
    assert [np.log2(ours.step(4.0).loss_scale) for _ in exponents] == exponents
    assert_close(ours.params["w"], np.full(4, -4.0 * exponents.count(13), np.float32))


def test_each_gradient_is_unscaled_by_its_own_scale(monkeypatch):
    monkeypatch.setattr(progress, "GROWTH_INTERVAL", 1)
    ours = linear_trainer(compute_dtype="float16", delay=Delay(0), accumulate=2)
    assert len({ours.step(2.0**-12).loss_scale for _ in range(10)}) == 4
    assert_same_bits(ours.params["w"], np.full(4, -5 * 2.0**-12, np.float32))


@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_float16_goes_on_learning_past_bad_batches(bad):
    def loss_fn(w, x):
        w = w.astype(jnp.float32)
        return jnp.mean(w**2) + jnp.sqrt(x + 0 * w[0])  # At 0, only the slope is not finite.

    ours = trainer(jaxoffload.cpu_adam(1e-4), loss_fn, np.ones(4096), compute_dtype="float16")
    poison = np.nan if bad == "loss" else 0.0
    last = [ours.step(poison if step % 10 == 0 else 1.0) for step in range(400)][-1]
    assert ours.skipped_updates == 40
    assert last.grad_norm == pytest.approx(2 * np.mean(ours.params) / 64, rel=0.01)
    assert np.allclose(ours.params, 1 - 360e-4, atol=1e-3)
    assert bad == "gradient" or last.loss_scale == progress.INITIAL


def test_micro_batches_that_touch_different_elements_all_count():
    ours = train(linear_trainer(accumulate=4, compute_dtype="bfloat16"), 4 * np.eye(4))
    assert_same_bits(ours.params["w"], -np.ones(4, np.float32))


@pytest.mark.parametrize("delay, reported_at", [(None, 3), (Delay(0), 4)])
def test_a_skip_is_reported_once_and_names_a_leaf(delay, reported_at, caplog):
    ours, results = trainer(accumulate=2, delay=delay), []
    with caplog.at_level(logging.WARNING, "jaxoffload"):
        for batch in batches(8, poisoned=[2]):
            results.append(ours.step(batch))
            ours.params  # noqa: B018 - Waiting for the update must not swallow its report.
    assert [i for i, result in enumerate(results) if result.skipped] == [reported_at]
    assert "update 1 is skipped" in caplog.text and "params['bias']" in caplog.text


def test_a_step_reports_loss_and_norm():
    (batch,) = batches(1)
    result = trainer(clip_norm=0.1).step(batch)
    assert_close(result.loss, loss(weights(), batch))
    assert_close(np.float32(result.grad_norm), optax.tree.norm(grad(weights(), batch)))
    assert min(result.device_time, result.transfer_time, result.update_time, result.wait_time) > 0


@pytest.mark.parametrize("route", ROUTES)
def test_frozen_and_odd_leaves(route):
    frozen = {
        "wide": np.array([0.1, 1e-300]),
        "narrow": np.array([[1.5, 2.5]], jnp.bfloat16),
        "single": np.array([0.1], np.float32),
        "index": np.arange(3),
    }
    params = {"net": weights(), "frozen": frozen, "key": jax.random.key(3), "name": "text"}
    params |= {"empty": np.zeros((0, 3), np.float32), "unused": np.ones((2, 2), np.float32)}
    trainable = dict.fromkeys(params, True) | {"frozen": False}

    def loss_fn(params, batch):
        assert params["name"] == "text" and params["frozen"]["wide"].dtype == jnp.float32
        noise = jax.random.normal(params["key"]) + params["frozen"]["narrow"].sum()
        return loss(params["net"], batch), noise

    ours = trainer(
        jaxoffload.cpu_adam(), loss_fn, params, has_aux=True, trainable=trainable, **route
    )
    noise = [ours.step(batch).aux for batch in batches(3)][-1]
    assert_close(noise, jax.random.normal(params["key"]) + 4)
    assert_close(ours.params["net"], optax_loop(optax.adam(1e-3), batches(3))[0])
    assert_same_bits(ours.params["frozen"], frozen)
    assert ours.params["key"] == params["key"] and ours.params["name"] == "text"
    assert jax.tree.leaves(ours.opt_state[0].mu["frozen"]) == []


def test_linen_with_batch_statistics():
    model = nn.Sequential([nn.Dense(4, use_bias=False), nn.BatchNorm(False), nn.Dense(5)])
    variables = jax.jit(model.init)(jax.random.key(0, impl="rbg"), np.ones((2, 8)))

    def loss_fn(params, stats, batch):
        out, new = model.apply({"params": params, **stats}, batch[0], mutable="batch_stats")
        return jnp.mean((out - batch[1]) ** 2), new

    params, optimizer = variables.pop("params"), optax.adam(0.01)
    ours = trainer(jaxoffload.cpu_adam(0.01), loss_fn, params, has_aux=True)
    state, our_stats, stats = optimizer.init(params), variables, variables
    gradient = jax.jit(jax.grad(loss_fn, has_aux=True))
    for batch in batches(4):
        our_stats = ours.step(our_stats, batch).aux
        grads, stats = gradient(params, stats, batch)
        params, state = advance(optimizer, params, state, grads)
    assert_close((ours.params, our_stats), (params, stats))


def test_equinox_module_as_it_is():
    key = jax.random.key(0, impl="rbg")
    model = eqx.nn.Sequential([eqx.nn.MLP(8, 5, 6, 1, key=key), eqx.nn.Dropout(0.25)])

    def loss_fn(model, batch, key, squared):
        error = jax.vmap(lambda x: model(x, key=key))(batch[0]) - batch[1]
        return jnp.mean(error**2 if squared else abs(error))

    ours, optimizer = trainer(jaxoffload.cpu_adam(0.01), loss_fn, model), optax.adam(0.01)
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    gradient, update = eqx.filter_jit(eqx.filter_grad(loss_fn)), jax.jit(optimizer.update)
    for batch in batches(3):
        ours.step(batch, key, True)
        updates, state = update(gradient(model, batch, key, True), state)
        model = eqx.apply_updates(model, updates)
    assert_close(*(eqx.filter(x, eqx.is_array) for x in (state_of(ours), (model, state))))
    assert ours.params.layers[1].p == 0.25


@pytest.mark.parametrize("adamw", [jaxoffload.cpu_adamw, optax.adamw])
def test_a_run_moves_over_from_optax_and_back(adamw):
    data, optimizer = batches(9), optax.adamw(RATE)
    params, state = optax_loop(optimizer, data[:3])
    params, state = state_of(train(trainer(adamw(RATE), params=params, opt_state=state), data[3:6]))
    for batch in data[6:]:
        params, state = advance(optimizer, params, state, grad(params, batch))
    assert_close((params, state), optax_loop(optimizer, data))


def test_arguments_are_not_cast():
    with_dtype = lambda p, x: (p["head"].sum(), x + 0)
    value = np.float32(1.001)
    assert (
        trainer(None, with_dtype, has_aux=True, compute_dtype="bfloat16").step(value).aux == value
    )


def test_failed_pinning_says_why_and_takes_the_next_route(monkeypatch):
    def refuse(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: out of pinned memory")

    want = state_of(train(trainer(), batches(3)))
    monkeypatch.setattr(pinned.PinnedRoute, "stage", refuse)
    with pytest.warns(UserWarning, match="2.0 KiB.*HOST_MEMORY_LIMIT_GB.*RESOURCE_EXHAUSTED"):
        ours = trainer(transfer="pinned")
    assert ours.transfer == "direct"
    assert_same_bits(state_of(train(ours, batches(3))), want)

    monkeypatch.setitem(assembly.TRIALS, "direct", refuse)
    with pytest.warns(UserWarning, match="Using transfer"):
        ours = trainer(transfer="pinned")
    assert ours.transfer == "callback"
    assert_same_bits(state_of(train(ours, batches(3))), want)
    with pytest.raises(MemoryError, match="stream_params"), pytest.warns(UserWarning):
        trainer(transfer="pinned", stream_params=True)


def test_pinned_memory_that_ignores_writes_is_found_out(monkeypatch):
    view = pinned._view
    copied = lambda array, layout: type(v := view(array, layout))([v.pieces[0].copy()], layout)
    monkeypatch.setattr(pinned, "_view", copied)
    with pytest.warns(UserWarning, match="did not come back"):
        assert trainer(transfer="pinned").transfer == "direct"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"compute_dtype": "int8"}, "compute_dtype"),
        ({"state_dtype": "float16"}, "state_dtype"),
        ({"state_dtype": "bfloat16", "optimizer": optax.sgd(1)}, "state_dtype"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"clip_norm": np.nan}, "clip_norm"),
        ({"accumulate": 0}, "accumulate"),
        ({"accumulate": 1.5}, "accumulate"),
        ({"delay": True}, "delay"),
        ({"transfer": "nvlink"}, "transfer"),
        ({"transfer": "callback", "stream_params": True}, "stream_params"),
        ({"param_specs": jax.P()}, "needs a mesh"),
        ({"optimizer": jaxoffload.cpu_adam}, "optimizer must be"),
        ({"trainable": False}, "no trainable"),
        ({"trainable": {"head": True}}, "trainable does not match"),
        ({"trainable": MASK | {"odd": "no"}}, r"trainable\['odd'\]"),
        ({"params": {"z": np.ones(2, complex)}}, r"params\['z'\] is complex"),
        ({"params": {"w": jax.ShapeDtypeStruct((2,), "float32")}}, r"params\['w'\] is abstract"),
        ({"opt_state": optax.sgd(1).init(weights())}, r"opt_state\[0\].count is missing"),
    ],
)
def test_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(**options)


@pytest.mark.parametrize(
    "loss_fn, has_aux, message",
    [
        (lambda p: p["odd"], False, "scalar"),
        (lambda p: (p["gain"], 1), False, "has_aux=True"),
        (lambda p: p["gain"], True, "pair"),
    ],
)
def test_bad_loss_is_explained(loss_fn, has_aux, message):
    with pytest.raises(TypeError, match=message):
        trainer(None, loss_fn, has_aux=has_aux).step()


@pytest.mark.cpu_backend("on a GPU the count has the slack of the pinned pool too")
def test_a_model_too_large_for_the_host_is_refused_with_the_bytes_needed():
    huge = {"w": np.broadcast_to(np.float32(0), (10**6, 10**6))}
    on_device = 2 * (jax.default_backend() == "cpu")
    with pytest.raises(MemoryError, match=rf"needs {(20 + on_device) * 10**12 + 8} bytes"):
        trainer(params=huge, compute_dtype="bfloat16", delay=Delay(), transfer="pinned")
