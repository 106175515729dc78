"""`offload_activations`: what a scan keeps for backward waits on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
from jaxoffload import Delay, _host
from jaxoffload.kernel import link
from problems import state_of, trainer
from support import assert_close, assert_same_bits

RNG = np.random.default_rng(0)
LAYERS, WIDTH = 5, 64
PARAMS = {"layers": np.float32(RNG.normal(0, 0.2, (LAYERS, WIDTH, WIDTH)))}
BATCHES = [np.float32(RNG.normal(size=(rows, 40, WIDTH))) for rows in (4, 8, 4, 1)]


def checkpointed(params, x):
    layer = jax.checkpoint(lambda h, w: (h + jnp.tanh(h @ w), None))
    x = x.astype(params["layers"].dtype)
    return jnp.mean(jax.lax.scan(layer, x, params["layers"])[0].astype(np.float32) ** 2)


def varied(params, x):
    """It keeps masks, keys and a small scale, and runs one scan in reverse on another's outputs."""

    def layer(carry, w):
        h, key = carry
        key, own = jax.random.split(key)
        dropped = jax.checkpoint(lambda h, own: h * jax.random.bernoulli(own, 0.9, h.shape))
        h = jnp.where(h > 0, h @ w, dropped(h, own))
        return (h / jnp.abs(h).mean(), key), h

    x = x.astype(params["layers"].dtype)
    _, states = jax.lax.scan(layer, (x, jax.random.key(0)), params["layers"])
    last, also = jax.lax.scan(lambda h, y: (jnp.sin(h + y),) * 2, x, states, reverse=True)
    return jnp.mean(last.astype(np.float32)) + also[1, 0, 0, 0]


def sent(run):
    transfers = run._pipeline.program.route.fence.schedule.transfers
    return sum(x.width for x in transfers if x.leaf == link.ACTIVATIONS and x.term != link.FETCH)


@pytest.mark.parametrize(
    "loss_fn, options",
    [
        (checkpointed, {"stream_params": True, "compute_dtype": "bfloat16", "state_dtype": "int8"}),
        (varied, {"accumulate": 2, "delay": Delay(0)}),
        pytest.param(
            checkpointed, {"stream_params": True, "mesh": (2, 2)}, marks=pytest.mark.devices(4)
        ),
    ],
    ids=["streamed", "varied", "mesh"],
)
def test_the_bits_are_those_of_a_run_without(loss_fn, options):
    if "mesh" in options:
        options = options | {"mesh": jax.make_mesh(options["mesh"], ("data", "model"))}
    runs = []
    for offloads in (False, True):
        run = trainer(
            None, loss_fn, PARAMS, transfer="direct", offload_activations=offloads, **options
        )
        # A step of no weight drops its gradients, but must still get its activations back.
        losses = [run.step(x, weight=i != 2).loss for i, x in enumerate([*BATCHES, *BATCHES[:2]])]
        assert bool(sent(run)) == offloads
        runs.append((np.array(losses), state_of(run), run.evaluate(loss_fn, BATCHES[0])))
    assert_same_bits(*runs)


def test_each_layers_input_goes_unless_it_is_small(caplog):
    options = {"transfer": "direct", "offload_activations": True}
    ours = trainer(optax.sgd(1.0), checkpointed, PARAMS, **options)
    ours.step(BATCHES[0])
    assert sent(ours) == LAYERS * BATCHES[0].nbytes
    change = PARAMS["layers"] - ours.params["layers"]
    assert_close(change, jax.grad(checkpointed)(PARAMS, BATCHES[0])["layers"])
    ours.step(BATCHES[3])
    assert sent(ours) == 0 and not caplog.text
    trainer(None, checkpointed, PARAMS, **options).step(BATCHES[3])
    assert "nothing to offload" in caplog.text


def test_a_host_without_room_for_them_refuses_the_step(monkeypatch):
    ours = trainer(None, checkpointed, PARAMS, transfer="direct", offload_activations=True)
    size = LAYERS * BATCHES[0].nbytes
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=f"ions needs {size} b"):
        patch.setattr(_host, "memory_limit", lambda: (size - 1, "a full host"))
        ours.step(BATCHES[0])
    assert ours.steps == 0 and np.isfinite(ours.step(BATCHES[0]).grad_norm)


def test_it_needs_the_direct_route():
    with pytest.raises(ValueError, match="offload_activations=True needs transfer='direct'"):
        trainer(transfer="pinned", offload_activations=True)


@pytest.mark.compiler
@pytest.mark.parametrize("devices", [1, 2])
def test_the_plan_moves_them_from_the_device_to_the_host(devices):
    params = {"layers": jax.ShapeDtypeStruct((64, 1024, 1024), np.float32)}
    batch = jax.ShapeDtypeStruct((8, 2048, 1024), jnp.bfloat16)

    def plan(loss_fn, **options):
        options |= {"transfer": "direct", "stream_params": True, "devices": devices, "quiet": True}
        return jaxoffload.plan(loss_fn, params, jaxoffload.cpu_adam(), batch, **options)

    without, ours = plan(checkpointed), plan(checkpointed, offload_activations=True)
    size = 64 * 2 * batch.size
    assert ours.activation_bytes == ours.host_bytes - without.host_bytes == size
    assert ours.bytes_down - without.bytes_down == size // devices
    assert without.device_bytes - ours.device_bytes > 0.95 * size / devices
    flat = plan(lambda p, x: jnp.sum(x @ p["layers"][0]), offload_activations=True)
    assert "nothing to offload" in str(flat) and "nothing to offload" not in str(ours)
