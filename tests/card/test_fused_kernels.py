"""Our Triton kernels on the simulated card, element by element against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm_models
import simulator
from jaxoffload.llm.network import attention, delta_net, ragged
from jaxoffload.llm.triton_kernels import flash, rms
from support import assert_same_bits, run_code

pytestmark = pytest.mark.simulated


def passes(mix, inputs, first, d_out):
    def run(inputs, first, d_out):
        out, backward = jax.vjp(lambda *x: mix(*x, first), *inputs)
        return out, *backward(d_out)

    return jax.device_get(jax.jit(run)(inputs, first, d_out))


def in_float64(mix, inputs, first, d_out):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return passes(mix, list(map(np.float64, inputs)), first, np.float64(d_out))


def assert_rounded(got, want, dtype, roundings):
    """Each element may be off by so many roundings of the largest in its array."""
    for ours, exact in zip(got, want, strict=True):
        allowed = roundings * jnp.finfo(dtype).eps.astype(float) / 2 * np.abs(exact).max()
        np.testing.assert_allclose(np.float64(ours), exact, rtol=0, atol=allowed + 1e-5)


def firsts(rng, rows, length):
    segments = np.cumsum(rng.random((rows, length)) < rng.choice([0, 0.01, 0.2], (rows, 1)), 1)
    return np.asarray(attention.first_visible(jnp.asarray(segments)))


def dense_attention(query, key, value, first, sinks=None):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    index = np.arange(query.shape[1])
    is_seen = (jnp.minimum(first, index)[..., None] <= index) & (index <= index[:, None])
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
    scores = jnp.where(is_seen[:, None], scores, -np.inf)
    if sinks is not None:  # One more key, which has no value.
        scores = jnp.append(scores, jnp.zeros_like(scores[..., :1]) + sinks[:, None, None], -1)
    weights = jax.nn.softmax(scores)[..., : len(index)]
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


@pytest.mark.parametrize(
    "heads, kv_heads, features, dtype, longest",
    [
        (4, 2, 64, jnp.bfloat16, 300),
        (2, 2, 96, jnp.float16, 150),
        (3, 1, 128, jnp.bfloat16, 150),
        (2, 1, 256, jnp.float16, 90),
        (2, 1, 512, jnp.bfloat16, 50),
    ],
)
@given(seed=st.integers(0, 2**31))
@settings(max_examples=3)
def test_attention_and_its_gradients(heads, kv_heads, features, dtype, longest, seed):
    rng = np.random.default_rng(seed)
    rows, length = rng.integers(1, 3), rng.integers(longest // 2, longest) | 1
    draw = lambda count: rng.normal(size=(rows, length, count, features)).astype(dtype)
    inputs, d_out = [draw(heads), draw(kv_heads), draw(kv_heads)], draw(heads)
    first = np.array(attention.within(firsts(rng, rows, length), rng.choice([5, 40, 999])))
    first[-1, rng.integers(length // 2, length) :] = attention.UNUSED
    got = passes(flash.attend, inputs, first, d_out)
    assert_rounded(got, in_float64(dense_attention, inputs, first, d_out), dtype, 3)


def test_attention_with_sinks():
    rng = np.random.default_rng(0)
    draw = lambda count: rng.normal(size=(2, 141, count, 64)).astype(jnp.bfloat16)
    inputs, d_out = [draw(4), draw(2), draw(2), np.float32([-3, 0, 2, 9])], draw(4)
    first = attention.within(firsts(rng, 2, 141), 40)
    reorder = lambda attend: lambda *x: attend(*x[:3], x[4], x[3])
    got = passes(reorder(flash.attend), inputs, first, d_out)
    assert_rounded(got, in_float64(reorder(dense_attention), inputs, first, d_out), jnp.bfloat16, 3)


@pytest.mark.parametrize(
    "loads, sizes, inputs_first, dtype",
    [
        ([131, 0, 1, 40, 9], (136, 72), False, jnp.bfloat16),
        ([0, 0, 181, 0], (40, 160), True, jnp.float16),
        ([0, 0, 7], (10, 3), False, jnp.bfloat16),
    ],
    ids=["uneven", "all with one expert", "all padding"],
)
def test_the_grouped_product_and_its_gradients(loads, sizes, inputs_first, dtype):
    multiply = ragged.IMPLEMENTATIONS["fused"]
    llm_models.check_grouped_product(multiply, loads, sum(loads), sizes, inputs_first, dtype)


def test_attention_skips_what_no_query_sees_and_repeats_its_bits():
    inputs = list(np.random.default_rng(0).normal(size=(3, 1, 512, 1, 64)).astype(jnp.bfloat16))
    index, flops = np.arange(512, dtype=np.int32)[None], []
    for first in (0 * index, index // 128 * 128):
        with simulator.counting("flops_16") as counted:
            results = passes(flash.attend, inputs, first, inputs[0])
        dense = 512**2 * 64 * 2 * (2 + 3 + 4)  # Products of the three kernels.
        flops.append(counted["flops_16"] / dense)
    assert flops == pytest.approx([10 / 16, 4 / 16], rel=0.1)
    assert_same_bits(passes(flash.attend, inputs, first, inputs[0]), results)


def token_by_token(query, key, value, log_decay, strength, first):
    unit = lambda x: x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)
    query, key = (jnp.repeat(unit(x), value.shape[2] // x.shape[2], 2) for x in (query, key))
    decay = jnp.exp(log_decay) * (first != np.arange(first.shape[1]))[..., None]

    def token(state, inputs):
        query, key, value, decay, strength = inputs
        state *= decay[..., None, None]
        written = strength[..., None] * (value - jnp.einsum("bhk,bhkv->bhv", key, state))
        state += key[..., None] * written[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", query, state) / np.sqrt(key.shape[-1])

    state = jnp.zeros((len(key), *key.shape[2:], value.shape[-1]))
    inputs = [x.swapaxes(0, 1) for x in (query, key, value, decay, strength)]
    return jax.lax.scan(token, state, inputs)[1].swapaxes(0, 1)


@pytest.mark.parametrize(
    "keys, values, dtype, span", [(128, 128, jnp.bfloat16, 8192), (24, 40, jnp.float16, 128)]
)
@given(seed=st.integers(0, 2**31))
@settings(max_examples=2)
def test_the_delta_net_and_its_gradients(keys, values, dtype, span, seed):
    rng = np.random.default_rng(seed)
    rows, length = rng.integers(1, 3), rng.integers(130, 200) | 1
    draw = lambda *shape: rng.normal(size=(rows, length, *shape)).astype(dtype)
    rates = rng.uniform(size=(2, rows, length, 2)).astype(np.float32)
    inputs = [draw(1, keys), draw(1, keys), draw(2, values), -rates[0] / 16, rates[1]]
    first, d_out = firsts(rng, rows, length), draw(2, values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta_net, "SPAN_TOKENS", span)
        got = passes(delta_net.IMPLEMENTATIONS["fused"], inputs, first, d_out)
    assert_rounded(got, in_float64(token_by_token, inputs, first, d_out), dtype, 8)


@pytest.mark.parametrize(
    "shape, dtype", [((3840,), jnp.bfloat16), ((3, 24), jnp.float16), ((8192,), jnp.bfloat16)]
)
@given(seed=st.integers(0, 2**31))
@settings(max_examples=2)
def test_the_norm_and_its_gradients(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    x, d_out = rng.normal(0, 0.1, (2, 2, rng.integers(9, 30), *shape)).astype(dtype)
    inputs = [x, rng.normal(size=shape[-1]).astype(np.float32)]
    got = passes(lambda x, scale, _: rms.normalize(x, scale, 0.01), inputs, None, d_out)
    exact = lambda x, scale, _: x * scale / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 0.01)
    assert_rounded(got, in_float64(exact, inputs, None, d_out), dtype, 1)


def test_a_kernel_runs_eagerly_and_under_vmap():
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 24)).astype(np.float16)
    norm = lambda x: rms.normalize(jnp.asarray(x), jnp.arange(24.0), 0.01)
    assert_same_bits(jax.vmap(norm, 1)(x), np.stack([norm(x[:, i]) for i in range(3)]))


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_kernels_work_in_tiles_and_on_a_mesh(replicas):
    code = """
        import sys, jax, numpy as np
        import llm_models
        from jaxoffload import llm
        from jaxoffload.llm.network import tiles
        from jaxoffload.llm.network.layer import Implementations

        model = llm.describe(llm_models.QWEN3_5_MOE)
        model = model.with_implementations(Implementations(*["fused"] * 4))
        # With larger weights, one rounding of them moves even a float32 gradient by a tenth.
        params = jax.tree.map(lambda x: np.float16(x / 4), llm_models.weights(model))
        batch = llm_models.packed([[9, 20], [29], [3, 26], [14, 15]])
        gradient = lambda: jax.device_get(jax.jit(jax.grad(model.loss))(params, batch))
        alone = gradient()
        tiles.ELEMENTS = 29 * model.config.width
        jax.clear_caches()
        devices = np.reshape(jax.devices(), (int(sys.argv[1]), -1))
        with jax.set_mesh(jax.sharding.Mesh(devices, ("data", "model"))):
            split = gradient()
        norm = lambda x: np.linalg.norm(np.float32(x))
        print(max(jax.tree.leaves(jax.tree.map(lambda a, b: norm(a - b) / norm(b), split, alone))))
    """
    assert float(run_code(code, replicas, CUDA_SIM_DEVICES="2").stdout) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, most_launches", [("llama-8b", 11_000), ("qwen3.5-9b", 24_000), ("qwen3-30b-a3b", 24_000)]
)
def test_a_step_of_real_size_takes_few_launches_and_no_wait_in_its_layers(name, most_launches):
    code = """
        import sys
        import simulator
        from benchmarks import step_cost

        with simulator.setting("total_bytes", 200 << 30):
            cost = step_cost.extended(sys.argv[1], "fused", step_cost.batch_of(8, 4096, 700))
        print(cost.launches, cost.counts["stream_waits"])
    """
    launches, waits = map(float, run_code(code, name).stdout.split())
    assert 1000 < launches <= most_launches and waits <= 2
