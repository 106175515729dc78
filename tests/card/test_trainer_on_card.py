"""The Trainer and the drop-in on the simulated card, with what only a card can lack."""

import functools
import gc
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
import simulator
from jaxoffload import Delay
from jaxoffload._compat import xla_gpu
from jaxoffload._host import format_bytes
from jaxoffload.device import direct
from jaxoffload.engine import memory
from jaxoffload.fit import machine
from problems import batches, optax_loop, state_of, train, trainer
from support import assert_close, assert_same_bits, run_code

pytestmark = pytest.mark.simulated

MIB = 1 << 20
STREAMED = {"transfer": "direct", "stream_params": True}


def deep(params, x):
    layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None))
    return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)


DEEP = np.random.default_rng(0).normal(0, 0.1, (6, 128, 128)).astype(np.float32)
ROWS = np.random.default_rng(1).normal(size=(3, 64, 128)).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"transfer": "pinned"},
        {"transfer": "pinned", "stream_params": True, "delay": Delay(1)},
        {"transfer": "callback", "accumulate": 2},
        {"transfer": "direct", "delay": Delay(1)},
        STREAMED | {"accumulate": 2},
    ],
    ids=str,
)
def test_each_route_matches_optax(options):
    with simulator.counting("kernels") as counted, warnings.catch_warnings(action="error"):
        ours = train(trainer(jaxoffload.cpu_adamw(0.02), clip_norm=1.0, **options), batches(6))
    recurrence = {name: options[name] for name in ("accumulate", "delay") if name in options}
    with jax.default_device(jax.devices("cpu")[0]):
        want = optax_loop(optax.adamw(0.02), batches(6), 1.0, **recurrence)
    assert ours.transfer == options["transfer"] and counted["kernels"]
    assert_close(state_of(ours), want)


@pytest.mark.skipif(not xla_gpu.CALLS_KERNEL_ON_HOST_OPERANDS, reason="this JAX takes plain JAX")
def test_the_drop_in_matches_optax_and_its_moments_never_cross():
    size, results = 1 << 16, []
    params, grads = jnp.ones(size), jnp.linspace(-1, 1, size)
    for optimizer in (optax.adam(0.1), jaxoffload.cpu_adam(0.1)):
        update, state = jax.jit(optimizer.update, donate_argnums=1), optimizer.init(params)
        with warnings.catch_warnings(action="error"):
            _, state = jax.block_until_ready(update(grads, state))
        with simulator.counting("bytes_up", "bytes_down") as counted:
            result = jax.block_until_ready(update(grads, state))
        results.append(jax.device_get(result))
    assert_close(*results)
    assert result[1][0].mu.sharding.memory_kind == "pinned_host"
    assert list(counted.values()) == pytest.approx([4 * size] * 2, abs=1024)


def test_weights_on_a_disk_with_offloaded_activations_give_the_bits_of_ram(tmp_path, monkeypatch):
    make = functools.partial(trainer, None, deep, DEEP, **STREAMED)
    want = state_of(train(make(), ROWS))
    monkeypatch.setattr(memory, "room", lambda blueprint, _: dict.fromkeys(blueprint.spillable, 0))
    ours = train(make(state_dir=tmp_path, host_memory="8GiB", offload_activations=True), ROWS[:2])
    with simulator.counting("bytes_up") as counted:
        ours.step(ROWS[2])
    assert_same_bits(state_of(ours), want)
    assert ours._pipeline._budget._use.footprint.disk == 5 * DEEP.nbytes, "all that there is"
    activations = len(DEEP) * ROWS[0].nbytes
    assert counted["bytes_up"] == pytest.approx(
        2 * DEEP.nbytes + activations + ROWS[0].nbytes, abs=99
    )


