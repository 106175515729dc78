"""The direct route under a hidden update, failures, signals and exit."""

import functools
import itertools
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
import problems
from jaxoffload import Delay, _native
from jaxoffload.state import disk, stores
from problems import batches, loss, optax_loop, state_of, train, weights
from support import assert_close, assert_same_bits, run_code
from test_signals import DATA, handle, signal_at, small  # noqa: F401

hidden = functools.partial(problems.trainer, transfer="direct", stream_params=True)
pinned = functools.partial(problems.trainer, transfer="pinned")
PATIENCE = 60


@pytest.fixture
def layer_by_layer(monkeypatch):
    """An update's batches follow the layers of the small model."""
    monkeypatch.setattr(stores, "ORDERED_CHUNK_ELEMENTS", 64)


def before_updates(monkeypatch, action):
    update = _native.update
    monkeypatch.setattr(_native, "update", lambda *a, **k: (action(), update(*a, **k)))


def test_forward_starts_on_the_first_layer_before_the_last_is_updated(layer_by_layer, monkeypatch):
    computing, overlapped, calls = threading.Event(), [], itertools.count()

    def loss_fn(stack, x):
        def layer(x, w):
            jax.debug.callback(lambda _: computing.set(), x := jnp.tanh(x @ w))
            return x, None

        return jax.lax.scan(layer, x, stack, reverse=True)[0].sum()

    def meet_the_device():
        if next(calls) == 1:  # One layer has been updated.
            overlapped.append(computing.wait(PATIENCE))

    stack, data = weights()["layers"], [x for x, _ in batches(2)]
    want = state_of(train(pinned(None, loss_fn, stack), data))
    ours, is_second = hidden(None, loss_fn, stack), threading.Event()
    before_updates(monkeypatch, lambda: is_second.wait(PATIENCE) and meet_the_device())
    assert ours.step(data[0]).grad_norm > 0
    computing.clear()
    is_second.set()
    assert_same_bits(state_of(train(ours, data[1:])), want)
    assert overlapped == [True]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_slow_hidden_update_changes_nothing(on_disk, layer_by_layer, monkeypatch, tmp_path):
    """With leaves that are frozen, that never move, and that the loss does not use."""
    monkeypatch.setattr(disk.DiskStore, "batch_elements", 4096)
    if on_disk:
        monkeypatch.setattr(stores, "ORDERED_CHUNK_ELEMENTS", 4096)
    params = weights() | {"unused": np.ones(5000, np.float32)}
    labels = {name: "still" if name == "head" else "moves" for name in params}

    def run(make, adamw, **options):
        moves = {"moves": adamw(0.01, weight_decay=0.1), "still": optax.set_to_zero()}
        trainable = {name: name != "bias" for name in params}
        optimizer = optax.partition(moves, labels | {"bias": None})
        ours = make(optimizer, loss, params, clip_norm=0.5, trainable=trainable, **options)
        assert ours.update_path == "fused"
        losses = [ours.step(batch).loss for batch in batches(6, poisoned=[2])]
        return losses, ours.evaluate(loss, batches(1)[0]), state_of(ours)

    want = run(pinned, jaxoffload.cpu_adamw)
    before_updates(monkeypatch, lambda: time.sleep(0.005))
    assert_same_bits(
        run(hidden, jaxoffload.cpu_adamw, state_dir=tmp_path if on_disk else None), want
    )


def test_a_hidden_update_matches_optax_and_is_reported_by_its_own_step():
    data, ours = batches(8, poisoned=[3]), hidden(jaxoffload.cpu_adam(0.01), clip_norm=0.5)
    assert [ours.step(batch).skipped for batch in data] == [i == 3 for i in range(8)]
    assert_close(state_of(ours), optax_loop(optax.adam(0.01), data, clip_norm=0.5))


def test_a_hidden_update_that_fails_stops_the_device_and_asks_for_a_restore(monkeypatch, tmp_path):
    data = batches(4)
    (ours := train(hidden(), data[:1])).save(tmp_path)
    with monkeypatch.context() as patch:
        before_updates(patch, lambda: time.sleep(0.1) or 1 / 0)
        ours.step(data[1])
        with pytest.raises(ZeroDivisionError):
            ours.step(data[2])
    with pytest.raises(RuntimeError, match=r"failed halfway.*restore a checkpoint"):
        ours.step(data[2])
    ours.restore(tmp_path)
    assert_same_bits(state_of(train(ours, data[1:])), state_of(train(pinned(), data)))


