"""`host_memory`: RAM keeps what fits, and `state_dir` takes the rest."""

import errno
import fcntl
import os
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxoffload
from jaxoffload import Delay, _host
from jaxoffload.device import direct
from jaxoffload.engine import memory
from jaxoffload.engine.blueprint import Blueprint
from jaxoffload.kernel.chunks import CHUNK_ELEMENTS
from jaxoffload.spec.options import Options
from jaxoffload.state import block_file, disk
from jaxoffload.state.arrays import Chunk
from jaxoffload.state.partition import Partition
from jaxoffload.state.stores import PlaneType, Tier
from problems import state_of, train, trainer
from support import assert_same_bits, run_code

RNG = np.random.default_rng(0)
# No layer ends with a block or a chunk. The second stack's layers lie across its rows.
SHAPES = {"stack": (3, 401, 501), "across": (401, 2, 501), "bias": (501,), "none": (0, 3)}
PARAMS = {name: np.float32(RNG.normal(size=shape)) for name, shape in SHAPES.items()}
COUNT = sum(leaf.size for leaf in PARAMS.values())
TARGETS = np.float32([1, -2, np.nan, 3, 0.5, 2, -1])
STREAMED = {"transfer": "direct", "stream_params": True, "compute_dtype": "bfloat16"}
ADAM = jaxoffload.cpu_adam(0.01)


def loss(params, target):
    def layer(total, w):
        return total + jnp.mean((w.astype(np.float32) + params["bias"] - target) ** 2), None

    total = 0.0
    for stack in params["stack"], jnp.swapaxes(params["across"], 0, 1):
        total, _ = jax.lax.scan(jax.checkpoint(layer), total, stack)
    return total


def twice(params, target):
    """Each gradient arrives in two terms."""
    stacks = lambda h, w: (h + jnp.mean((w.astype(np.float32) - target) ** 2), None)
    total = jnp.sum(params["bias"].astype(np.float32))
    for stack in (params["stack"], jnp.swapaxes(params["across"], 0, 1)) * 2:
        total, _ = jax.lax.scan(jax.checkpoint(stacks), total, stack)
    return total


@pytest.fixture
def keeping(monkeypatch):
    """Gives the options of a budget with room for so many bytes of the planes that may spill."""
    real = memory.room

    def options(directory, size):
        def room(blueprint, outside):
            if not blueprint.options.host_memory:
                return real(blueprint, outside)
            spillable = sum(map(memory.total_bytes, blueprint.spillable.values()))
            fixed = memory._bytes_without_a_disk(blueprint)[0] - spillable
            return real(blueprint, blueprint.options.host_memory - fixed - size)

        monkeypatch.setattr(memory, "room", room)
        return {"state_dir": directory, "host_memory": "1024GiB"}

    monkeypatch.setattr(disk.DiskStore, "batch_elements", 2 * CHUNK_ELEMENTS)
    return options


def make(loss_fn=loss, params=PARAMS, **options):
    return trainer(ADAM, loss_fn, params, **STREAMED | options)


def files_in(directory):
    links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
    return [link for link in links if link.readlink().parent == directory]


def outcome(run):
    """Flushes an open window, whose norm then comes from a pass of its own."""
    norms = [run.step(x).grad_norm or 0.0 for x in TARGETS[3:]]
    run.flush()
    norms.append(run.step(TARGETS[0]).grad_norm or 0.0)
    return np.array(norms), state_of(run), run.evaluate(lambda params: params)


@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": "int8", "clip_norm": 0.01},
        {"state_dtype": "int8", "accumulate": 2, "loss_fn": twice, "clip_norm": 0.01},
        {"loss_fn": twice, "stream_params": False},
        {"accumulate": 2, "delay": Delay(0), "trainable": lambda p: {x: x != "across" for x in p}},
        {"state_dtype": "bfloat16", "accumulate": 2, "mesh": 3},
        {"transfer": "pinned", "accumulate": 2},
    ],
    ids=["packed", "packed sums", "two terms", "delayed and frozen", "mesh", "pinned"],
)
def test_any_budget_gives_the_bits_of_a_run_in_ram(options, keeping, tmp_path):
    if "mesh" in options:
        options = options | {"mesh": jax.make_mesh((3,), ("data",), devices=jax.devices("cpu")[:3])}
    want = outcome(train(make(**options), TARGETS[:3]))
    blank = jax.tree.map(np.zeros_like, PARAMS)
    # The borders fall within the weights, the gradients and the state, before and after a restore.
    for first, second in (0, 3), (1, 6), (3, 0):
        before = train(make(**options, **keeping(tmp_path, first * COUNT)), TARGETS[:3])
        path = before.save(tmp_path / "run")
        resumed = make(params=blank, **options, **keeping(tmp_path, second * COUNT))
        resumed.restore(path)
        assert_same_bits(outcome(resumed), want)
        shutil.rmtree(tmp_path / "run")