@pytest.mark.parametrize("room", [4096, 200_000, 500_000, 1 << 30])
def test_memory_is_pinned_in_blocks_and_one_warning_counts_what_is_not(room, monkeypatch):
    make = functools.partial(trainer, None, deep, DEEP, **STREAMED)
    with train(make(), ROWS) as roomy:
        want = state_of(roomy)
    monkeypatch.setattr(direct, "PIN_BYTES", 4096)
    gc.collect()
    before = int(simulator.count("bytes_pinned"))
    with (
        simulator.setting("most_pinned_bytes", before + room),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        ours = make()
        held = simulator.count("bytes_pinned") - before
        train(ours, ROWS)
    assert_same_bits(state_of(ours), want)

    total = direct.LEAST_RING_BYTES + 2 * DEEP.nbytes
    if room > total:
        assert held == total and not caught
    else:
        (message,) = (str(x.message) for x in caught)
        assert f"{format_bytes(total - held)} of the {format_bytes(total)}" in message
        assert "CUDA_ERROR_OUT_OF_MEMORY" in message
        assert room - 3 * 4096 < held <= max(room - 4096, 0)  # Some is left for XLA.
    ours.close()
    assert simulator.count("bytes_pinned") - before < 1024, "XLA keeps a few for each loop"


def test_at_a_limit_on_pinned_memory_the_pinned_route_gives_way_to_one_that_trains():
    code = """
        import numpy as np, jax.numpy as jnp, jaxoffload
        params = np.ones((8, 1024, 1024), np.float32)
        trainer = jaxoffload.Trainer(lambda w: jnp.sum(w * w), params, jaxoffload.cpu_adam(0.25))
        print(trainer.transfer, trainer.step().loss > trainer.step().loss, trainer.params.mean())
    """
    result = run_code(code, CUDA_SIM_PIN_MIB="24")
    route, has_fallen, mean = result.stdout.split()
    assert (route, has_fallen) == ("direct", "True") and float(mean) == pytest.approx(0.5, abs=0.01)
    assert "Using transfer='direct'" in result.stderr


def test_rings_that_do_not_fit_say_what_was_needed():
    trainer(transfer="direct").close()  # The self-test has passed.
    with (
        simulator.setting("taken_bytes", 1 << 40),
        pytest.raises(MemoryError, match=r"128.0 KiB of each GPU.*OUT_OF_MEMORY.*MEM_FRACTION"),
    ):
        trainer(transfer="direct")


def test_the_fit_sees_what_a_display_has_taken():
    roomy = machine.look(None, None).gpu_memory
    with simulator.setting("taken_bytes", 20 << 30):
        full = machine.look(None, None).gpu_memory
    assert roomy.total == full.total and roomy.free - full.free > 19 << 30


@pytest.mark.parametrize("options", [{"transfer": "pinned"}, STREAMED], ids=str)
def test_a_step_that_runs_out_of_device_memory_changes_nothing(options):
    def loss(params, x, copies):
        wide = jax.lax.optimization_barrier(jnp.broadcast_to(x[0, 0], (copies.shape[0], MIB)))
        return deep(params, x) + 0 * wide[-1].sum()

    make = functools.partial(trainer, None, loss, DEEP, **options)
    ours, want = make(), make()
    few = np.zeros(1, np.int8)
    ours.step(ROWS[0], few)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
        ours.step(ROWS[1], np.zeros(8000, np.int8))
    ours.step(ROWS[2], few)
    for x in ROWS[::2]:
        want.step(x, few)
    assert_same_bits(state_of(ours), state_of(want))


def test_a_dropped_trainer_gives_back_its_rings_and_threads_at_once():
    train(trainer(**STREAMED), batches(1)).close()
    gc.collect()
    gc.disable()
    try:
        before, ours = simulator.count("bytes_pinned"), train(trainer(**STREAMED), batches(2))
        ours.flush()
        assert simulator.count("bytes_pinned") - before >= direct.LEAST_RING_BYTES
        threads, resources = len(os.listdir("/proc/self/task")), simulator.count("resources")  # noqa: PTH208
        del ours
        assert simulator.count("bytes_pinned") - before < 1024
        assert simulator.count("resources") < resources
        assert len(os.listdir("/proc/self/task")) < threads  # noqa: PTH208
    finally:
        gc.enable()