def failing_loss(params, batch, where):
    """Fails when it runs: in forward, or in backward after the layers' gradients have left."""

    def check(here, x):
        def on_host(where, x):
            if where == here:
                raise ValueError("a bad batch")
            return x

        return jax.pure_callback(on_host, x, where, x)

    @jax.custom_vjp
    def enter(x):
        return x

    enter.defvjp(lambda x: (check(1, x), None), lambda _, grad: (check(2, grad),))
    x = enter(batch[0] * params["scale"])
    return loss(params, (x, batch[1]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a callback's error may end the process")
def test_a_step_that_fails_as_it_runs_never_leaves_a_wrong_sum(tmp_path):
    params, data = weights() | {"scale": np.float32(1)}, batches(6)
    ours, twin = (hidden(None, failing_loss, params, accumulate=2) for _ in range(2))

    def fail(where):
        with pytest.raises(Exception, match="a bad batch") as caught:
            ours.step(data[5], where)
        return any("dropped" in note for note in getattr(caught.value, "__notes__", ()))

    assert not fail(2)  # No sum has been begun.
    ours.step(data[0], 0)
    assert not fail(1)  # Nothing has been added to it.
    ours.step(data[1], 0)
    ours.step(data[2], 0)
    assert fail(2)
    saved = ours.save(tmp_path)
    [twin.step(data[i], 0) for i in (0, 1, 3, 4)]

    # A loop that goes on, one that flushes and one that resumes all see a skipped update.
    assert ours.step(data[2], 0).skipped
    for end_window in (lambda: None, ours.flush, lambda: ours.step(data[2], 0)):
        end_window()
        [ours.step(batch, 0) for batch in data[3:5]]
        assert ours.skipped_updates == 1
        assert_same_bits(state_of(ours), state_of(twin))
        ours.restore(saved)
    with pytest.warns(UserWarning, match="1 accumulated micro-batches reached no update"):
        ours.close()


def test_an_interrupt_during_backward_lets_the_step_end(handle):  # noqa: F811
    handle(signal.default_int_handler)

    def loss_fn(params, batch, interrupts):
        main = threading.main_thread().ident
        jax.debug.callback(lambda x: x and signal.pthread_kill(main, signal.SIGUSR1), interrupts)
        return loss(params, batch)

    data, ours = batches(4), hidden(None, loss_fn, accumulate=2)
    for number, batch in enumerate(data, 1):
        with pytest.raises(KeyboardInterrupt):
            ours.step(batch, 1)
        assert ours.steps == number
    assert_same_bits(state_of(ours), state_of(train(pinned(accumulate=2), data)))


@pytest.mark.parametrize("options", [{"stream_params": True}, {"delay": Delay(0)}], ids=str)
def test_an_interrupt_anywhere_leaves_a_run_that_goes_on_exactly(options, handle):  # noqa: F811
    handle(signal.default_int_handler)
    ours = train(small(transfer="direct", accumulate=2, **options), DATA)
    twin = train(small(transfer="pinned", accumulate=2, **options), DATA)
    for point in itertools.count(0, 3):
        first = ours.steps
        train(ours, DATA[: (interrupted := point % 2)])
        calls = signal_at(point, functools.partial(ours.step, DATA[interrupted]))
        train(ours, DATA[ours.steps - first : 2])
        assert_same_bits(state_of(ours), state_of(train(twin, DATA[:2])))
        if calls <= point:
            break
    assert point > 30


@pytest.mark.slow
def test_every_route_on_one_core_then_a_fork_and_an_exit_in_mid_step_with_updates_pending():
    code = """
        import os, threading, time, warnings
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import jax, jax.numpy as jnp, jaxoffload

        def loss(stack, hangs):
            if hangs:
                jax.debug.callback(lambda: (under_way.set(), time.sleep(0.3)))
            return jax.lax.scan(lambda x, w: (x + (w**2).sum(), None), 0.0, stack)[0]

        delay, trainers = jaxoffload.Delay(), []
        for options in [
            {"transfer": "pinned", "delay": delay},
            {"transfer": "callback", "delay": delay},
            {"transfer": "direct", "stream_params": True},
        ]:
            stack, adam = jnp.ones((4, 16384)), jaxoffload.cpu_adam(2e-3)
            trainer = jaxoffload.Trainer(loss, stack, adam, compute_dtype="float32", **options)
            print([trainer.step(False).loss for _ in range(1000)][-1] < stack.size / 10)
            trainers.append(trainer)

        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            trainer._pipeline.program.route.close()
            os._exit(0)
        print(os.waitpid(child, 0)[1] == 0)

        under_way = threading.Event()
        threading.Thread(target=trainer.step, args=(True,)).start()
        under_way.wait()
        [delayed.step(False) for delayed in trainers[:2]]
    """
    result = run_code(code, timeout=120)
    assert result.stdout.split() == ["True"] * 4 and "Traceback" not in result.stderr
