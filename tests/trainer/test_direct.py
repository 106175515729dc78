"""The direct route computes what the pinned route does, in less memory."""

import functools
import gc
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
import problems
from jaxoffload import Delay, _native
from jaxoffload.device import direct, schedule
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.engine.memory import footprint
from jaxoffload.kernel.link import Piece
from jaxoffload.spec.options import Options
from problems import batches, optax_loop, state_of, train
from support import assert_close, assert_same_bits

trainer = functools.partial(problems.trainer, transfer="direct")
pinned = functools.partial(problems.trainer, transfer="pinned")


def mesh_of(data, model=1):
    if jax.device_count() < data * model:
        pytest.skip("needs several devices")
    devices = np.reshape(jax.devices()[: data * model], (data, model))
    return jax.sharding.Mesh(devices, ("data", "model"))


def with_rings(monkeypatch, size):
    monkeypatch.setattr(direct.DirectRoute, "rings", lambda *_: direct.Rings(size, size))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream_params": True, "accumulate": 3, "compute_dtype": "bfloat16"},
        {"stream_params": True, "compute_dtype": "float16"},
        {"stream_params": True, "compute_dtype": "bfloat16", "state_dtype": "int8"},
        {"stream_params": True, "accumulate": 2, "delay": Delay(1)},
        {"stream_params": True, "optimizer": optax.sgd(0.05, momentum=0.9)},
        {"delay": Delay(0)},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_bits_and_the_reports_are_those_of_the_pinned_route(options):
    def run(make):
        ours, reports = make(clip_norm=1.0, **options), []
        for batch, weight in zip(batches(10, poisoned=[4]), [1, 2, 0, 0, 1] * 2, strict=True):
            result = ours.step(batch, weight=weight)
            reports.append((result.loss, result.grad_norms, result.skipped, result.loss_scale))
        ours.flush()
        return reports, state_of(ours), ours.skipped_updates

    assert_same_bits(run(trainer), run(pinned))


def tower(form, layers=3, width=8):
    """A loss, and its weights: a stack that is scanned in the given form."""
    axis = {"second": 1, "last": 2}.get(form, 0)
    stack = np.random.default_rng(0).normal(0, width**-0.5, (layers, width, width))

    def loss(params, x):
        stack, layer = jnp.moveaxis(params["stack"], axis, 0), lambda x, w: (jnp.tanh(x @ w), None)
        run = lambda x: jax.lax.scan(jax.checkpoint(layer), x.astype(stack.dtype), stack)[0]
        y = run(x) - run(x[::-1] / 2) if form == "twice" else run(x)
        return jnp.mean(y.astype(jnp.float32) ** 2)

    return loss, {"stack": np.ascontiguousarray(np.moveaxis(stack, 0, axis), np.float32)}


def rows(count, width=8):
    return np.random.default_rng(1).normal(size=(count, 4, width)).astype(np.float32)


def gradient(make, loss, params, data, **options):
    """Of one window, and its norm and the names of the leaves that were late."""
    optimizer = jaxoffload.cpu_adam(0.0, b1=0.0)  # Its first moment is the gradient.
    with make(optimizer, loss, params, accumulate=len(data), **options) as ours:
        norm = [ours.step(x) for x in data][-1].grad_norm
    return ours.opt_state[0].mu, norm, ours._pipeline.program.late


@pytest.mark.parametrize(
    "form, devices", [("first", 2), ("second", 2), ("last", 1), ("last", 2), ("twice", 2)]
)
def test_a_stack_streams_along_any_axis_and_through_two_loops(form, devices):
    (loss, params), data = tower(form, layers=4), rows(2)
    options = {"stream_params": True, "mesh": mesh_of(devices)}
    got, norm, late = gradient(trainer, loss, params, data, **options)
    want = jax.jit(jax.grad(lambda p: (loss(p, data[0]) + loss(p, data[1])) / 2))(params)
    assert_close(got, want, 1e-6)
    assert norm == pytest.approx(float(optax.tree.norm(want)), rel=1e-6)
    assert late == []