@given(st.integers(0, 24 * COUNT), st.sampled_from(["int8", "float32"]), st.integers(1, 2))
def test_the_coldest_bytes_go_first_and_no_more_than_must(size, state_dtype, accumulate):
    options = STREAMED | {"state_dtype": state_dtype, "accumulate": accumulate, "state_dir": "x"}
    blueprint = Blueprint(PARAMS, ADAM, Options(**options, host_memory=1 << 40))
    whole = memory.footprint(blueprint)
    own = memory.footprint(blueprint, outside := (1 << 40) - whole.host + size)
    sizes = {tier: memory.total_bytes(types) for tier, types in blueprint.spillable.items()}
    assert whole.disk == 0 and own.disk == whole.host - own.host == min(size, sum(sizes.values()))
    for tier, kept in memory.room(blueprint, outside).items():
        colder = sum(n for other, n in sizes.items() if other < tier)
        assert sizes[tier] - kept == min(max(size - colder, 0), sizes[tier])


@pytest.mark.parametrize("kept, moved, written", [(0, 18, 7), (2, 10, 5), (4, 6, 3), (6, 2, 1)])
def test_an_update_moves_what_was_counted(kept, moved, written, keeping, tmp_path, monkeypatch):
    """By the kernel's own count, which includes the link's threads."""

    def traffic():
        counts = dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))
        return np.array([int(counts["rchar:"]), int(counts["wchar:"])])

    monkeypatch.setattr(direct, "LEAST_RING_BYTES", 1 << 20)  # Whole chunks, as at any real size.
    params = {"stack": np.ones((4, 2, CHUNK_ELEMENTS), np.float32)}
    size = params["stack"].size
    layer = jax.checkpoint(lambda h, w: (h + jnp.mean(w * w), None))
    square = lambda p, x: jax.lax.scan(layer, x.astype(jnp.bfloat16), p["stack"])[0]
    options = STREAMED | {"state_dtype": "int8"} | keeping(tmp_path, kept * size)
    ours = train(trainer(ADAM, square, params, **options), TARGETS[:2])
    assert ours.skipped_updates == 0  # Which waits for the update.
    before = traffic()
    assert train(ours, TARGETS[:1]).skipped_updates == 0
    got, want = (traffic() - before) / size, [moved - written, written]
    np.testing.assert_allclose(got, want, atol=0.001)
    own = memory.footprint(Blueprint(params, ADAM, Options(**options)))
    assert [own.read / size, own.written / size] == want
    (file,) = files_in(tmp_path)
    assert file.stat().st_blocks * 512 == pytest.approx(own.disk, abs=16384)


@given(st.data(), st.sampled_from(["int8", "float32"]))
def test_a_plane_reads_the_same_wherever_its_border_moves(tmp_path, data, dtype):
    size = 3 * CHUNK_ELEMENTS + 77
    partition = Partition((size,), jax.make_mesh((1,), ("data",), devices=jax.devices()), jax.P())
    store, want = disk.DiskStore(tmp_path), np.zeros(size, dtype)
    store.allot({Tier.MASTER: want.nbytes})
    (plane,) = store.allocate([PlaneType(partition, want.dtype)], Tier.MASTER)
    for room in sorted(data.draw(st.lists(st.integers(0, want.nbytes), max_size=3)))[::-1]:
        begin, end = sorted(data.draw(st.integers(0, size)) for _ in range(2))
        with plane.borrow(Chunk(0, begin, end), write=True) as values:
            want[begin:end] = values[...] = RNG.integers(1, 100, end - begin)
        store.allot({Tier.MASTER: room})
        assert room - CHUNK_ELEMENTS * want.itemsize < plane.pieces[0].nbytes <= room
        assert_same_bits(plane.assemble(), want)


