"""A step happens whole or not at all, wherever a signal falls. Forks do no harm either."""

import itertools
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoffload
from jaxoffload import Delay, _native
from jaxoffload.engine import worker
from problems import batches, state_of, train, trainer
from support import PACKAGE, assert_same_bits, child_environment, run_code

DATA = np.float32([100, -30, 7, 1, -2, 5])


@pytest.fixture
def handle():
    """Sets the handler of SIGUSR1 for one test."""
    inherited = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, inherited)


def small(loss=lambda w, x: jnp.sum((w - x) ** 2), **options):
    return trainer(jaxoffload.cpu_adam(0.1), loss, np.zeros(2, np.float32), **options)


def signal_at(point, action):
    """Raises SIGUSR1 at the given one of the calls that our code makes. Returns their number."""
    calls = itertools.count()

    def hook(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(str(PACKAGE))
        if is_ours and event in ("call", "c_return") and next(calls) == point:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(hook)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("delay", [None, Delay(0)])
@pytest.mark.parametrize("interrupted", [0, 1])
def test_an_interrupt_at_any_call_leaves_a_run_that_goes_on_exactly(delay, interrupted, handle):
    handle(signal.default_int_handler)
    ours, twin = (train(small(accumulate=2, delay=delay), DATA) for _ in range(2))
    for point in itertools.count():
        first = ours.steps
        train(ours, DATA[:interrupted])
        calls = signal_at(point, lambda: ours.step(DATA[interrupted]))
        train(ours, DATA[ours.steps - first : 2])
        assert_same_bits(state_of(ours), state_of(train(twin, DATA[:2])))
        if calls <= point:
            break
    assert point > 30


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "delay": Delay(0)}], ids=str)
def test_a_save_from_a_handler_is_exact(options, handle, tmp_path):
    ours, resumed = train(small(**options), DATA[:3]), small(**options)
    start, want = ours.save(tmp_path / "start"), state_of(train(ours, DATA[3:]))
    handle(lambda *_: ours.save(tmp_path / "preempted"))
    ours.restore(start)
    calls, steps = signal_at(None, lambda: ours.step(DATA[3])), set()
    # A wait takes fewer calls if its job has ended already, so the last point may never come.
    earlier = itertools.takewhile(lambda _: 4 not in steps, range(calls - 2, calls // 2, -2))
    for point in itertools.chain(np.linspace(calls // 4, calls - 1, 12, dtype=int), earlier):
        ours.restore(start)
        signal_at(point, lambda: ours.step(DATA[3]))
        resumed.restore(tmp_path / "preempted")
        steps.add(resumed.steps)
        for run in (ours, resumed):
            assert_same_bits(state_of(train(run, DATA[run.steps :])), want)
    assert steps == {3, 4}


def test_a_handler_can_save_while_the_loss_is_traced(handle, tmp_path):
    extra = {"key": jax.random.key(1)}
    handle(lambda *_: ours.save(tmp_path, extra=extra))
    (ours := small(lambda w: signal.raise_signal(signal.SIGUSR1) or w.sum())).step()
    assert ours.restore(tmp_path, extra=extra) == extra and ours.steps == 0


def test_a_handler_cannot_change_the_state_under_a_step(handle):
    handle(lambda *_: ours.set_params(np.ones(2, np.float32)))
    ours = small(lambda w: signal.raise_signal(signal.SIGUSR1) or w.sum())
    with pytest.raises(RuntimeError, match="set_params was called while step is under way"):
        ours.step()
    assert not ours.params.any()


def test_an_interrupt_neither_waits_for_an_update_nor_tears_it(monkeypatch, handle):
    handle(signal.default_int_handler)
    ours, update, interrupted = trainer(), _native.update, threading.Event()

    def interrupt_and_update(*args, **kwargs):
        time.sleep(0.05)  # For the main thread to start waiting.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert interrupted.wait(60)
        update(*args, **kwargs)

    data = batches(3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_native, "update", interrupt_and_update)
        ours.step(data[0])
    interrupted.set()
    assert_same_bits(state_of(train(ours, data[1:])), state_of(train(trainer(), data)))


def note_then_interrupt(received):
    """A handler like `finetune`'s."""

    def handler(*_):
        if received:
            raise KeyboardInterrupt
        received.append(None)

    return handler


@pytest.mark.parametrize("transfer", ["pinned", "callback", "direct"])
@pytest.mark.parametrize("stuck", ["device", "update"])
@pytest.mark.parametrize("has_handler", [False, True])
def test_a_second_ctrl_c_waits_for_nothing(transfer, stuck, has_handler, monkeypatch):
    freed, waits, received, update = threading.Event(), [], [], _native.update
    press = lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def stick(where):
        if where == stuck and not waits:
            time.sleep(0.02)  # For the main thread to start waiting.
            press()
            while not (received if has_handler else worker._interrupts):  # Or the two may merge.
                time.sleep(0.001)
            press()
            waits.append(freed.wait(10))

    def loss(w, x):
        jax.debug.callback(lambda: stick("device"))
        return jnp.sum((w - x) ** 2)

    want = state_of(train(small(), DATA[:1]))
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0)
    monkeypatch.setattr(_native, "update", lambda *a, **k: (stick("update"), update(*a, **k)))
    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, note_then_interrupt(received) if has_handler else before)
    try:
        with pytest.raises(KeyboardInterrupt), small(loss, transfer=transfer) as ours:
            ours.step(DATA[0])
    finally:
        signal.signal(signal.SIGINT, before)
        freed.set()
    assert_same_bits(state_of(ours), want)  # The step was not torn.
    assert waits == [True]


@pytest.mark.slow
@pytest.mark.parametrize("transfer, has_handler", [("direct", True), ("pinned", False)])
def test_a_second_ctrl_c_ends_the_process_though_the_device_never_returns(transfer, has_handler):
    code = f"""if True:
        import signal, jax, numpy as np, jaxoffload
        from test_signals import note_then_interrupt
        handler = note_then_interrupt([]) if {has_handler} else signal.default_int_handler
        signal.signal(signal.SIGINT, handler)

        def loss(w, x):
            jax.debug.callback(lambda: print("running", flush=True))
            x = jax.pure_callback(lambda x: x, x, x)
            return w.sum() * jax.lax.while_loop(lambda x: x < 2, jax.numpy.sin, x)

        trainer = jaxoffload.Trainer(loss, np.ones(2), jaxoffload.cpu_adam(), transfer={transfer!r})
        if {has_handler}:
            with trainer:
                trainer.step(np.float32(1))
        trainer.step(np.float32(1))
    """
    command = [sys.executable, "-P", "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=child_environment()) as child:
        try:
            assert child.stdout.readline() == b"running\n"
            child.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(1)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        finally:
            child.kill()


@pytest.mark.slow
def test_a_forked_data_loader_does_not_copy_the_host_state():
    code = r"""
        import os, re, signal, numpy as np, jaxoffload

        def resident(*pids):
            tables = (open(f"/proc/{pid}/smaps_rollup").read() for pid in pids)
            return 1024 * sum(int(re.search(r"Pss:\s+(\d+)", table)[1]) for table in tables)

        count, loss = 24 << 20, lambda w: (w[:8].astype("float32") ** 2).sum()
        trainer = jaxoffload.Trainer(loss, np.ones(count, "float32"), jaxoffload.cpu_adam())
        [trainer.step() for _ in range(2)]
        before, (listen, tell) = resident(os.getpid()), os.pipe()
        if (child := os.fork()) == 0:
            try:
                trainer.params
            except RuntimeError as error:
                print(error, flush=True)
            os.write(tell, b".")
            signal.pause()
        os.read(listen, 1)
        [trainer.step() for _ in range(2)]
        print((resident(os.getpid(), child) - before) / count)
        os.kill(child, signal.SIGKILL)
    """
    refusal, copied = run_code(code, JAX_PLATFORMS="cpu").stdout.splitlines()
    assert "forked process cannot use" in refusal
    assert float(copied) < 8  # Bytes a parameter. XLA's own buffers are up to 6.


def test_a_signal_that_another_thread_gets_is_handled_while_a_job_runs():
    handled, ours = threading.Event(), worker.Worker("test")

    def job():
        time.sleep(0.05)  # Until the caller waits.
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return handled.wait(10)

    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        assert ours.call(job)
    finally:
        signal.signal(signal.SIGUSR1, before)
        ours.stop()
