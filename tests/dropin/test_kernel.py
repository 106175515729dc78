import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxoffload import _native, kernel
from jaxoffload.kernel import chunks, rules
from support import assert_same_bits

DTYPES = [np.float32, jnp.bfloat16, np.float16]
THREADED = 2**19 + 37


def problem(size, grad_dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    params, grads, mu = rng.normal(size=(3, size)).astype(np.float32)
    nu = rng.uniform(0.01, 1, size).astype(np.float32)
    return {"params": params, "grads": grads.astype(grad_dtype), "mu": mu, "nu": nu}


def step(arrays, **options):
    kernel.adam_step(**arrays, **{"step": 3, "learning_rate": 0.01, **options})
    return arrays


def reference(arrays, step, learning_rate, b1, b2, eps, weight_decay, grad_scale):
    params, grads, mu, nu = (x.astype(np.float64) for x in arrays.values())
    grads = grads * grad_scale
    mu, nu = b1 * mu + (1 - b1) * grads, b2 * nu + (1 - b2) * grads**2
    direction = mu / (1 - b1**step) / (np.sqrt(nu / (1 - b2**step)) + eps)
    return {
        "params": params - learning_rate * (direction + weight_decay * params),
        "mu": mu,
        "nu": nu,
    }


@given(
    size=st.integers(0, 200) | st.just(THREADED),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "step": st.integers(1, 10) | st.just(2**40),
            "learning_rate": st.floats(0, 0.05),
            "b1": st.floats(0, 0.95),
            "b2": st.floats(0.5, 0.9999),
            "eps": st.floats(0, 1e-2),
            "weight_decay": st.floats(0, 1),
            "grad_scale": st.floats(1e-3, 2),
        }
    ),
)
def test_matches_float64(isa, size, dtype, options):
    arrays = problem(size, dtype, seed=size)
    want = reference(arrays, **options)
    step(arrays, **options)
    for name, values in want.items():
        np.testing.assert_allclose(arrays[name], values, rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_out_is_jax_cast_bit_for_bit(isa, dtype):
    ties = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    bits = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array(ties, np.uint32)
    values = bits.ravel().view(np.float32)
    out = kernel.zeros(values.size, dtype)
    _native.cast([values], [out])
    cast = lambda x: jax.device_put(x, jax.devices("cpu")[0]).astype(dtype)  # GPUs' NaNs differ.
    assert_same_bits(out, cast(values))

    arrays = step({**problem(values.size), "params": values.copy()}, out=out)
    assert_same_bits(out, cast(arrays["params"]))
    assert np.array_equal(np.isnan(out.astype(np.float32)), np.isnan(values))
    assert np.array_equal(np.isinf(arrays["params"]), np.isinf(values))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_gradient_is_widened_exactly(isa, dtype):
    narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = np.empty(2**16, np.float32)
    _native.cast([narrow], [wide])
    np.testing.assert_array_equal(wide, narrow.astype(np.float32))


@given(cuts=st.lists(st.integers(0, THREADED), max_size=6), dtype=st.sampled_from(DTYPES))
def test_bits_do_not_depend_on_leaves_or_instruction_set(isa, cuts, dtype):
    whole, parts = ({**problem(THREADED, dtype), "out": np.zeros(THREADED, dtype)} for _ in "ab")
    step({name: np.split(x, sorted(cuts)) for name, x in parts.items()}, weight_decay=0.1)
    _native.select_isa(_native.supported_isas()[0])
    step(whole, weight_decay=0.1)
    _native.select_isa(isa)
    assert_same_bits(parts, whole)


def exact_step(rule, step, weights, grads, moments, rate, decay):
    """Each rule as its paper has it, in float64."""
    if rule.name == "lion":
        direction = np.sign(rule.b1 * moments[0] + (1 - rule.b1) * grads)
        moments = [rule.b2 * moments[0] + (1 - rule.b2) * grads]
    elif rule.name == "adagrad":
        moments = [moments[0] + grads**2]
        direction = grads / np.sqrt(moments[0] + rule.eps)
    else:
        b1, b2 = rule.b1, rule.b2
        moments = mu, nu = b1 * moments[0] + (1 - b1) * grads, b2 * moments[1] + (1 - b2) * grads**2
        mean = mu / (1 - b1**step)
        if rule.nesterov:
            mean = b1 * mu / (1 - b1 ** (step + 1)) + (1 - b1) * grads / (1 - b1**step)
        direction = mean / (np.sqrt(nu / (1 - b2**step) + rule.eps_root) + rule.eps)
    return weights - rate * (direction + decay * weights), moments


@pytest.mark.parametrize(
    "rule",
    [
        rules.Adam(0.8, 0.9, 1e-3, 1e-4),
        rules.Adam(0.8, 0.9, 1e-3, nesterov=True),
        rules.Lion(0.9, 0.6),
        rules.Adagrad(0.0, 1e-3),
    ],
    ids=lambda rule: rule.name,
)
def test_the_forecast_is_a_second_step_that_the_state_does_not_take(isa, rule):
    """In one call, each task with scalars of its own."""
    tasks, wanted = [], []
    for step, rates, decays in [(1, (0.1, 0.2), (0.0, 0.3)), (5, (0.3, 0.05), (0.2, 0.0))]:
        weights, grads, mu, nu = problem(77, seed=step).values()
        moments = [{"mu": mu}.get(name, nu) for name in rule.moments]
        now, then = map(chunks.Scalars, map(rule.coefficients, (step, step + 1)), rates, decays)
        tasks.append(chunks.Task(grads, [weights], moments, 0 * weights, now, then, step, None))
        grads, moments = 0.5 * np.float64(grads), np.float64(moments)
        weights, moments = exact_step(rule, step, np.float64(weights), grads, moments, *now[1:])
        ahead, _ = exact_step(rule, step + 1, weights, grads, moments, *then[1:])
        wanted.append([weights, *moments, ahead])
    chunks.update(rule.name, tasks, 0.5)
    got = [[*task.master, *task.moments, task.out] for task in tasks]
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=3e-7)


