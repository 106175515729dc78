"""Overlap, ownership of buffers, errors and interruptions."""

import gc
import itertools
import random
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxoffload import Delay, _native
from jaxoffload.device import callback, pinned
from jaxoffload.engine.accumulator import Accumulator
from jaxoffload.state.arrays import HostArray
from problems import batches, loss, state_of, train, trainer, weights
from support import assert_same_bits

ROUTES = [{}, {"transfer": "callback"}, {"stream_params": True}]
ROUTES += [{"transfer": "direct", "stream_params": True}]
PATIENCE = 60


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapped)


def seeing(params, batch):
    return loss(params, batch), params


@pytest.mark.parametrize("route", ROUTES)
def test_an_update_runs_while_the_device_computes_the_next_step(route, monkeypatch):
    updating, computing, overlapped = threading.Event(), threading.Event(), []

    def meet_the_update(step):
        if step == 1:
            overlapped.append(updating.wait(PATIENCE))
            computing.set()

    def meet_the_device():
        updating.set()
        overlapped.append(computing.wait(PATIENCE))

    def loss_fn(params, batch, step):
        jax.debug.callback(meet_the_update, step)
        return loss(params, batch)

    before(monkeypatch, _native, "update", meet_the_device)
    with trainer(None, loss_fn, delay=Delay(0), **route) as ours:
        for step, batch in enumerate(batches(2)):
            ours.step(batch, step)
    assert overlapped == [True] * 3


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_stalls_on_either_side_change_nothing(route, accumulate, monkeypatch):
    rng, stalling = random.Random(0), []
    stall = lambda: time.sleep(rng.choice([0, 0, 0.01]) * len(stalling))

    def loss_fn(params, batch):
        # The step reads its weights only after the stall.
        zero = jax.pure_callback(lambda: stall() or np.float32(0), jnp.zeros(()))
        return loss(jax.tree.map(lambda p: p + zero, params), batch)

    def run(after_each_step):
        ours = trainer(None, loss_fn, delay=Delay(1), accumulate=accumulate, **route)
        for batch in batches(24, poisoned=[9]):
            ours.step(batch)
            after_each_step(ours)
        return state_of(ours)

    want = run(state_of)  # Never overlaps.
    stalling.append(True)
    for name in ("update", "accumulate", "squared_norm"):
        before(monkeypatch, _native, name, stall)
    for kind in (pinned.PinnedRoute, callback.CallbackRoute):
        before(monkeypatch, kind, "upload", stall)
    assert_same_bits(run(lambda _: None), want)


@pytest.mark.parametrize(
    "route, delay",
    [*itertools.product(ROUTES, [None, Delay(1)]), (ROUTES[2], Delay(1, lookahead=False))],
)
def test_looking_changes_neither_the_run_nor_what_was_seen(route, delay, tmp_path):
    options = {"delay": delay, "accumulate": 2, "compute_dtype": "bfloat16", "has_aux": True}
    given = weights()
    ours, returned = trainer(None, seeing, given, **options, **route), []
    identity = lambda params: params
    for batch in batches(8):
        returned.append((ours.step(batch).aux, ours.evaluate(identity), state_of(ours)))
        returned.append(jax.tree.map(np.array, returned[-1]))
        assert_same_bits(returned[-1][1], optax.tree.cast(ours.params, jnp.bfloat16))
        ours.params["head"][...] = 0
    ours.save(tmp_path)

    assert_same_bits(state_of(ours), state_of(train(trainer(None, seeing, **options), batches(8))))
    assert_same_bits(returned[::2], returned[1::2])
    assert_same_bits(given, weights())


@pytest.mark.parametrize("route", ROUTES)
def test_set_params_wins_over_a_pending_update(route, monkeypatch):
    before(monkeypatch, _native, "update", lambda: time.sleep(0.02))
    options = {
        "has_aux": True,
        "delay": Delay(0),
        "trainable": lambda p: {k: k != "odd" for k in p},
    }
    ours = train(trainer(None, seeing, **options, **route), batches(3))
    ours.set_params(weights(7))
    assert_same_bits(ours.params, weights(7))
    assert ours.opt_state[0].count == 3
    assert_same_bits([ours.step(batch).aux for batch in batches(2)], [weights(7)] * 2)


def test_set_params_drops_accumulated_gradients():
    ours = train(trainer(accumulate=2), batches(1, poisoned=[0]))
    ours.set_params(weights(7))
    fresh = trainer(params=weights(7), accumulate=2)
    assert_same_bits(*(state_of(train(t, batches(2))) for t in (ours, fresh)))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"odd": np.zeros(4)}, r"params\['odd'\] has shape \(4,\)"),
        ({"odd": None}, r"params\['odd'\] is missing"),
        ({"odd": np.zeros(5, complex)}, r"params\['odd'\] has dtype complex"),
        ({"odd": np.full(5, 0.1)}, r"params\['odd'\] is frozen as float32"),
        ({"new": np.zeros(4)}, r"params\['new'\] is not expected"),
    ],
)
def test_set_params_refuses_a_wrong_tree_whole(change, message):
    ours = trainer(trainable=lambda params: {name: name != "odd" for name in params})
    with pytest.raises((TypeError, ValueError), match=message):
        ours.set_params(weights(7) | change)
    assert_same_bits(ours.params, weights())


