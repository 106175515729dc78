"""`state_dtype=jnp.int8` in the Trainer. test_packed_codec.py has the encoding's own tests."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
from jaxoffload import Delay
from jaxoffload.engine import memory
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.spec.options import Options
from jaxoffload.state.stores import Store
from problems import SHAPES, batches, loss, state_of, train, trainer, weights
from support import assert_same_bits

PACKED = {"state_dtype": jnp.int8, "compute_dtype": jnp.bfloat16}
LABELS = {"layers": "adam", "bias": "lion", "head": "adam", "odd": "still", "gain": "adagrad"}
GROUPS = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.partition(
        {
            "adam": jaxoffload.cpu_adamw(0.01),
            "lion": jaxoffload.cpu_lion(0.003),
            "adagrad": jaxoffload.cpu_adagrad(0.05),
            "still": optax.set_to_zero(),
        },
        LABELS,
    ),
)
SIZE = 20_000


def sloped(optimizer, **options):
    """A batch is its own gradient."""
    linear = lambda w, slope: jnp.sum(w.astype(jnp.float32) * slope)
    return trainer(optimizer, linear, np.full(SIZE, 0.02, np.float32), **PACKED | options)


@pytest.mark.parametrize("size, eps", [(1e-12, 1e-20), (1e-3, 1e-8), (1e15, 1e-8)])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1e20}], ids=str)
def test_gradients_of_any_size_take_adams_steps(size, eps, options):
    rng, count = np.random.default_rng(0), options.get("accumulate", 1)
    slopes = (size * rng.normal(1, 1, (30, SIZE))).astype(jnp.bfloat16)
    ours = train(sloped(jaxoffload.cpu_adam(1e-3, eps=eps), **options), slopes.repeat(count, 0))
    moved = mu = nu = 0
    for n, grad in enumerate(slopes.astype(np.float64), 1):
        mu, nu = 0.9 * mu + 0.1 * grad, 0.999 * nu + 0.001 * grad**2
        moved -= 1e-3 * mu / (1 - 0.9**n) / (np.sqrt(nu / (1 - 0.999**n)) + eps)
    adam = ours.opt_state[0]
    for got, want in [(ours.params - 0.02, moved), (adam.mu, mu), (adam.nu, nu)]:
        error = (got - want) / np.abs(want).mean()
        assert got.dtype == np.float32 and abs(error.mean()) < 0.01 and error.std() < 0.2


@pytest.mark.parametrize("options", [{}, {"stream_params": True}, {"delay": Delay(1)}], ids=str)
def test_the_device_computes_with_the_masters_upper_half(options):
    ours = train(trainer(GROUPS, **PACKED, **options), batches(4))
    assert_same_bits(ours.evaluate(lambda p: p), optax.tree.cast(ours.params, jnp.bfloat16))
    assert_same_bits(ours.params["odd"], weights()["odd"])
    ours.set_params(exact := optax.tree.cast(optax.tree.cast(weights(3), jnp.bfloat16), "float32"))
    assert_same_bits(ours.params, exact)


def test_groups_and_frozen_leaves_learn_as_in_float32():
    data, options = batches(3) * 20, {"compute_dtype": "bfloat16", "delay": Delay(5)}
    packed, plain = (train(trainer(GROUPS, state_dtype=t, **options), data) for t in ("int8", None))
    assert jax.tree.map(jax.typeof, packed.opt_state) == jax.tree.map(jax.typeof, plain.opt_state)
    before, got, want = (
        jax.jit(loss)(p, data[0]) for p in (weights(), packed.params, plain.params)
    )
    assert abs(got - want) < 0.03 * (before - want)

    frozen = trainer(trainable=lambda p: {name: name != "head" for name in p}, **PACKED)
    assert_same_bits(train(frozen, data[:2]).params["head"], weights()["head"])


@pytest.mark.parametrize(
    "options, size", [({}, 7), ({"accumulate": 4}, 11), ({"delay": Delay()}, 13)]
)
def test_bytes_a_parameter(options, size):
    shapes = {"w": jax.ShapeDtypeStruct((1000, 1000), jnp.float32)}
    blueprint = Blueprint(shapes, jaxoffload.cpu_adamw(), Options(**PACKED, **options))
    assert memory.footprint(blueprint).host == size * 10**6 + 4


def test_the_bits_depend_on_neither_chunks_nor_shards(monkeypatch):
    def run(**options):
        squares = lambda params: sum(jnp.sum(leaf**2) for leaf in params.values())
        ours = trainer(None, squares, **PACKED, **options)
        return [ours.step() and state_of(ours) for _ in range(4)]

    cpus = jax.devices("cpu")
    with jax.default_device(cpus[0]):
        want = run()
        monkeypatch.setattr(Store, "batch_elements", 7)
        assert_same_bits(run(), want)
    specs = dict.fromkeys(SHAPES, jax.P()) | {"layers": jax.P(None, None, "model")}
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=cpus)
    assert_same_bits(run(mesh=mesh, param_specs=specs), want)


@pytest.mark.parametrize("options", [{}, {"delay": Delay(1), "accumulate": 2}], ids=str)
def test_a_resume_is_exact(options, tmp_path):
    data = batches(9)
    whole = train(trainer(GROUPS, **PACKED, **options), data[:5])
    resumed = trainer(GROUPS, params=weights(1), **PACKED, **options)
    resumed.restore(whole.save(tmp_path))
    assert_same_bits(*(state_of(train(run, data[5:])) for run in (resumed, whole)))


@pytest.mark.parametrize(
    "saved, opened", list(itertools.permutations(["float32", "bfloat16", "int8"], 2))
)
def test_a_checkpoint_converts(saved, opened, tmp_path):
    slopes = np.random.default_rng(0).normal(0, 1e4, (3, SIZE)).astype(np.float32)
    source = train(sloped(jaxoffload.cpu_adam(), state_dtype=saved), slopes)
    (target := sloped(jaxoffload.cpu_adam(), state_dtype=opened)).restore(source.save(tmp_path))
    params, state = state_of(source)
    if opened != "int8":
        assert_same_bits(state_of(target), (params, optax.tree.cast_like(state, target.opt_state)))
        return
    (got, *_), (want, *_) = target.opt_state, optax.tree.cast_like(state, target.opt_state)
    np.testing.assert_allclose(target.params, params, rtol=2**-15)  # One step of 24 bits.
    np.testing.assert_allclose(got.nu, want.nu, rtol=2**-4)
    assert got.count == 3 and (abs(got.mu - want.mu) < abs(want.mu) / 4 + want.nu**0.5 / 8).all()

    given = trainer(jaxoffload.cpu_adam(), jnp.sum, params, opt_state=state, **PACKED)
    assert_same_bits(state_of(given), state_of(target))


@pytest.mark.parametrize("option", [{"state_dtype": jnp.int8}, {"state_dir": "state"}], ids=str)
def test_an_unfused_optimizer_is_refused_with_the_reason(option):
    optimizer = optax.chain(optax.add_decayed_weights(0.1), jaxoffload.cpu_adam())
    with pytest.raises(ValueError, match=f"{next(iter(option))} needs .* fused, but \\w+"):
        trainer(optimizer, **option)
