"""The packed master and moments in the kernel, against float64."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from jaxoffload import _native
from jaxoffload.kernel import chunks, rules
from jaxoffload.state.codecs import PackedMaster, PackedMoments
from support import assert_same_bits

MASTER, MOMENTS = PackedMaster(), PackedMoments()
ADAM = rules.Adam(0.9, 0.999, 1e-8)
SIZE = 4096


def encoded(codec, *fields, bound=0.0):
    planes = [np.zeros(len(fields[0]), dtype) for dtype in codec.planes]
    codec.encode(fields, planes, bound)
    return planes


def in_a_row(size, start=0):
    return chunks.Positions(np.array([start], np.uint64), size, 0)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


class Run:
    """A leaf with packed moments, stepped as the engine does it, beside Adam in float64."""

    def __init__(self, rule=ADAM, start=0.0, rate=1e-3, size=SIZE, packs_master=True):
        self.rule, self.rate, self.count, self.bound = rule, rate, 0, 0.0
        weights = np.full(size, start, np.float32)
        self.master = encoded(MASTER, weights) if packs_master else [weights]
        self.words = np.zeros(size, np.uint16)
        self.start = self.weights
        self.exact, (self.mu, self.nu) = self.weights, np.zeros((2, size))

    @property
    def weights(self):
        planes = self.master if len(self.master) == 1 else MASTER.decode(self.master, 0.0)
        return planes[0].astype(float)

    @property
    def moments(self):
        return [x.astype(float) for x in MOMENTS.decode([self.words], self.bound)]

    def step(self, grads, steps=1):
        grads = np.full(self.words.size, grads, np.float32)
        squares, wide = chunks.squared_norms([grads])[0], grads.astype(float)
        for count in range(self.count + 1, self.count + steps + 1):
            scalars = chunks.Scalars(self.rule.coefficients(count), self.rate, 0.0)
            bound = MOMENTS.bound_after(self.bound, scalars.coefficients, squares)
            scales = MOMENTS.scale(self.bound), MOMENTS.scale(bound)
            arrays = grads, self.master, [self.words], None
            task = chunks.Task(*arrays, scalars, None, count, in_a_row(grads.size), scales)
            chunks.update(self.rule.name, [task], 1.0)
            self.count, self.bound = count, bound

            b1, b2 = self.rule.b1, self.rule.b2
            self.mu, self.nu = b1 * self.mu + (1 - b1) * wide, b2 * self.nu + (1 - b2) * wide**2
            root = np.sqrt(self.nu / (1 - b2**count)) + self.rule.eps
            self.exact = self.exact - self.rate * self.mu / (1 - b1**count) / root
        return self

    def wander(self, steps, size=1.0, mean=0.3):
        rng = np.random.default_rng(self.count)
        for _ in range(steps):
            self.step(size * rng.normal(mean, 1, self.words.size))
        return self

    def assert_follows(self, bias, scatter):
        got, want = self.weights - self.start, self.exact - self.start
        assert got.mean() == pytest.approx(want.mean(), rel=bias, abs=0)
        assert rms(got - want) < scatter * rms(want)


def awkward_floats():
    """Every sign, exponent and leading mantissa, with the trailing bits around each tie."""
    lows = [0, 1, 0x7F, 0x80, 0x100, 0x7F7F, 0x7F80, 0x7FFF, 0x8000, 0x8001, 0x8080, 0xFFFF]
    bits = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array(lows, np.uint32)
    return bits.ravel().view(np.float32)


@np.errstate(invalid="ignore")
def test_the_master_is_the_nearest_bfloat16_and_a_byte_more(isa):
    values = awkward_floats()
    planes = encoded(MASTER, values)
    (decoded,) = MASTER.decode(planes, 0.0)
    assert_same_bits(planes[0], values.astype(bfloat16))
    assert_same_bits(encoded(MASTER, decoded), planes)

    assert np.array_equal(np.isnan(decoded), np.isnan(values))
    bits = values.view(np.int32)[numbers := ~np.isnan(values)]
    error, low = np.abs(decoded.view(np.int32)[numbers] - bits), bits & 0xFFFF
    assert not error[low == 0].any()
    below_a_tie = (low >= 0x7F80) & (low <= 0x8000)  # The byte ends at 127.
    assert error[~below_a_tie].max() == 128 and error.max() == 256


def test_every_finite_master_survives_float32():
    upper = np.r_[1:0x7F80:37, 0x8001:0xFF80:37].astype(np.uint16).view(bfloat16)
    planes = [np.repeat(upper, 256), np.tile(np.arange(-128, 128, dtype=np.int8), upper.size)]
    (decoded,) = MASTER.decode(planes, 0.0)
    assert_same_bits(decoded.astype(bfloat16), planes[0])
    assert_same_bits(encoded(MASTER, decoded), planes)


def test_a_zero_update_leaves_the_master_alone(isa):
    values = awkward_floats()
    values = values[np.isinf(values) | (np.abs(values) > 1e-37) | (values.view(np.uint32) == 0)]
    run = Run(size=values.size)
    run.master = encoded(MASTER, values)
    assert_same_bits(run.step(0.0).master, encoded(MASTER, values))
    assert not run.words.any()


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
def test_a_non_finite_gradient_spoils_its_own_weight_alone(isa, dtype):
    grads = np.resize([np.nan, np.inf, 1, -np.inf, np.nan], 70).astype(dtype)
    grads[::5].view((np.uint8, grads.itemsize))[:] = 0xFF  # The NaN that is closest to a carry.
    master, words = encoded(MASTER, np.ones(70)), np.zeros(70, np.uint16)
    scalars = chunks.Scalars(ADAM.coefficients(1), 0.5, 0.0)
    task = chunks.Task(grads, master, [words], None, scalars, None, 1, in_a_row(70), (40, 40))
    chunks.update("adam", [task], 1.0)
    for weights in master[0].astype(float), MASTER.decode(master, 0.0)[0]:
        np.testing.assert_allclose(
            weights, np.resize([np.nan] * 2 + [0.5] + [np.nan] * 2, 70), 1e-4
        )


@pytest.mark.parametrize("start", [0.02, 1.0, -1.0])
def test_updates_far_under_the_spacing_add_up(start):
    """A sixty-fourth of it each, which float32 itself adds exactly."""
    rate = 2.0 ** (np.floor(np.log2(abs(start))) - 15 - 6)
    master, momentum = encoded(MASTER, np.full(SIZE, start)), np.zeros(SIZE, bfloat16)
    (before,) = MASTER.decode(master, 0.0)
    scalars = chunks.Scalars(rules.Lion(0.9, 0.99).coefficients(1), rate, 0.0)
    arrays = np.ones(SIZE, bfloat16), master, [momentum], None
    for count in range(1000):
        chunks.update("lion", [chunks.Task(*arrays, scalars, None, count, in_a_row(SIZE))], 1.0)
    moved = (before - MASTER.decode(master, 0.0)[0]).astype(float) / rate
    assert moved.mean() == pytest.approx(1000, rel=0.02)  # Five standard errors.
    assert moved.std() < 1.1 * np.sqrt(1000 * 63)  # What independent roundings give.


@pytest.mark.parametrize("bound", [1e-30, 1.0, 1e30, 1e45])
def test_every_word_survives_float32(isa, bound):
    words = np.arange(2**16, dtype=np.uint16)
    if MOMENTS.scale(bound) == 0:
        words = words[(words >> 6 & 0x1FF) >= 8]  # The others would be denormal.
    mu, nu = MOMENTS.decode([words], bound)
    assert np.isfinite([mu, nu]).all()
    assert_same_bits(encoded(MOMENTS, mu, nu, bound=bound), [words])


@given(exponent=st.integers(-45, 55), slack=st.integers(0, 16))
def test_moments_round_to_nearest_whatever_the_scale(exponent, slack):
    rng = np.random.default_rng(0)
    root = 2.0 ** (exponent + rng.uniform(-8, 0, 1001))
    ratio = rng.choice([-1, 1], 1001) * 2 ** rng.uniform(-12, 8, 1001)
    fields = mu, nu = np.float32([ratio * root, root**2])
    bound = MOMENTS.bound_of(fields)
    got = MOMENTS.decode(encoded(MOMENTS, *fields, bound=bound), bound)
    assert (np.abs(got[0] - mu) <= np.abs(mu) / 8 + root / 700).all()
    np.testing.assert_allclose(got[1], nu, rtol=1 / 16)
    loose = bound * 4.0**slack
    assert_same_bits(MOMENTS.decode(encoded(MOMENTS, *fields, bound=loose), loose), got)


@pytest.mark.parametrize("bound", [0.0, 1.0, np.inf])
def test_zeroed_words_are_zero(bound):
    assert_same_bits(MOMENTS.decode([np.zeros(3, np.uint16)], bound), [np.zeros(3, np.float32)] * 2)


def test_moments_round_without_bias(isa):
    """Each to its own neighbours, so mu owes nothing to how nu was rounded."""
    for grad in (1e-3, -0.37, 44.72):  # The last puts nu just below a power of two.
        run = Run(size=2**16).step(grad)
        for got, want in zip(run.moments, (run.mu, run.nu), strict=True):
            assert got.mean() == pytest.approx(want[0], rel=5 * got.std() / abs(want[0]) / 2**8)


def test_rare_rows_take_ordinary_steps_beside_large_neighbours():
    run, rare = Run(rules.Adam(0.9, 0.999, 1e-12), packs_master=False), np.arange(SIZE) % 2 == 1
    for _ in range(3):
        run.step(np.where(rare, 0, 1), steps=200)
        before, exact_before = run.weights, run.exact
        run.step(np.where(rare, 1e-5, 1)).step(np.where(rare, 0, 1), steps=50)
        ratio = ((run.weights - before) / (run.exact - exact_before))[rare]
        assert ratio.mean() == pytest.approx(1, abs=0.02) and ratio.std() < 0.25
        assert 1 / 3 < ratio.min() < ratio.max() < 3


def test_a_nu_below_the_range_is_raised_and_never_zero():
    run = Run(rules.Adam(0.9, 0.999, 1e-30), size=64).step(np.resize([1e6, 1e-9], 64), steps=20)
    assert (run.moments[1][1::2] > run.nu[1::2]).all()
    assert (np.abs(run.weights) <= 1.5 * np.abs(run.exact)).all()


@pytest.mark.parametrize("factor", [0.1, 10])
def test_nu_follows_a_change_of_scale_at_float32s_pace(factor):
    run = Run().step(1.0, steps=1000)
    for _ in range(3):
        run.step(factor, steps=500)
        assert run.moments[1].mean() == pytest.approx(run.nu.mean(), rel=0.03)


def test_a_faint_signal_in_mu_is_not_rounded_away():
    run = Run(packs_master=False).step(1.0).step(0.0, steps=200)  # mu is gone, and nu is large.
    run.start = run.exact = run.weights
    run.step(1e-4, steps=300).assert_follows(bias=0.02, scatter=0.2)


def test_without_a_gradient_an_element_comes_to_rest():
    run, never = Run(start=0.02), np.arange(SIZE) % 2 == 1
    run.step(np.where(never, 0, 1)).step(0.0, steps=300)
    rested = run.weights
    assert_same_bits(run.step(0.0, steps=100).weights, rested)
    assert_same_bits(rested[never], run.start[never])
    assert not run.moments[0].any() and not run.moments[1][never].any()
    run.assert_follows(bias=0.02, scatter=0.2)


@pytest.mark.parametrize("size", [1e-12, 1e-6, 1.0, 1e9, 1e17])
def test_any_size_of_gradient_works(size):
    Run(rules.Adam(0.9, 0.999, 1e-8 * size)).wander(60, size).assert_follows(
        bias=0.02, scatter=0.15
    )


@pytest.mark.parametrize("size", [4e-18, 1e19])
def test_the_ends_of_float32s_range_work(size):
    """Beyond them, the square of the gradient is flushed or overflows, packed or not."""
    run = Run(rules.Adam(0.9, 0.999, 0.0)).step(size, steps=60)
    run.assert_follows(bias=0.02, scatter=0.15)


def test_the_size_of_the_gradient_may_jump():
    run = Run(rules.Adam(0.9, 0.9, 1e-30))
    for size in (1e-12, 1e12, 1e10):
        run.wander(40, size)
    run.assert_follows(bias=0.02, scatter=0.15)


@pytest.mark.parametrize(
    "b1, b2", [(0.9, 0.95), (0.0, 0.999), (0.5, 0.9999), (0.9, 0.99999), (0.99, 0.999), (0.95, 0.8)]
)
def test_any_betas_work(b1, b2):
    Run(rules.Adam(b1, b2, 1e-8)).wander(200).assert_follows(bias=0.02, scatter=0.25)


CASES = [
    ("adam", True, bfloat16),
    ("adam", True, np.float32),
    ("nadam", True, np.float32),
    ("adam", False, np.float16),
    ("lion", True, bfloat16),
    ("adagrad", True, np.float32),
]


def task_of(name, packs_master, dtype, size, has_forecast):
    """A task in mid-run, and the same with its state in float32."""
    eps_root = 1e-2 if name == "nadam" or has_forecast else 0.0  # Without it, a loop of its own.
    adam = rules.Adam(0.9, 0.999, 1e-3, eps_root, nesterov=name == "nadam")
    rule = {"lion": rules.Lion(0.9, 0.99), "adagrad": rules.Adagrad(0.1, 1e-7)}.get(name, adam)
    weights, grads, mu, root = np.random.default_rng(0).normal(size=(4, size)).astype(np.float32)
    master = encoded(MASTER, weights) if packs_master else [weights]
    if len(rule.moments) == 2:
        moments = encoded(MOMENTS, mu * root, root**2, bound=1e6)
        wide = MOMENTS.decode(moments, 1e6)
    else:
        moments = [(root**2).astype(bfloat16)]
        wide = [moments[0].astype(np.float32)]
    now, then = (chunks.Scalars(rule.coefficients(n), 0.01 * n, 0.1) for n in (7, 8))
    out = np.zeros(size, bfloat16 if packs_master else dtype)
    rest = now, then if has_forecast else None, 7, in_a_row(size, 2**32 - 40)
    scales = MOMENTS.scale(1e6), MOMENTS.scale(1e7)
    task = chunks.Task(grads.astype(dtype), master, moments, out, *rest, scales)
    plain = MASTER.decode(master, 0.0) if packs_master else [weights.copy()]
    return task, task._replace(master=plain, moments=wide, out=out.copy(), positions=None)


@pytest.mark.parametrize("has_forecast", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_packed_step_is_the_float32_step_rounded(isa, case, has_forecast):
    name, packs_master, _ = case
    task, plain = task_of(*case, 1001, has_forecast)
    chunks.update(name, [task, plain], 0.5)
    (weights,) = MASTER.decode(task.master, 0.0) if packs_master else task.master
    spacing = 2**-15 if packs_master else 2**-22
    np.testing.assert_allclose(weights, plain.master[0], rtol=spacing, atol=1e-7)
    if has_forecast:  # The last bits of float32 differ, and that can tip a tie.
        assert np.count_nonzero(task.out != plain.out) <= 1
        np.testing.assert_allclose(task.out.astype(float), plain.out.astype(float), rtol=2**-7)
    else:
        assert_same_bits(task.out, weights.astype(task.out.dtype))
    if len(plain.moments) == 2:
        (mu, nu), (want_mu, want_nu) = MOMENTS.decode(task.moments, 1e7), plain.moments
        assert (np.abs(mu - want_mu) <= np.abs(want_mu) / 4 + np.sqrt(nu) / 350).all()
        np.testing.assert_allclose(nu, want_nu, rtol=1 / 8)
    else:
        np.testing.assert_allclose(task.moments[0].astype(float), plain.moments[0], rtol=2**-7)


def test_eps_root_counts_without_a_forecast_too(isa):
    task, plain = (x._replace(forecast=None) for x in task_of(*CASES[0], 64, True))
    chunks.update("adam", [task, plain], 0.5)
    np.testing.assert_allclose(MASTER.decode(task.master, 0.0), plain.master, 2**-15, 1e-7)


@given(st.sampled_from(CASES), st.booleans(), st.lists(st.integers(0, 1001), max_size=4))
def test_bits_do_not_depend_on_chunks_or_instruction_set(isa, case, has_forecast, cuts):
    (whole, _), (cut, _) = (task_of(*case, 1001, has_forecast) for _ in "ab")
    rows = chunks.Positions(cut.positions.row_starts + np.arange(0, 1001, 77, np.uint64), 77, 0)
    tasks = [
        cut._replace(
            grads=cut.grads[a:b],
            master=[x[a:b] for x in cut.master],
            moments=[x[a:b] for x in cut.moments],
            out=cut.out[a:b],
            positions=rows._replace(first=a),
        )
        for a, b in itertools.pairwise([0, *sorted(cuts), 1001])
    ]
    chunks.update(case[0], tasks, 0.5)
    _native.select_isa("scalar")
    chunks.update(case[0], [whole], 0.5)
    _native.select_isa(isa)
    assert_same_bits(cut[:4], whole[:4])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"positions": None}, "no such combination"),
        ({"out": np.zeros(8, np.float16)}, "no such combination"),
        ({"moments": list(np.zeros((2, 8), np.float32))}, "no such combination"),
        ({"moments": [np.zeros(8, np.int16)]}, r"moment\[1\] has dtype int16; it must be uint16"),
        ({"master": [np.zeros(8, bfloat16)]}, "has dtype bfloat16; it must be float32"),
        ({"master": [np.zeros(8, bfloat16), np.zeros(7, np.int8)]}, r"residuals\[1\] has shape"),
        ({"scales": (0, 96)}, "scale is out of range"),
        ({"scales": (-1, 0)}, "scale is out of range"),
        ({"positions": in_a_row(7)}, "do not cover"),
        ({"positions": in_a_row(8)._replace(first=1)}, "do not cover"),
        ({"out": None}, "a forecast needs"),
    ],
)
def test_an_unfit_task_is_refused_and_nothing_is_written(change, message):
    good, bad, untouched = (task_of(*CASES[0], 8, True)[0] for _ in "abc")
    with pytest.raises((TypeError, ValueError), match=message):
        chunks.update("adam", [good, bad._replace(**change)], 1.0)
    assert_same_bits(good[:4], untouched[:4])
