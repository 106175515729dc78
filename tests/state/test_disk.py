"""`state_dir`: the master weights and the moments on a disk."""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxoffload
from jaxoffload import Delay, _host
from jaxoffload.state import disk
from jaxoffload.state.arrays import Chunk
from jaxoffload.state.partition import Partition
from jaxoffload.state.stores import PlaneType, Tier
from problems import batches, state_of, train, trainer
from support import assert_close, assert_same_bits, run_code

RNG = np.random.default_rng(0)
SHAPES = {"wide": (6, 5000), "odd": (4099,), "one": (), "none": (0, 3)}
PARAMS = {name: np.array(RNG.normal(size=shape), np.float32) for name, shape in SHAPES.items()}
TARGETS = np.float32([1, -2, np.nan, 3, 0.5, 2, -1])


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(disk.DiskStore, "batch_elements", 4096)


def wide(params=PARAMS, **options):
    distance = lambda params, x: sum(jnp.sum((w - x) ** 2) for w in params.values())
    return trainer(None, distance, params, **{"compute_dtype": "bfloat16"} | options)


def open_files(directory):
    links = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links[link] = link.readlink()
    return [link for link, target in links.items() if target.parent == directory]


def mesh():
    return {"mesh": jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))}


@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 1.0, "accumulate": 2, "delay": Delay(1)},
        {"state_dtype": "bfloat16", "stream_params": True},
        {"state_dtype": "int8"},
        {"state_dtype": "int8", "delay": Delay(0), "mesh": True},
    ],
    ids=str,
)
def test_the_run_has_the_bits_of_one_in_ram(options, tmp_path):
    options = options | (mesh() if "mesh" in options else {})
    in_ram = train(wide(**options), TARGETS[:3])
    on_disk = train(wide(**options, state_dir=tmp_path), TARGETS[:3])
    resumed = wide(jax.tree.map(np.zeros_like, PARAMS), **options, state_dir=tmp_path)
    resumed.restore(on_disk.save(tmp_path))
    runs = [train(run, TARGETS[3:]) for run in (in_ram, on_disk, resumed)]
    want, *got = ((state_of(run), run.evaluate(lambda params: params)) for run in runs)
    assert_same_bits(got, [want, want])


@given(st.lists(st.integers(0, 9000), max_size=6), st.sampled_from(["int8", "float32"]))
def test_neighbouring_chunks_can_be_written_at_once(tmp_path, cuts, dtype):
    partition = Partition(
        (9000,), jax.make_mesh((1,), ("data",), devices=jax.devices("cpu")), jax.P()
    )
    (plane,) = disk.DiskStore(tmp_path).allocate(
        [PlaneType(partition, np.dtype(dtype))], Tier.MASTER
    )
    values, cuts = RNG.integers(1, 100, 9000).astype(dtype), [0, *sorted(cuts), 9000]

    def write(begin, end):
        with plane.borrow(Chunk(0, begin, end), write=True) as lent:
            lent[...] = values[begin:end]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, cuts[:-1], cuts[1:]))
    assert_same_bits(plane.assemble(), values)


