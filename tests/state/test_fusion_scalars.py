"""The numbers that a fused recipe gives each step: counts, schedules and hyperparameters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import chain, partition, scale
from optax import clip_by_global_norm as clip
from optax import inject_hyperparams as inject

from jaxoffload.fusion.analysis import analyze, find_hyperparams
from jaxoffload.fusion.fused import LeafStep
from jaxoffload.kernel import rules
from recipes import (
    COSINE,
    FUSED,
    LABELS,
    OURS,
    TYPES,
    WARM_UP,
)
from support import assert_same_bits


def steps_of(optimizer, count=4):
    """The `LeafStep`s of the leaf "kernel"."""
    fused = analyze(optimizer, TYPES)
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
        assert step == LeafStep(coefficients, *as_floats, n + 1)


def test_a_schedule_is_read_afresh_at_every_step():
    @dataclasses.dataclass
    class Dial:  # Unhashable, too.
        rate: float

        def __call__(self, count):
            return self.rate

    steps = steps_of(OURS.adagrad(dial := Dial(0.5)))
    assert next(steps) == LeafStep((1e-7,), 0.5, 0.0, None)
    dial.rate = 0.25
    assert next(steps).learning_rate == 0.25


@pytest.mark.parametrize("name", ["clip", "inject"])
def test_advance_is_pure_and_counts_saturate(name):
    fused = analyze(FUSED[name](OURS), TYPES)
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


def test_a_float64_rate_fuses():
    with jax.enable_x64():
        (step,) = steps_of(OURS.adamw(np.float64(0.1), weight_decay=np.float64(0.2)), 1)
    assert (step.learning_rate, step.weight_decay) == (0.1, 0.2)


def test_hyperparameters_may_live_on_another_device():
    def recipe(put):
        return chain(clip(put(1.0)), inject(OURS.adamw)(put(0.1), put(0.8)), scale(put(0.5)))

    elsewhere = recipe(lambda x: jax.device_put(np.float32(x), jax.devices()[-1]))
    assert list(steps_of(elsewhere)) == list(steps_of(recipe(float)))


def test_hyperparameters_are_found_wherever_they_are():
    def recipe(o, rate=0.1):
        inner = {"a": inject(o.adam)(rate), "b": optax.set_to_zero(), "c": inject(o.lion)(rate)}
        return inject(lambda limit: chain(clip(limit), partition(inner, LABELS)))(1.0)

    fused = analyze(recipe(OURS), TYPES)
    found = find_hyperparams(fused.state_types, ["learning_rate", "limit"])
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
        find_hyperparams(analyze(optimizer, TYPES).state_types, [name])