def test_a_disk_that_fails_under_one_device_leaves_no_other_waiting(keeping, tmp_path):
    mesh = jax.make_mesh((3,), ("data",), devices=jax.devices("cpu")[:3])
    ours = train(make(mesh=mesh, **keeping(tmp_path, 0)), TARGETS[:1])
    assert ours.skipped_updates == 0
    last = max(
        (x.host for x in ours._pipeline.buffers[0]), key=lambda x: x.offset_of(0, 0) * x.length
    )
    os.truncate(files_in(tmp_path)[0], last.offset_of(2, last.length // 2))
    with pytest.raises(OSError, match="cannot read from state_dir"):
        ours.step(TARGETS[1])


@pytest.mark.parametrize("size", [0, 3 * COUNT], ids=["reading", "writing"])
def test_a_disk_that_fails_under_a_step_is_an_error_and_changes_nothing(size, keeping, tmp_path):
    ours = train(make(state_dtype="int8", **keeping(tmp_path, size)), TARGETS[:1])
    good = ours.save(tmp_path / "run")
    descriptor = int((file := files_in(tmp_path)[0]).name)
    working, broken = os.dup(descriptor), os.open(file, os.O_RDONLY if size else os.O_WRONLY)
    os.dup2(broken, descriptor)
    with pytest.raises(OSError, match=f"cannot {'write' if size else 'read'} .*state_dir"):
        ours.step(TARGETS[1])
    os.dup2(working, descriptor)
    os.close(working), os.close(broken)
    want = state_of(train(make(state_dtype="int8"), TARGETS[:2]))
    assert_same_bits(state_of(train(ours, TARGETS[1:2])), want)
    ours.restore(good)
    assert_same_bits(state_of(train(ours, TARGETS[1:2])), want)


def test_a_disk_that_fills_under_a_hidden_update_stops_the_next_step(
    keeping, tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ours = train(make(state_dtype="int8", **keeping(tmp_path, 0)), TARGETS[:1])
    good = ours.save(tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"state_dir .*: No space"):
        patch.setattr(os, "pwritev", full)
        train(ours, TARGETS[:2])
    ours.restore(good)
    want = state_of(train(make(state_dtype="int8"), TARGETS[:2]))
    assert_same_bits(state_of(train(ours, TARGETS[1:2])), want)


def test_the_link_manages_without_direct_io(keeping, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    got, want = (train(make(**x), TARGETS[:2]) for x in (keeping(tmp_path, 0), {}))
    assert_same_bits(state_of(got), state_of(want))


@pytest.mark.cpu_backend("with CUDA, a process takes more than this budget")
def test_a_larger_batch_takes_ram_from_the_state_or_is_refused(tmp_path, monkeypatch):
    def deep(params, x):
        layer = jax.checkpoint(lambda h, w: (jnp.tanh(h * w[0, 0]), None))
        stack = jnp.tile(params["stack"][:, :1, :1], (4, 1, 1)).astype(np.float32)
        return jnp.mean(jax.lax.scan(layer, x, stack)[0]) + loss(params, 1.0)

    monkeypatch.setattr(_host, "resident_bytes", lambda: 0)
    monkeypatch.setattr(memory, "HEADROOM_BYTES", 0)
    small, large, huge = (np.ones(n, np.float32) for n in (8, 200_000, 800_000))
    options = {"loss_fn": deep, "offload_activations": True}
    ours = train(make(**options, state_dir=tmp_path, host_memory="36MiB"), [small])
    (file,) = files_in(tmp_path)
    assert file.stat().st_blocks == 0
    with pytest.raises(MemoryError, match=r"host_memory is 36.0 MiB, but .* for the step"):
        ours.step(huge)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"reserve .* only 0 bytes"):
        patch.setattr(block_file.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 0))
        ours.step(large)
    train(ours, [large, small])
    assert 0 < file.stat().st_blocks * 512 < 16 * COUNT
    assert_same_bits(state_of(ours), state_of(train(make(**options), [small, large, small])))


@pytest.mark.parametrize(
    "options, advice",
    [
        ({}, "With state_dir"),
        ({"state_dir": True, "transfer": "pinned"}, "With transfer='direct'"),
        ({"state_dir": True}, "lazy params"),
    ],
)
def test_a_budget_that_is_too_small_is_refused_with_the_least(options, advice, tmp_path):
    options = options | ({"state_dir": tmp_path} if options else {})
    with pytest.raises(
        MemoryError, match=f"1.0 MiB, but this needs at least .*{re.escape(advice)}"
    ):
        make(**options, host_memory="1MiB")
    assert not files_in(tmp_path)
    with pytest.raises(ValueError, match="host_memory must be"):
        make(**options, host_memory="plenty")


@pytest.mark.cpu_backend("with CUDA, a process takes more than this budget")
def test_a_process_stays_within_its_budget(tmp_path):
    code = """
        import sys
        import jax, jax.numpy as jnp, numpy as np
        import jaxoffload
        from jaxoffload import _host

        class Lazy:
            shape, dtype = (100, 1024, 1024), np.dtype(np.float32)
            def __array__(self):
                raise MemoryError
            def __getitem__(self, rows):
                return np.full((rows.stop - rows.start, 1024, 1024), 1e-3, np.float32)

        layer = jax.checkpoint(lambda h, w: (h @ w, None))
        loss = lambda w, x: jax.lax.scan(layer, x.astype(w.dtype), w)[0].mean()
        jnp.zeros(1).block_until_ready()
        limit = _host.resident_bytes() + (448 << 20)
        trainer = jaxoffload.Trainer(
            loss, Lazy(), jaxoffload.cpu_adam(1e-5), transfer="direct", stream_params=True,
            state_dtype="int8", state_dir=sys.argv[1], host_memory=limit,
        )
        x = np.ones((1, 1024), np.float32)
        first = trainer.step(x).loss
        trainer.restore(trainer.save(sys.argv[1]))
        assert trainer.evaluate(loss, x) == trainer.step(x).loss < first
        # Not ru_maxrss, which a child inherits.
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024, limit)
    """
    peak, limit = map(int, run_code(code, tmp_path).stdout.split())
    assert limit - memory.HEADROOM_BYTES < peak <= limit
