"""The delayed update follows the rule in docs/design.md, on both update paths."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
from jaxoffload import Delay
from problems import batches, loss, optax_loop, state_of, train, trainer
from support import assert_close, assert_same_bits

START, TARGETS = np.array([1.0, -2.0, 0.5]), np.random.default_rng(0).normal(size=(8, 3))
RATE = lambda count: 0.3 / (1 + count)


def weights_seen(warmup, lookahead):
    """AdamW on half a squared distance, in float64."""

    def advance(w, mu, nu, n, grad):
        mu, nu = 0.9 * mu + 0.1 * grad, 0.9 * nu + 0.1 * grad**2
        direction = mu / (1 - 0.9 ** (n + 1)) / (np.sqrt(nu / (1 - 0.9 ** (n + 1))) + 1e-8)
        return w - RATE(n) * (direction + 0.5 * w), mu, nu

    states, grads, seen = [(START, 0, 0)], [], []
    for n, target in enumerate(TARGETS):
        if n <= warmup:
            seen.append(states[n][0])
        elif lookahead and n >= 2:
            seen.append(advance(*states[n - 1], n - 1, grads[n - 2])[0])
        else:
            seen.append(states[n - 1][0])
        grads.append(seen[n] - target)
        states.append(advance(*states[n], n, grads[n]))
    return np.float32(seen)


@pytest.mark.parametrize("adamw", [jaxoffload.cpu_adamw, optax.adamw])
@pytest.mark.parametrize("warmup, lookahead", [(0, True), (1, True), (3, True), (2, False)])
def test_the_device_sees_what_the_rule_says(adamw, warmup, lookahead):
    distance = lambda w, target: (jnp.sum((w - target) ** 2) / 2, w)
    optimizer, delay = adamw(RATE, b2=0.9, weight_decay=0.5), Delay(warmup, lookahead)
    ours = trainer(optimizer, distance, np.float32(START), has_aux=True, delay=delay)
    seen = np.array([ours.step(target).aux for target in np.float32(TARGETS)])
    assert_close(seen, weights_seen(warmup, lookahead))


@pytest.mark.parametrize("name", ["lion", "adagrad"])
def test_the_other_rules_forecast_as_optax_would(name):
    options, data = {"delay": Delay(1), "clip_norm": 1.0}, batches(7, poisoned=[4])
    ours = train(trainer(getattr(jaxoffload, f"cpu_{name}")(RATE), **options), data)
    assert_close(state_of(ours), optax_loop(getattr(optax, name)(RATE), data, **options))


def seeing(delay):
    return trainer(None, lambda p, batch: (loss(p, batch), p), has_aux=True, delay=delay)


@pytest.mark.parametrize(
    "saved, resumed",
    [
        (Delay(0), Delay(1000)),
        (Delay(0), Delay(3)),
        (Delay(0), Delay(0, lookahead=False)),
        (Delay(0, lookahead=False), Delay(0)),
        (Delay(3), Delay(0)),
    ],
    ids=str,
)
def test_another_kind_of_delay_starts_from_the_master_weights(saved, resumed, tmp_path):
    (ours := seeing(resumed)).restore(train(seeing(saved), batches(3)).save(tmp_path))
    master = ours.params
    assert_same_bits(ours.step(batches(1)[0]).aux, master)


def test_a_resume_at_the_end_of_the_warm_up_keeps_its_forecast(tmp_path):
    whole, resumed = train(seeing(Delay(2)), batches(2)), seeing(Delay(2))
    resumed.restore(whole.save(tmp_path))
    assert_same_bits(*([t.step(batch).aux for batch in batches(3)] for t in (resumed, whole)))