@pytest.mark.parametrize("route", ROUTES)
def test_an_error_in_the_loss_reaches_the_caller_and_costs_nothing(route):
    error = KeyError("mine")

    def loss_fn(params, batch, fail=False):
        if fail:
            raise error
        return loss(params, batch)

    data = batches(5)
    ours = train(trainer(None, loss_fn, delay=Delay(0), **route), data[:2])
    with pytest.raises(KeyError) as caught:
        ours.step(data[2], True)
    assert caught.value is error and ours.steps == 2
    want = state_of(train(trainer(delay=Delay(0)), data))
    assert_same_bits(state_of(train(ours, data[2:])), want)


@pytest.mark.parametrize("call", [state_of, lambda t: train(t, batches(1)), lambda t: t.close()])
def test_a_workers_error_surfaces_once_at_the_next_call(call, monkeypatch):
    ours = trainer(delay=Delay(0))
    with monkeypatch.context() as patch:
        before(patch, Accumulator, "close", lambda: 1 / 0)  # Nothing has been written yet.
        train(ours, batches(1))
        with pytest.raises(ZeroDivisionError):
            call(ours)
    assert_same_bits(ours.params, weights())
    assert ours.skipped_updates == 1


@pytest.mark.parametrize("error", [MemoryError, SystemExit])
@pytest.mark.parametrize("path", ["fused", "delayed", "hidden", "optax", "flush"])
def test_any_error_in_an_update_bars_the_state_until_a_restore(error, path, monkeypatch, tmp_path):
    options = {
        "delayed": {"delay": Delay(0)},
        "hidden": {"transfer": "direct", "stream_params": True},
        "optax": {"optimizer": optax.sgd(0.1)},
        "flush": {"accumulate": 3},
    }.get(path, {})
    data = batches(2)
    ours, twin = (train(trainer(**options), data[:1]) for _ in range(2))
    good = ours.save(tmp_path)
    owner, name = (HostArray, "assign") if path == "optax" else (_native, "update")
    write = getattr(owner, name)

    def write_and_fail(*args, **kwargs):
        write(*args, **kwargs)
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(owner, name, write_and_fail)
        train(ours, data[1:]).flush()
    for action in (lambda: ours.save(tmp_path, keep=1), lambda: ours.params, ours.flush):
        with pytest.raises(RuntimeError, match=f"failed halfway .{error.__name__}.*restore"):
            action()
    ours.restore(good)
    assert_same_bits(*(state_of(train(run, data)) for run in (ours, twin)))


def test_an_error_while_a_gradient_is_added_skips_its_window(monkeypatch):
    ours = train(trainer(accumulate=3, transfer="pinned"), data := batches(1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before(patch, _native, "accumulate", lambda: 1 / 0)
        train(ours, data)
    assert ours.step(data[0]).skipped
    assert_same_bits(ours.params, weights())


def test_a_closed_trainer_can_only_be_read():
    with trainer(delay=Delay(0)) as ours:
        train(ours, batches(2))
    ours.close()
    assert ours.opt_state[0].count == 2
    with pytest.raises(RuntimeError, match="closed"):
        ours.step(batches(1)[0])


@pytest.mark.parametrize("route", ROUTES[:2])
def test_the_device_holds_one_16_bit_copy_and_nothing_piles_up(route, tmp_path):
    def live_bytes(kind):
        arrays = (a for a in jax.live_arrays() if a.shape == (67, 71))
        return sum(
            {
                a.unsafe_buffer_pointer(): a.nbytes
                for a in arrays
                if a.sharding.memory_kind == kind
            }.values()
        )

    params = {"w": np.ones((67, 71), np.float32)}
    square = lambda params: jnp.sum(params["w"] ** 2)
    gc.collect()
    gc.disable()
    try:
        ours = trainer(None, square, params, compute_dtype="bfloat16", delay=Delay(0), **route)
        for action in [ours.step] * 5 + [lambda: ours.evaluate(square), ours.step] * 2:
            action()
            assert live_bytes("device") == 2 * 67 * 71
            assert live_bytes("pinned_host") <= 3 * 2 * 67 * 71
        ours.restore(ours.save(tmp_path))
        assert live_bytes("device") <= 2 * 67 * 71
        ours.close()
        assert live_bytes("device") == live_bytes("pinned_host") == 0
    finally:
        gc.enable()


def test_phases_appear_in_profiler_traces(tmp_path):
    ours = train(trainer(), batches(1))
    with jax.profiler.trace(tmp_path):
        train(ours, batches(1))
    trace = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    for phase in (b"device", b"transfer", b"update", b"wait"):
        assert b"jaxoffload." + phase in trace
