"""The direct route under the real XLA:GPU compiler."""

import jax
import jax.numpy as jnp
import pytest

import jaxoffload
from test_direct import tower

pytestmark = pytest.mark.compiler

GIB = 1 << 30


def plan(loss, params, *args, **options):
    options |= {"transfer": "direct", "quiet": True}
    with jax.default_matmul_precision("default"):
        return jaxoffload.plan(loss, params, jaxoffload.cpu_adamw(), *args, **options)


def plan_tower(form, shape, **options):
    params = {"stack": jax.ShapeDtypeStruct(shape, jnp.float32)}
    x = jax.ShapeDtypeStruct((256, 4096), jnp.bfloat16)
    result = plan(tower(form)[0], params, x, stream_params=True, **options)
    assert result.device_bytes <= 0.8 * GIB and not result.late_gradients
    return result


def test_a_tower_of_2_gib_streams_twice_through_less_than_half_of_that():
    result = plan_tower("twice", (64, 4096, 4096))
    assert result.bytes_down == 4 * GIB
    assert result.pinned_bytes == 4.125 * GIB and result.pool_slack_bytes == 0


@pytest.mark.slow
def test_layers_in_a_python_loop_are_not_all_fetched_at_once():
    def loss(layers, x):
        for w in layers:
            x = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w)
        return x.astype(jnp.float32).sum()

    layers = [jax.ShapeDtypeStruct((8192, 8192), jnp.float32)] * 16
    x = jax.ShapeDtypeStruct((256, 8192), jnp.bfloat16)
    assert plan(loss, layers, x, stream_params=True).device_bytes <= 0.8 * GIB


@pytest.mark.slow
def test_each_of_four_gpus_streams_its_share_across_the_second_axis():
    result = plan_tower("second", (4096, 64, 4096), devices=4)
    assert result.bytes_down == GIB // 2 and "reduce-scatter" in result.hlo
