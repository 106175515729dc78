"""The Trainer's step under the real XLA:GPU compiler, at the sizes of the ZeRO-Offload paper."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import gpt
import jaxoffload
import problems
from jaxoffload._compat import xla_gpu
from support import ROOT, run_python

pytestmark = pytest.mark.compiler

GIB = 1 << 30


def plan(config, rows=4, **options):
    model, batch = gpt.GPT(config), jax.ShapeDtypeStruct((rows, 1025), jnp.int32)
    if "mesh" in options:
        options["param_specs"] = gpt.tensor_parallel(model.shapes())
    options |= {"clip_norm": 1.0, "delay": jaxoffload.Delay(), "quiet": True}
    with jax.default_matmul_precision("default"):
        return jaxoffload.plan(model.loss, model.shapes(), jaxoffload.cpu_adamw(), batch, **options)


@pytest.mark.slow
def test_13b_in_30_gib():
    result = plan(gpt.PRESETS["13b"])
    assert 2 * result.parameters < result.device_bytes <= 30 * GIB
    arrays = result.host_bytes - result.pool_slack_bytes - result.baseline_bytes
    assert arrays == pytest.approx(20 * result.parameters, rel=0.01)
    assert result.bytes_down == pytest.approx(2 * result.parameters, rel=0.001)
    assert not result.late_gradients
    assert result.pinned_bytes < result.pool_limit_gib * GIB < 1.1 * result.pinned_bytes
    assert f"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB={result.pool_limit_gib}," in str(result)


@pytest.mark.slow
def test_a_python_loop_of_layers():
    assert plan(gpt.Config(16, 4096, 32, scan=False)).device_bytes <= 10.5 * GIB


@pytest.mark.slow
def test_70b_streamed():
    result = plan(gpt.PRESETS["70b"], stream_params=True)
    assert result.parameters > 70e9 and result.device_bytes <= 14 * GIB


@pytest.mark.slow
def test_70b_on_16_gpus_of_32_gb():
    result = plan(gpt.PRESETS["70b"], rows=8, mesh={"data": 2, "model": 8})
    assert result.device_bytes <= 30 * GIB
    assert result.bytes_down == pytest.approx(2 * result.parameters / 16, rel=0.001)


@pytest.mark.slow
def test_each_of_128_gpus_sends_its_share_alone():
    result = plan(gpt.PRESETS["10b"], rows=4 * 128, devices=128)
    assert result.bytes_down == pytest.approx(2 * result.parameters / 128, rel=0.001)
    assert re.search("reduce-scatter", result.hlo) and result.device_bytes <= 30 * GIB


def host_slices(hlo):
    """The layers that are read from host memory and written to it, as two sorted lists.

    Each is (bytes, first offset, stride), or (bytes,) if a kernel works out the address. XLA makes
    a memcpy of a slice that stands alone in its fusion and has its offsets.
    """
    found = {"dynamic-slice": [], "dynamic-update-slice": []}
    for computation in hlo.split("\n\n"):
        pattern = r"(ROOT )?%\S+ = \S+ (dynamic-(?:update-)?slice)\((%[^,]+),(.*)"
        for root, operation, operand, rest in re.findall(pattern, computation):
            stack = re.search(re.escape(operand) + r" = bf16\[\d+,([\d,]+)\](\S+)", computation)
            if stack and "S(5)" in stack[2]:
                size = 2 * math.prod(map(int, stack[1].split(",")))
                assert root and "dynamic_memcpy_config" not in hlo, computation
                address = dict(re.findall(r'"byte_(offset|stride)":"(-?\d+)"', rest))
                known = [int(address.get(key, 0)) for key in ("offset", "stride") if address]
                found[operation].append((size, *known))
    return map(sorted, found.values())


@pytest.mark.parametrize(
    "stream_params, devices",
    [
        (True, 1),
        pytest.param(True, 2, marks=pytest.mark.slow),
        pytest.param(False, 1, marks=pytest.mark.slow),
    ],
)
def test_each_layer_is_copied_from_and_to_its_own_place(stream_params, devices):
    """Where XLA works out the addresses ahead of a backward loop, they must run backward."""
    options = {"stream_params": stream_params, "devices": devices, "quiet": True}
    model = problems.loss, problems.weights(), jaxoffload.cpu_adam(), *problems.batches(1)
    reads, writes = host_slices(jaxoffload.plan(*model, **options).hlo)

    def expected(*copies):
        if not xla_gpu.PRECOMPUTES_ADDRESSES:
            return sorted((size,) for size, _, _ in copies)
        return sorted((size, layer * size, step * size) for size, layer, step in copies)

    bias, matrix = 16 // devices, 128 // devices  # Of three layers. Backward needs no bias.
    assert writes == expected((bias, 2, -1), (matrix, 2, -1))
    forward = [(bias, 0, 0), (bias, 1, 1), (matrix, 0, 0), (matrix, 1, 1)]
    assert reads == (expected(*forward, (matrix, 2, 0), (matrix, 1, -1)) if stream_params else [])


@pytest.mark.slow
def test_a_late_gradient_is_named_with_advice():
    def loss(params, x):
        layer = lambda x, w: (jnp.tanh(x @ w), None)
        return jax.lax.scan(layer, x, params["stack"][::-1])[0].sum()

    params = {"stack": jax.ShapeDtypeStruct((128, 8192, 8192), jnp.float32)}
    x = jax.ShapeDtypeStruct((8, 8192), jnp.bfloat16)
    result = jaxoffload.plan(loss, params, jaxoffload.cpu_adam(), x, gpu="rtx4090")
    assert result.late_gradients == ("['stack']",) and not result.fits
    assert "params['stack']" in str(result) and "stream_params=True" in str(result)


@pytest.mark.slow
def test_the_example_plans():
    flags = ["--preset", "tiny", "--batch-size", 1, "--plan", "a100"]
    assert "on 1 x a100" in run_python(ROOT / "examples/train_gpt_flax.py", *flags).stdout
