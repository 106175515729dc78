"""The simulated card itself: its arithmetic against the CPU backend's, and its driver's rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simulator
from support import assert_close, assert_same_bits, run_code

pytestmark = pytest.mark.simulated

# Each takes two square matrices, and keeps its result small.
SMOOTH = {
    "product": lambda x, y: x @ y / len(x),
    "batched": lambda x, y: (
        jnp.einsum("bij,bkj->ik", jnp.stack([x, y]), jnp.stack([y, x])) / len(x)
    ),
    "softmax": lambda x, y: jax.nn.softmax(x, 0) + jax.nn.log_softmax(y) / 8,
    "norm": lambda x, y: x * jax.lax.rsqrt(1 + jnp.mean(y * y, -1, keepdims=True)),
    "transposed": lambda x, y: jnp.tanh(x.T - y),
    "waves": lambda x, y: jnp.sin(x) * jnp.cos(3 * y),
    "activations": lambda x, y: jax.nn.gelu(x) / 2 + jax.nn.silu(y) / 2,
    "power": lambda x, y: (1 + x * x) ** -0.3 + jnp.log1p(y * y),
    "running sum": lambda x, y: jnp.cumsum(x, 1) / len(x) + y[::-1] / 2,
    "lookup": lambda x, y: x[np.arange(len(x)) * 3 % len(x) // 2] + y / 2,
    "loop": lambda x, y: jax.lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, x[0], y)[1],
    "branch": lambda x, y: jax.lax.cond(x.sum() < 1e9, jnp.subtract, jnp.add, x, y) / 2,
}
EXACT = {
    "bits": lambda x, y: (x << (y & 7)) ^ (y >> 3),
    "division": lambda x, y: x // (y % 9 + 1) + x % 7,
    "extremes": lambda x, y: jnp.maximum(x, y.min(0)) - jnp.argmax(y, 1).astype(x.dtype),
    "sort": lambda x, y: jnp.sort(x) + jnp.argsort(y, 0).astype(x.dtype),
    "scatter": lambda x, y: x.at[(y[0] % len(x)).astype(np.int32)].add(y),
    "counts": lambda x, y: jax.lax.population_count(x) + jax.lax.clz(y),
    "random": lambda x, y: x ^ jax.random.bits(jax.random.key(y[0, 0]), x.shape).astype(x.dtype),
    "halves": lambda x, y: (
        ((x % 101).astype(jnp.bfloat16) * (y % 3)).astype(np.int32).astype(x.dtype)
    ),
}
SIZES = st.sampled_from([1, 7, 32, 45, 130])


def programs(operations):
    return st.lists(st.sampled_from(sorted(operations)), min_size=1, max_size=4)


def composed(operations, names):
    def program(x, y):
        for name in names:
            x, y = operations[name](x, y), x
        return x

    return program


def on_both(fn, *arguments):
    devices = jax.devices("gpu")[0], jax.devices("cpu")[0]
    return [jax.device_get(jax.jit(fn)(*jax.device_put(arguments, x))) for x in devices]


@given(programs(SMOOTH), SIZES, st.integers(0, 99))
@settings(max_examples=25)
def test_random_programs_and_their_gradients_agree_with_the_cpu(names, size, seed):
    x, y, weights = np.random.default_rng(seed).normal(size=(3, size, size)).astype(np.float32)

    def with_gradients(x, y):
        result, pull_back = jax.vjp(composed(SMOOTH, names), x, y)
        return result, pull_back(weights)

    assert_close(*on_both(with_gradients, x, y), 1e-4)


@given(programs(EXACT), SIZES, st.sampled_from([np.int8, np.uint16, np.int32, np.uint32]))
@settings(max_examples=25)
def test_random_programs_of_integers_give_the_cpus_bits(names, size, dtype):
    x, y = np.random.default_rng(size).integers(-(2**31), 2**31, (2, size, size)).astype(dtype)
    assert_same_bits(*on_both(composed(EXACT, names), x, y))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_products_of_halves_sum_in_float32_and_are_counted(dtype):
    x, y = np.random.default_rng(0).normal(size=(2, 96, 96)).astype(dtype)
    with simulator.counting("flops_16") as counted:
        got = np.asarray(jnp.matmul(x, y, preferred_element_type=np.float32, precision="default"))
    assert_close(got, np.float32(np.float64(x) @ np.float64(y)))
    assert counted["flops_16"] == 2 * 96**3


DRIVER = """
    import ctypes as c, mmap
    driver, context, card, stream = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_void_p(), c.c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(c.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    driver.cuStreamCreate(c.byref(stream), 1)
    driver.cuMemAlloc_v2(c.byref(card), 8192)
    pages = mmap.mmap(-1, 8192)
    host = c.addressof(c.c_char.from_buffer(pages))
    pin = lambda at: driver.cuMemHostRegister_v2(c.c_void_p(host + at), 4096, 0)
    down = lambda size: driver.cuMemcpyDtoHAsync_v2(c.c_void_p(host), card, size, stream)
    driver.cuMemsetD8Async(card, 7, 8192, stream)
"""


def test_a_copy_has_not_happened_until_it_is_waited_for():
    steps = (
        "pin(0); down(4096); print(pages[0]); driver.cuStreamSynchronize(stream); print(pages[0])"
    )
    assert run_code(f"{DRIVER}    {steps}").stdout.split() == ["0", "7"]


@pytest.mark.parametrize(
    "mistake, reason",
    [
        ("pin(0); pin(4096); print(down(8192))", "pinned"),
        ("pin(0); print(pin(0))", "to pin memory twice"),
        ("print(driver.cuMemsetD8Async(card, 0, 1 << 20, stream))", "runs past its allocation"),
        ("print(driver.cuMemFree_v2(c.c_void_p(host)))", "not allocated"),
    ],
)
def test_the_driver_refuses(mistake, reason):
    result = run_code(f"{DRIVER}    {mistake}")
    assert int(result.stdout) and reason in result.stderr


def test_the_cpu_cannot_read_the_cards_memory():
    result = run_code(f"{DRIVER}    c.string_at(card, 1)", check=False)
    assert result.returncode < 0