def test_each_array_gets_its_own_norm(isa):
    sources = [problem(size, jnp.bfloat16)["grads"] for size in (5, 0, THREADED, 64)]
    want = np.array([np.sum(x.astype(float) ** 2) for x in sources])
    np.testing.assert_allclose(chunks.squared_norms(sources), want, rtol=1e-7)
    sums = [np.full(x.size, np.nan, np.float32) for x in sources]
    np.testing.assert_allclose(chunks.accumulate(sources, sums, 0.5, True), want / 4, rtol=1e-7)
    np.testing.assert_allclose(chunks.accumulate(sources, sums, 1.5, False), want * 4, rtol=1e-7)


def test_a_sum_in_bfloat16_has_no_bias(isa):
    """To nearest, each of the 64 terms would be rounded away."""
    size, term = 2**14, 2**-9 * 1.5
    whole, cut = np.ones((2, size), jnp.bfloat16)
    source = np.full(size, 2 * term, jnp.bfloat16)
    row = chunks.Positions(np.array([3], np.uint64), size, 0)
    for count in range(64):
        norms = chunks.accumulate([source], [whole], 0.5, False, count, [row])
        pieces = np.split(source, [77]), np.split(cut, [77])
        chunks.accumulate(*pieces, 0.5, False, count, [row, row._replace(first=77)])
    assert_same_bits(cut, whole)
    assert norms == chunks.squared_norms([whole])
    deviation = 2**-7 * np.sqrt(64 * 3 / 8 * 5 / 8)  # Of 64 independent roundings.
    assert whole.astype(float).std() == pytest.approx(deviation, rel=0.05)
    assert whole.astype(float).mean() == pytest.approx(1 + 64 * term, abs=5 * deviation / 2**7)
    chunks.accumulate([source], [whole], 1.0, True, 0, [row])
    assert_same_bits(whole, source)


def test_concurrent_callers_get_their_own_results():
    want = [step(problem(THREADED, seed=seed)) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(step, [problem(THREADED, seed=seed) for seed in range(8)]))
    assert_same_bits(got, want)


def test_python_runs_during_a_step():
    """Another thread sees the first weight change while the last has not."""
    arrays = {name: np.ones(2**23, np.float32) for name in ("params", "grads", "mu", "nu")}
    seen = threading.Event()

    def train():
        for _ in range(500):
            if not seen.is_set():
                step(arrays)

    trainer = threading.Thread(target=train)
    trainer.start()
    while trainer.is_alive():
        first, last = memoryview(arrays["params"])[:: 2**23 - 1].tolist()
        if first != last:
            seen.set()
    assert seen.is_set()


def test_denormal_moments_are_flushed_for_the_kernel_alone(isa):
    arrays = problem(THREADED)
    arrays["grads"][:] = 0
    arrays["mu"][:] = arrays["nu"][:] = 1e-39
    step(arrays)
    assert not arrays["mu"].view(np.uint32).any() and not arrays["nu"].view(np.uint32).any()
    assert np.float32(1e-39) * np.float32(2) > 0


@given(size=st.integers(0, 200) | st.just(THREADED), dtype=st.sampled_from(DTYPES))
def test_squared_norm(isa, size, dtype):
    grads = problem(size, dtype)["grads"]
    want = np.sum(grads.astype(np.float64) ** 2)
    assert kernel.squared_norm(grads) == pytest.approx(want, rel=1e-7)
    assert kernel.squared_norm([grads, grads]) == pytest.approx(2 * want, rel=1e-7)


@given(
    index=st.integers(0, 4999),
    dtype=st.sampled_from(DTYPES),
    value=st.sampled_from([np.nan, np.inf, -np.inf]),
)
def test_squared_norm_shows_any_non_finite_element(isa, index, dtype, value):
    grads = np.ones(5000, dtype)
    grads[index] = value
    assert not np.isfinite(kernel.squared_norm(grads))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("value", [3e38, 1e19, 1e-19, 1e-30])