def test_a_file_system_without_direct_io(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    got, want = (state_of(train(wide(**x), TARGETS)) for x in ({"state_dir": tmp_path}, {}))
    assert_same_bits(got, want)


def test_the_file_has_no_name_outlasts_close_and_goes_with_the_trainer(
    tmp_path, caplog, monkeypatch
):
    (theirs := tmp_path / "master.bin").write_text("theirs")
    with caplog.at_level(logging.INFO, "jaxoffload"), wide(state_dir=tmp_path) as ours:
        (link,) = open_files(tmp_path)
        size = 12 * sum(leaf.size for leaf in PARAMS.values())
        assert link.stat().st_blocks * 512 >= size  # Reserved before the first step.
        want = state_of(train(ours, TARGETS[:2]))
        assert list(tmp_path.iterdir()) == [theirs]
        monkeypatch.setattr(_host, "memory_limit", lambda: (0, "a full host"))
    assert caplog.text.count(f"each update writes {size} bytes") == 1
    assert_same_bits(state_of(ours), want)
    del ours
    assert not open_files(tmp_path) and theirs.read_text() == "theirs"


def test_a_small_disk_is_refused_with_the_bytes_needed(tmp_path):
    count = shutil.disk_usage(tmp_path).free // 4096 * 4096
    partition = Partition(
        (count,), jax.make_mesh((1,), ("data",), devices=jax.devices("cpu")), jax.P()
    )
    with pytest.raises(OSError, match=f"reserve {4 * count} bytes .* {tmp_path}: only .* free"):
        disk.DiskStore(tmp_path).allocate([PlaneType(partition, np.dtype("float32"))], Tier.MASTER)


@pytest.mark.parametrize("delay", [None, Delay(0)])
@pytest.mark.parametrize(
    "call, error, message",
    [("preadv", OSError, "the state in state_dir"), ("pwritev", MemoryError, "Input/output")],
)
def test_nothing_half_updated_is_saved(call, error, message, delay, tmp_path, monkeypatch):
    ours = train(wide(state_dir=tmp_path, delay=delay), TARGETS[:1])
    good, original, left = ours.save(tmp_path), getattr(os, call), [None] * 10

    def fail_halfway(*arguments):
        if not left:
            raise error(errno.EIO, "Input/output error")
        return left.pop() or original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(error, match=message):
        patch.setattr(os, call, fail_halfway)
        train(ours, TARGETS[:2])
    for action in (lambda: ours.save(tmp_path), lambda: ours.params, lambda: ours.step(1.0)):
        with pytest.raises(RuntimeError, match=r"failed halfway.*restore a checkpoint"):
            action()
    ours.restore(good)
    want = state_of(train(wide(delay=delay), TARGETS))
    assert_same_bits(state_of(train(ours, TARGETS[1:])), want)


@pytest.mark.skipif(_host.file_system(Path("/dev/shm")) != "tmpfs", reason="needs a tmpfs")
def test_a_directory_in_ram_warns():
    with pytest.warns(UserWarning, match="tmpfs"):
        train(trainer(state_dir="/dev/shm"), batches(1)).close()


def test_a_directory_that_cannot_be_used_is_named(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(OSError, match=f"cannot create a file in state_dir {file}"):
        trainer(state_dir=file)
    with pytest.raises(ValueError, match="state_dir"):
        jaxoffload.Trainer(jnp.sum, 1.0, jaxoffload.cpu_adam(), state_dir="s3://bucket/state")


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EOPNOTSUPP])
def test_a_file_system_without_fallocate(tmp_path, monkeypatch, code):
    """glibc's stand-in for it writes single bytes, which direct I/O refuses."""

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    on_disk, in_ram = train(wide(state_dir=tmp_path), TARGETS), train(wide(), TARGETS)
    assert_same_bits(state_of(on_disk), state_of(in_ram))


@pytest.mark.slow
def test_a_save_at_exit_holds_the_pending_update(tmp_path):
    """The update starts its threads, for the disk and for each device, once Python is ending."""
    code = """
        import atexit, sys, threading, jax, jaxoffload, test_disk
        from jaxoffload.state.disk import DiskStore
        jax.config.update("jax_num_cpu_devices", 4)
        options = {"transfer": "direct", "stream_params": True, "state_dir": sys.argv[1]}
        trainer = test_disk.wide(**options, **test_disk.mesh())
        is_ending, sweep = threading.Event(), DiskStore.sweeping
        DiskStore.sweeping = lambda *a, **k: is_ending.wait() and sweep(*a, **k)
        atexit.register(trainer.save, sys.argv[1])
        atexit.register(is_ending.set)
        trainer.step(test_disk.TARGETS[0])
    """
    run_code(code, tmp_path, JAX_PLATFORMS="cpu")
    (restored := wide(**mesh())).restore(tmp_path)
    assert_close(state_of(restored), state_of(train(wide(**mesh()), TARGETS[:1])))
