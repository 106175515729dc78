"""Moments in bfloat16, rounded stochastically."""

import itertools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import jaxoffload
import problems
from jaxoffload import _native, kernel
from problems import batches, state_of, train
from support import assert_close, assert_same_bits

SIZE = 1000


def arrays(size=SIZE, dtype=bfloat16):
    params, grads, mu, nu = np.random.default_rng(0).normal(size=(4, size)).astype(np.float32)
    return params, grads, mu.astype(bfloat16).astype(dtype), (nu**2).astype(bfloat16).astype(dtype)


def stepped(values, step=3, **options):
    kernel.adam_step(*values, step=step, learning_rate=0.1, **options)
    return values


def test_moments_round_to_a_neighbour_without_bias(isa):
    params, _, *rounded = stepped(arrays(100_000))
    exact_params, _, *exact = stepped(arrays(100_000, np.float32))
    assert_same_bits(params, exact_params)
    went_up = []
    for got, want in zip(rounded, exact, strict=True):
        below, fraction = np.divmod(want.view(np.uint32).astype(np.int64), 1 << 16)
        went_up.append(up := got.view(np.uint16) - below)
        assert set(up) == {0, 1}
        for part in np.array_split(np.argsort(fraction), 4):  # Five standard errors.
            assert up[part].mean() == pytest.approx(fraction[part].mean() / 2**16, abs=0.016)
    assert abs(np.corrcoef(*went_up)[0, 1]) < 0.016
    for up, lag in itertools.product(went_up, (1, 2, 8, 16, 32, 1024)):
        assert abs(np.corrcoef(up[lag:], up[:-lag])[0, 1]) < 0.016


def test_the_second_moment_does_not_stall():
    params, grads, mu = (
        np.zeros(SIZE, np.float32),
        np.zeros(SIZE, bfloat16),
        np.zeros(SIZE, bfloat16),
    )
    nu = np.ones(SIZE, bfloat16)  # To nearest, 0.999 rounds back to 1.
    for step in range(1, 1001):
        stepped((params, grads, mu, nu), step)
    assert nu.astype(float).mean() == pytest.approx(0.999**1000, rel=0.01)


@given(st.lists(st.integers(0, SIZE), max_size=4), st.sampled_from([0, 5, 2**32 - 300, 2**40]))
def test_bits_depend_on_the_position_alone(isa, cuts, offset):
    pieces, cuts = arrays(), [0, *sorted(cuts), SIZE]
    for begin, end in itertools.pairwise(cuts):
        stepped([x[begin:end] for x in pieces], offset=offset + begin)
    as_list = arrays()
    stepped([np.split(x, cuts) for x in as_list], offset=offset)
    _native.select_isa("scalar")
    whole = stepped(arrays(), offset=offset)
    _native.select_isa(isa)
    assert_same_bits([pieces, as_list], [whole, whole])


def test_each_step_and_position_draws_anew():
    keys = [{}, {"step": 4}, {"step": 2**32 + 3}, {"offset": 1}, {"offset": 2**32}]
    assert len({stepped(arrays(), **key)[3].tobytes() for key in keys}) == len(keys)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_non_finite_moments_stay_so(isa, dtype):
    params, _, mu, nu = arrays(70)
    grads = np.resize([np.nan, np.inf], 70).astype(dtype)
    grads[::4].view((np.uint8, grads.itemsize))[:] = 0xFF  # The NaN that is closest to a carry.
    stepped((params, grads, mu, nu))
    np.testing.assert_array_equal(nu.astype(float), grads.astype(float))


@pytest.mark.parametrize("name", ["adamw", "lion", "adagrad"])
def test_the_trainer_stays_near_float32_state(name):
    optimizer = getattr(jaxoffload, f"cpu_{name}")(1e-3)
    compact = train(problems.trainer(optimizer, state_dtype="bfloat16"), batches(2))
    params, state = problems.optax_loop(getattr(optax, name)(1e-3), batches(2))
    assert {x.dtype for x in jax.tree.leaves(compact.opt_state) if x.ndim} == {np.dtype(bfloat16)}
    # The second step reads moments that are off by 2**-7 at most; Lion's sign may flip on that.
    assert_close(compact.params, params, 2e-3 if name == "lion" else 1e-5)
    assert_close(optax.tree.cast_like(compact.opt_state, state), state, 2**-6)


@pytest.mark.parametrize("saved, opened", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_checkpoints_convert_both_ways(saved, opened, tmp_path):
    (source := train(problems.trainer(state_dtype=saved), batches(3))).save(tmp_path)
    (target := problems.trainer(state_dtype=opened)).restore(tmp_path)
    assert target.opt_state[0].nu["head"].dtype == opened
    params, state = state_of(source)
    assert_same_bits(state_of(target), (params, optax.tree.cast_like(state, target.opt_state)))