def test_squared_norm_neither_overflows_nor_underflows(isa, value, dtype):
    want = 5000 * float(dtype(value)) ** 2
    got = kernel.squared_norm(np.full(5000, value, dtype))
    assert got == pytest.approx(want, rel=1e-7, abs=0)


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype)


BAD_ARRAYS = [
    ("params", lambda a: a["params"].astype(np.float64), TypeError, "params has dtype float64"),
    ("params", lambda a: a["params"].astype(np.float16), TypeError, "params has dtype float16"),
    ("grads", lambda a: a["grads"].astype(np.int32), TypeError, "grads has dtype int32"),
    ("grads", lambda a: a["grads"].astype(">f4"), TypeError, "grads has dtype >f4"),
    ("nu", lambda a: a["nu"].astype(np.float16), TypeError, "nu has dtype float16"),
    ("out", lambda a: np.zeros(64, np.uint16), TypeError, "out has dtype uint16"),
    ("mu", lambda a: jnp.zeros(64), TypeError, "mu must be a NumPy array"),
    ("mu", lambda a: None, TypeError, "mu must be a NumPy array"),
    ("grads", lambda a: a["grads"][:63], ValueError, r"grads has shape \(63,\)"),
    ("out", lambda a: np.zeros(65, np.float16), ValueError, r"out has shape \(65,\)"),
    ("mu", lambda a: [a["mu"][:32], a["mu"][32:]], ValueError, "mu has 2 arrays"),
    ("grads", lambda a: np.zeros(128, np.float32)[::2], ValueError, "grads is strided"),
    ("mu", lambda a: a["mu"][::-1], ValueError, "mu is strided"),
    ("nu", lambda a: read_only(a["nu"]), ValueError, "nu is read-only"),
    ("out", lambda a: read_only(a["nu"]), ValueError, "out is read-only"),
    ("nu", lambda a: a["mu"], ValueError, "mu and nu overlap"),
    ("grads", lambda a: a["params"], ValueError, "params and grads overlap"),
    ("out", lambda a: a["grads"].view(np.float16)[63:127], ValueError, "grads and out overlap"),
]


@pytest.mark.parametrize("name, spoil, error, message", BAD_ARRAYS)
def test_bad_array_is_named_and_nothing_is_written(name, spoil, error, message):
    arrays = problem(64)
    with pytest.raises(error, match=message):
        step({**arrays, name: spoil(arrays)})
    assert_same_bits(arrays, problem(64))


def test_bad_leaf_of_many_is_named_and_nothing_is_written():
    arrays = problem(64)
    leaves = {name: list(x.reshape(4, 2, 8)) for name, x in arrays.items()}
    leaves["grads"][3] = leaves["grads"][3].reshape(8, 2)
    with pytest.raises(ValueError, match=r"grads\[3\] has shape \(8, 2\)"):
        step(leaves)
    assert_same_bits(arrays, problem(64))


def test_gradients_may_be_read_only_and_shared():
    grads, a, b = read_only(problem(9)["grads"]), problem(9), problem(9)
    step({**{name: [a[name], b[name]] for name in a}, "grads": [grads, grads]})
    assert_same_bits([a, b], [step(problem(9))] * 2)


@pytest.mark.parametrize(
    "name, value",
    [
        ("step", 0),
        ("step", 1.5),
        ("b1", 1.0),
        ("b2", -0.1),
        ("eps", -1),
        ("learning_rate", np.nan),
        ("learning_rate", "0.1"),
        ("grad_scale", 1e39),
        ("offset", -1),
    ],
)
def test_bad_option_is_named(name, value):
    arrays = problem(8)
    with pytest.raises((TypeError, ValueError), match=name):
        step(arrays, **{name: value})
    assert_same_bits(arrays, problem(8))


@pytest.mark.parametrize("shape", [(), 0, 5, (3, 0), (7, 11), (1025, 1025)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros(shape, dtype):
    array = kernel.zeros(shape, dtype)
    assert_same_bits(array, np.zeros(shape, dtype))
    assert array.flags.writeable and array.flags.c_contiguous
    assert array.size == 0 or array.ctypes.data % 64 == 0


def test_zeros_names_the_bytes_it_cannot_have():
    with pytest.raises(MemoryError, match="GiB"):
        kernel.zeros(2**58)


@pytest.mark.huge
def test_leaf_of_more_than_2_to_the_31_elements(tmp_path):
    size = 2**31 + 21
    dtypes = {"params": np.float32, "grads": jnp.bfloat16, "mu": jnp.bfloat16, "nu": jnp.bfloat16}
    arrays = {k: np.memmap(tmp_path / k, dtype, "w+", shape=size) for k, dtype in dtypes.items()}
    marked = [0, 2**31 - 1, 2**31, size - 1]
    arrays["grads"][marked] = 2
    assert kernel.squared_norm(arrays["grads"]) == 16
    step(arrays, step=1)
    np.testing.assert_allclose(arrays["params"][marked], -0.01, rtol=1e-6)
    assert kernel.squared_norm(arrays["params"]) == pytest.approx(4e-4)
    for name in dtypes:
        (tmp_path / name).unlink()
