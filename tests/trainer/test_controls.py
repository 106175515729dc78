"""The controls of a real run: weights, flushing, hyperparameters and metrics."""

import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffload
from jaxoffload import Delay
from problems import batches, grad, loss, optax_loop, state_of, train, trainer, weights
from support import assert_close, assert_same_bits


def summing(**options):
    """Its weights are minus the sum of its windows' gradients, and a batch is its own gradient."""
    linear = lambda w, slope: jnp.sum(w * slope)
    return trainer(optax.sgd(1.0), linear, np.zeros(2, np.float32), **options)


calls = st.tuples(st.integers(-8, 8), st.sampled_from([0, 0.25, 1, 3, 4096]))


@settings(max_examples=15)
@given(st.lists(calls | st.just("flush"), max_size=9), st.sampled_from([None, Delay(0, False)]))
def test_a_window_is_the_weighted_mean_of_its_calls(script, delay):
    ours, window, want, empty = summing(accumulate=3, delay=delay), [], 0.0, 0
    for call in [*script, "flush"]:
        if call == "flush":
            ours.flush()
        else:
            ours.step(np.float32(call[0] if call[1] else np.nan), weight=call[1])
            window.append(call)
        if window and (call == "flush" or len(window) == 3):
            slopes, shares = zip(*window, strict=True)
            want -= np.average(slopes, weights=shares) if any(shares) else 0
            window, empty = [], empty + (not any(shares))
    np.testing.assert_allclose(ours.params, want, atol=1e-5)
    assert ours.skipped_updates == empty


def test_weighting_by_rows_gives_the_whole_batchs_gradient(tmp_path):
    ours, resumed = (trainer(jaxoffload.cpu_adam(0.01), accumulate=2) for _ in range(2))
    ((x, y),) = batches(1)
    ours.step((x[:1], y[:1]), weight=jnp.int32(1))
    resumed.restore(ours.save(tmp_path))
    result = resumed.step((x[1:], y[1:]), weight=np.int64(7))
    assert_close(state_of(resumed), optax_loop(optax.adam(0.01), [(x, y)]))
    assert_close(np.float32(result.grad_norm), optax.tree.norm(grad(weights(), (x, y))))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, 1e30, "2", None, np.ones(2)])
def test_a_bad_weight_is_refused_before_the_step(weight):
    ours = summing()
    with pytest.raises((TypeError, ValueError), match="weight must be"):
        ours.step(1.0, weight=weight)
    assert ours.steps == 0


def test_the_next_step_reports_a_flush():
    ours = summing(accumulate=4)
    assert ours.step(3.0).grad_norm is None
    ours.flush()
    assert [ours.step(1.0).grad_norm for _ in range(2)] == [pytest.approx(18**0.5), None]


def test_micro_batches_left_at_close_are_mentioned(recwarn):
    with summing(accumulate=4) as flushed:
        train(flushed, [1.0]).flush()
    assert not [w for w in recwarn if "accumulated" in str(w.message)]
    with pytest.warns(UserWarning, match="2 accumulated micro-batches"), summing(accumulate=4) as t:
        train(t, [1.0, 1.0])


@pytest.mark.parametrize("adamw", [jaxoffload.cpu_adamw, optax.adamw])
def test_hyperparameters_change_and_are_kept(adamw, tmp_path):
    def chain(adamw):
        injected = optax.inject_hyperparams(adamw)(0.01, weight_decay=optax.constant_schedule(0.1))
        return optax.chain(optax.clip_by_global_norm(1.0), injected)

    data, ours, resumed = batches(4), trainer(chain(adamw)), trainer(chain(adamw))
    train(ours, data[:2]).set_hyperparams(learning_rate=0.1, b1=np.float32(0.5))
    for change, message in [
        ({"learning_rate": 9.0, "rate": 1.0}, "rate.*learning_rate"),
        ({"weight_decay": 1.0}, "schedule"),
        ({"b1": 0.1, "learning_rate": "fast"}, "learning_rate must be a number"),
        ({"learning_rate": np.nan}, "learning_rate must not be NaN"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ours.set_hyperparams(**change)
    resumed.restore(ours.save(tmp_path))

    theirs = chain(optax.adamw)
    params, state = optax_loop(theirs, data[:2])
    state[1].hyperparams.update(learning_rate=jnp.float32(0.1), b1=jnp.float32(0.5))
    for batch in data[2:]:
        updates, state = jax.jit(theirs.update)(grad(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    assert_close(state_of(train(resumed, data[2:])), (params, state))


def test_each_trained_leaf_reports_its_norm():
    data, is_trained = batches(2), lambda params: {name: name != "odd" for name in params}
    ours = trainer(accumulate=2, clip_norm=0.01, trainable=is_trained)
    first, second = map(ours.step, data)
    assert first.grad_norms is None
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *(grad(weights(), batch) for batch in data))
    want = jax.tree.map(lambda g: np.linalg.norm(np.ravel(g)), mean | {"odd": None})
    assert_close(jax.tree.map(np.float32, second.grad_norms), want)


def test_metrics_are_plain_numbers():
    aux = lambda x: {"rows": {"seen": jnp.int32(len(x))}, "x": x, "key": jax.random.key(0)}
    ours = trainer(None, lambda p, b: (loss(p, b), aux(b[0])), has_aux=True, accumulate=2)
    first, second = (ours.step(batch) for batch in batches(2))
    assert first.metrics["loss"] == first.loss and "grad_norm" not in first.metrics
    assert {type(value) for value in second.metrics.values()} <= {int, float}
    metrics = json.loads(json.dumps(second.metrics))
    assert (metrics["grad_norm"], metrics["skipped"]) == (second.grad_norm, 0)
    assert {k: v for k, v in metrics.items() if "aux" in k} == {"aux/rows/seen": 8}


def test_our_optimizer_warns_once_if_it_is_not_fused(recwarn, caplog):
    trust = optax.chain(jaxoffload.scale_by_cpu_adam(), optax.scale_by_trust_ratio())
    with caplog.at_level(logging.WARNING):
        train(trainer(trust), batches(2))
        trainer(optax.sgd(0.1))
    (warning,) = [str(w.message) for w in recwarn if "jaxoffload" in str(w.message)]
    assert "not fused, because" in warning and "KiB more of host memory" in warning


def test_a_large_lazy_leaf_is_read_in_slices(monkeypatch):
    class Rows:
        shape, dtype, reads = (6, 1000), np.dtype(np.float32), []

        def __array__(self):
            raise AssertionError("read whole")

        def __getitem__(self, rows):
            self.reads.append((rows.start, rows.stop))
            return values[rows]

    values = np.arange(6000, dtype=np.float32).reshape(6, 1000)
    monkeypatch.setattr("jaxoffload.state.arrays.SLICED_FROM", 1)
    monkeypatch.setattr("jaxoffload.state.arrays.PART_ELEMENTS", 300)
    assert_same_bits(trainer(None, jnp.sum, Rows()).params, values)
    assert Rows.reads == [(i, i + 1) for i in range(6)]