def test_a_large_stack_of_short_runs_travels_whole(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_SHORT_RUNS", 63)
    (loss, params), data = tower("last"), rows(1)
    got, _, late = gradient(trainer, loss, params, data, stream_params=True)
    assert_close(got, jax.jit(jax.grad(loss))(params, data[0]), 1e-6)
    assert late == ["['stack']"]


@pytest.mark.parametrize("form", ["second", "twice"])
def test_two_terms_round_as_on_the_device_whatever_the_ring(form, monkeypatch):
    """The leaf spans several of the kernel's chunks, whose borders no layer or piece keeps to."""
    (loss, params), data = tower(form, width=300), rows(1, 300)
    want = gradient(pinned, loss, params, data, compute_dtype="bfloat16")
    for size in (3 << 10, 4 << 20):
        with_rings(monkeypatch, size)
        got = gradient(trainer, loss, params, data, compute_dtype="bfloat16", stream_params=True)
        assert_same_bits(got[:2], want[:2])


def linear(w, slope):
    return jnp.sum(w.astype(jnp.float32) * slope)


def test_a_16_bit_sum_of_64_micro_batches_is_unbiased():
    """Rounded to nearest, terms this small would leave the sum where the first one put it."""
    slopes = np.float32([1] + [2**-10] * 63)
    ours = trainer(
        jaxoffload.cpu_adam(), linear, np.zeros(1 << 14), accumulate=64, state_dtype="int8"
    )
    (total,) = train(ours, slopes)._pipeline.accumulator.sums(0)
    assert total.dtype == jnp.bfloat16
    errors = total.assemble().astype(np.float64) / slopes.mean(dtype=np.float64) - 1
    assert 0 < errors.std() < 0.025
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(errors.size)


def test_a_16_bit_sum_does_not_depend_on_the_ring_or_the_mesh(monkeypatch):
    def total(ring, **options):
        with_rings(monkeypatch, ring)
        options |= {"accumulate": 4, "state_dtype": "int8"}
        ours = trainer(jaxoffload.cpu_adam(), linear, np.zeros((30, 50)), **options)
        slopes = np.random.default_rng(0).normal(size=(3, 1, 50)).astype(np.float32)
        return train(ours, slopes)._pipeline.accumulator.sums(0)[0].assemble()

    assert_same_bits(total(1 << 10), total(1 << 20, mesh=mesh_of(min(jax.device_count(), 2))))


def test_a_16_bit_sum_trains_as_well_as_float32():
    def final_loss(make):
        optimizer = jaxoffload.cpu_adam(optax.linear_schedule(0.02, 0, 12))
        data, options = batches(16), {"state_dtype": "int8", "compute_dtype": "bfloat16"}
        ours = train(make(optimizer, accumulate=16, **options), data * 12)
        return np.mean([ours.evaluate(problems.loss, batch) for batch in data])

    assert final_loss(trainer) == pytest.approx(final_loss(pinned), rel=0.005)


@pytest.mark.parametrize(
    "options, size",
    [
        ({}, 16),
        ({"accumulate": 8}, 18),
        ({"state_dtype": "int8"}, 7),
        ({"state_dtype": "int8", "accumulate": 64}, 7),
    ],
    ids=str,
)
def test_host_bytes_are_the_tables_and_a_ring_of_bounded_size(options, size):
    def beyond(count):
        params = jax.ShapeDtypeStruct((count,), np.float32)
        chosen = Options(transfer="direct", stream_params=True, **options)
        return footprint(Blueprint(params, jaxoffload.cpu_adam(), chosen)).host - size * count

    assert 0 < beyond(1 << 24) < 0.25 * (1 << 24)
    assert beyond(1 << 33) == beyond(1 << 36) < direct.MOST_RING_BYTES + 100


@pytest.mark.parametrize("route", [{"stream_params": True}, {"delay": Delay(0)}], ids=str)
def test_a_mesh_with_split_weights_matches_optax(route):
    specs = dict.fromkeys(problems.SHAPES) | {"layers": jax.P(None, "model")}
    options = {"clip_norm": 1.0, "accumulate": 2, **route}
    ours = trainer(jaxoffload.cpu_adam(0.01), mesh=mesh_of(2, 2), param_specs=specs, **options)
    options.pop("stream_params", None)
    want = optax_loop(optax.adam(0.01), batches(6), **options)
    assert_close(state_of(train(ours, batches(6))), want)


@pytest.mark.parametrize("delay", [None, Delay(0)])
def test_a_checkpoint_in_mid_window_resumes_exactly_and_on_the_other_route(delay, tmp_path):
    options = {"accumulate": 3, "state_dtype": "int8", "stream_params": True, "delay": delay}
    data = batches(9)
    ours, resumed, other = trainer(**options), trainer(**options), pinned(**options)
    train(ours, data[:5]).save(tmp_path / "direct")
    resumed.restore(tmp_path / "direct")
    other.restore(tmp_path / "direct")
    other.save(tmp_path / "pinned")
    want = state_of(train(ours, data[5:]))
    assert_same_bits(state_of(train(resumed, data[5:])), want)
    resumed.restore(tmp_path / "pinned")  # Widened and narrowed again, the sum is the same.
    assert_same_bits(state_of(train(resumed, data[5:])), want)


def test_a_trainer_stays_on_the_device_that_it_was_made_for():
    with jax.default_device(jax.devices()[-1]):
        ours = trainer(stream_params=True)
    head = train(ours, batches(1)).evaluate(lambda params: params["head"])
    assert head.devices() == {jax.devices()[-1]}
    assert_same_bits(head, ours.params["head"])


def test_trainers_on_two_threads_take_turns():
    got, data = [], batches(20)
    work = lambda: got.append(state_of(train(trainer(stream_params=True), data)))
    threads = [threading.Thread(target=work) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_same_bits(got, [state_of(train(pinned(), data))] * 2)


def test_closing_ends_the_threads_and_keeps_the_weights():
    def threads():
        names = Path("/proc/self/task").glob("*/comm")
        return sum(name.read_text() == "jaxoffload-sum\n" for name in names)

    options = {"stream_params": True, "state_dtype": "int8", "compute_dtype": "bfloat16"}
    gc.collect()
    with trainer(**options) as ours:
        want, running = train(ours, batches(2)).params, threads()
    assert threads() == running - 1
    assert_same_bits(ours.params, want)


@pytest.mark.parametrize(
    "transfer, message",
    [
        ((1, 0, -1, 0, 1, 9, 9), "outside its array"),
        ((1, 1, -1, 0, 1, 8, 8), "outside its array"),
        ((1, 0, 0, 0, 1, 4, 4), "do not cover"),
        ((1, -1, 0, 1020, 1, 8, 8), "outside its array"),
        ((1, -1, -1, 0, 1, 8, 8), "fetched before it is sent"),
    ],
)
def test_the_link_refuses_transfers_that_do_not_fit(transfer, message):
    ring, nothing = np.zeros(1024, np.uint8), np.zeros(0, np.uint8)
    link = _native.Link(_native.Device(False, 0, direct.PIN_BYTES), 1024, ring, nothing)
    weights, total, like = (np.zeros(size, np.float32) for size in (8, 8, 0))
    with pytest.raises(ValueError, match=message):
        link.begin([transfer], [Piece(weights)], [Piece(total)], ring, [], like, None, False)
