"""The direct route's self-test, with faults planted in the route."""

import functools
import warnings

import jax
import numpy as np
import pytest

import jaxoffload
import problems
from jaxoffload.device import direct, schedule
from jaxoffload.engine import accumulator, assembly, direct_check
from jaxoffload.kernel import link
from jaxoffload.state.block_file import BlockFile
from problems import batches, state_of, train
from support import assert_same_bits


def self_test(folder=None):
    direct_check.self_test.__wrapped__(jax.devices()[-1], assembly.build, folder)


def test_the_self_test_passes_in_silence(tmp_path):
    with warnings.catch_warnings(action="error"), jax.numpy_dtype_promotion("strict"):
        self_test()
        self_test(tmp_path)
    assert not list(tmp_path.iterdir())


def stale(upload):
    first = []
    return lambda *args: first[0] if first else (first.append(upload(*args)) or first[0])


def spoiled(receive):
    """One element of a gradient that landed in place."""

    def spoil(self, results):
        arrival = receive(self, results)
        if (piece := arrival.grads[0].pieces[0]).dtype != np.float32:
            piece.flat[-1] *= 1.25
        return arrival

    return spoil


def swapped_activations(run_step):
    """Backward gets each layer's input from the place of the first's."""

    def run(self, launch, buffer):
        transfers = launch.executables.transfers
        for i, x in enumerate(transfers):
            if x.leaf == link.ACTIVATIONS and x.term == link.FETCH:
                transfers[i] = x._replace(first=0)
        return run_step(self, launch, buffer)

    return run


FAULTS = {  # The case that shows it, the method, and what becomes of that.
    "accumulation": (
        "streamed",
        (accumulator.Accumulator, "buffer_for"),
        lambda f: lambda self, batch, at: f(self, batch._replace(is_first=True), at),
    ),
    "clipping": (
        "streamed",
        (accumulator.WindowGradient, "clipped"),
        lambda f: lambda self, *limits: f(self, 0.8),
    ),
    "hidden update": ("streamed", (direct._LinkFence, "close"), lambda _: lambda _: []),
    "activations": ("streamed", (direct.DirectRoute, "run_step"), swapped_activations),
    "upload": ("uploaded", (direct.DirectRoute, "upload"), stale),
    "one element": ("uploaded", (direct.DirectRoute, "receive"), spoiled),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_test_catches_a_fault_in(fault, monkeypatch):
    case, method, plant = FAULTS[fault]
    case += " weights"
    monkeypatch.setattr(direct_check, "CASES", {case: direct_check.CASES[case]})
    monkeypatch.setattr(*method, plant(getattr(*method)))
    with pytest.raises(RuntimeError, match=f"with {case}, its updates .* off plain JAX's"):
        self_test()


def test_the_self_test_catches_a_disk_that_loses_writes(tmp_path, monkeypatch):
    self_test(tmp_path)
    write = BlockFile.write
    monkeypatch.setattr(BlockFile, "write", lambda self, data, at: at and write(self, data, at))
    with pytest.raises(RuntimeError, match="with weights on a disk"):
        self_test(tmp_path)


def test_a_failed_self_test_falls_back_aloud(monkeypatch):
    monkeypatch.setattr(direct_check, "TRUSTED_PLATFORMS", ())
    direct_check.self_test.cache_clear()
    book = schedule.DirectTransport._book
    backward = lambda self, text, indices: book(self, text, tuple(2 - i for i in indices))
    monkeypatch.setattr(schedule.DirectTransport, "_book", backward)
    make = functools.partial(problems.trainer, jaxoffload.cpu_adam(0.01), accumulate=2)
    with pytest.warns(UserWarning, match="failed its self-test: with streamed weights"):
        ours = make(transfer="direct", stream_params=True)
    assert ours.transfer == "pinned"
    assert_same_bits(*(state_of(train(t, batches(2))) for t in (ours, make(transfer="pinned"))))
