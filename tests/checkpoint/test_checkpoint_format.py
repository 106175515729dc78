"""Format 2: what is in its files, and what it takes to write and read them."""

import contextlib
import ctypes
import itertools
import json
import math
import mmap
import os
import threading
import time
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import RUN, alone, flip, names, save
from jaxoffload import CheckpointError, _threads
from jaxoffload.checkpoint import directory, files, format2, manifest, reader
from jaxoffload.state import boxes
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.partition import Partition
from support import assert_same_bits


class Share:
    """Some boxes of an array. It lends copies, as state that is encoded or on a disk does."""

    is_partitioned = True

    def __init__(self, array, held=None):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.held = [boxes.whole(array.shape)] if held is None else held

    def boxes(self):
        return self.held

    @contextlib.contextmanager
    def lease(self, box, write=False):
        assert any(boxes.overlap(box, held) == box for held in self.held)
        view = self.array[boxes.index(box)]
        yield (values := np.full_like(view, 99, order="C") if write else view.copy())
        if write:
            view[...] = values


def cut(shape, axis, count):
    """The boxes of each of `count` processes."""
    edges = [shape[axis] * i // count for i in range(count + 1)]
    whole = boxes.whole(shape)
    return [[(*whole[:axis], (edges[i], edges[i + 1]), *whole[axis + 1 :])] for i in range(count)]


def save_shares(root, array, shares):
    """Plays the other processes too."""

    def together(action):
        results = [action()]
        if action.__name__ == "write_share":
            (folder,) = root.glob("*.partial")
            for rank, held in enumerate(shares[1:], 1):
                tensors = {"params": Share(array, held)}
                results.append(format2.write(folder, tensors, rank, uncached=False))
        return results

    cluster = SimpleNamespace(rank=0, together=together)
    return directory.save(
        root, {"params": Share(array, shares[0])}, {}, cluster, keep=1, lineage=RUN
    )


def load_shares(path, into, shares):
    readers = [(manifest.read(path), held) for held in shares]
    for stored, held in readers:
        stored.verify({"params": held}, alone=len(shares) == 1)
    for stored, held in readers:
        stored.load({"params": Share(into, held)})
    return into


def test_every_dtype_comes_back_and_safetensors_opens_the_files(tmp_path):
    kinds = [x for module in (jnp, ml_dtypes) for x in vars(module).values() if isinstance(x, type)]
    dtypes = {np.dtype(x) for x in kinds if hasattr(x, "dtype") and x.__name__[-1].isdigit()}
    dtypes |= {
        np.dtype(x) for x in kinds if x.__module__ == "ml_dtypes" and issubclass(x, np.generic)
    }
    assert {"int4", "float8_e4m3fn", "float4_e2m1fn", "complex128"} <= {d.name for d in dtypes}
    arrays = {f"params{d}": np.array([[1, 0, 1]]).astype(d) for d in dtypes | {np.dtype(bool)}}
    arrays |= {"scalar": np.array(3, np.int8), "empty": np.zeros((2, 0), np.float32)}
    path = save(tmp_path, arrays=arrays)

    loaded = {name: np.zeros_like(array) for name, array in arrays.items()}
    manifest.read(path).load({name: HostArray([array]) for name, array in loaded.items()})
    assert_same_bits(loaded, arrays)
    found = [t for f in path.glob("*.safetensors") for t in safetensors.deserialize(f.read_bytes())]
    assert {n: bytes(t["data"]) for n, t in found} == {n: a.tobytes() for n, a in arrays.items()}


def test_a_big_endian_array_keeps_its_values(tmp_path):
    path = save(tmp_path, arrays={"params": np.array([1.5, 2], ">f4")})
    assert manifest.read(path).read("params", ((0, 2),)).tolist() == [1.5, 2]


def test_one_process_stores_whole_arrays_however_its_devices_share_them(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 48)
    monkeypatch.setattr(format2, "CHECKED_BYTES", 12)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "data")
    shapes = {"params['columns']": (3, 8, 5), "params['odd']": (3, 7), "params['scalar']": ()}
    arrays = {n: np.arange(1, math.prod(s) + 1, dtype="f4").reshape(s) for n, s in shapes.items()}
    first, second, third = (
        {n: HostArray.zeros(Partition(s, mesh, jax.P()), "f4") for n, s in shapes.items()}
        for _ in "123"
    )
    for name, array in arrays.items():
        first[name].assign(array)
    path = directory.save(tmp_path, first, {}, alone(), keep=1, lineage=RUN)
    assert names(path) == ["manifest.json", "params.rank-0.safetensors"]
    assert_same_bits(safetensors.numpy.load_file(path / "params.rank-0.safetensors"), arrays)
    manifest.read(path).load(second)
    manifest.read(path).load_in_one_pass(third)
    for loaded in (second, third):
        assert_same_bits({name: array.assemble() for name, array in loaded.items()}, arrays)


@given(st.data())
def test_any_partition_restores_onto_any_other_and_finds_any_damage(tmp_path_factory, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    partition = st.builds(cut, st.just(shape), st.integers(0, len(shape) - 1), st.integers(1, 4))
    before, after = data.draw(partition), data.draw(partition)
    array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape) / 7
    dtype = data.draw(st.sampled_from([np.float32, jnp.bfloat16]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", data.draw(st.sampled_from([16, 100, 4096])))
        patch.setattr(format2, "SHORTEST_READ", data.draw(st.sampled_from([1, 512])))
        patch.setattr(format2, "CHECKED_BYTES", 24)
        path = save_shares(tmp_path_factory.mktemp("run"), array, before)
        assert_same_bits(load_shares(path, np.zeros(shape, dtype), after), array.astype(dtype))

        rank = data.draw(st.sampled_from([r for r, [b] in enumerate(before) if boxes.volume(b)]))
        position = data.draw(st.integers(1, 4 * boxes.volume(before[rank][0])))
        flip(path / f"params.rank-{rank}.safetensors", -position)
        with pytest.raises(CheckpointError, match=f"rank-{rank}.* params fails its checksum"):
            load_shares(path, np.zeros(shape, dtype), after)
        with pytest.raises(CheckpointError, match="fails its checksum"):
            manifest.read(path).load({"params": Share(np.zeros(shape, dtype))})


def test_only_whole_pieces_are_loaded_in_one_pass(tmp_path):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    shares, loaded = cut(array.shape, 1, 2), np.zeros_like(array)
    stored = manifest.read(save_shares(tmp_path, array, shares))
    for held in shares:
        assert stored.is_stored_as("params", Share(loaded, held))
        stored.load_in_one_pass({"params": Share(loaded, held)})
    assert_same_bits(loaded, array)
    others = Share(array), Share(array, cut(array.shape, 1, 3)[0]), Share(array.astype("f2"), held)
    assert not any(stored.is_stored_as("params", other) for other in others)


def test_a_share_that_nobody_wrote_fails_the_save(tmp_path):
    with pytest.raises(OSError, match="do not agree on params"):
        save_shares(tmp_path, np.zeros(6), cut((6,), 0, 3)[:2])
    assert not names(tmp_path)


@pytest.mark.parametrize("before", [(0, 1), (1, 2), (1, 4), (0, 4)])
def test_each_process_reads_its_share_to_check_it_and_to_load_it(before, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 4096)
    array, counts = np.ones((256, 1024), np.float32), []
    path = save_shares(tmp_path, array, cut(array.shape, *before))
    monkeypatch.setattr(os, "preadv", lambda *a, read=os.preadv: counts.append(n := read(*a)) or n)
    for held in cut(array.shape, 1, 4):
        counts.clear()
        (stored := manifest.read(path)).verify({"params": held}, alone=False)
        stored.load({"params": Share(array, held)})
        assert 1.7 < sum(counts) / (array.nbytes / 4) < 2.4


def test_reading_in_order_reads_each_block_once(tmp_path, monkeypatch):
    array, counts = np.ones((64, 64), np.float32), []
    (stored := manifest.read(save(tmp_path, arrays={"params": array}))).hold(["params"])
    monkeypatch.setattr(os, "preadv", lambda *a, read=os.preadv: counts.append(n := read(*a)) or n)
    for box in boxes.split(boxes.whole(array.shape), 100):
        stored.read("params", box)
    assert sum(counts) == array.nbytes


def test_memory_does_not_grow_with_an_array(tmp_path):
    array = np.zeros((6, 4 << 20), np.float32)
    tracemalloc.start()
    try:
        path = save_shares(tmp_path, array, cut(array.shape, 1, 2))
        load_shares(path, array, cut(array.shape, 1, 1))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        assert not ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapping)), pages.ctypes)
    return int((pages & 1).sum()) * mmap.PAGESIZE


def test_uncached_keeps_the_page_cache_small_throughout(tmp_path, monkeypatch):
    with (tmp_path / "probe").open("wb", buffering=0) as probe:
        probe.write(bytes(4096))
        os.fsync(probe)
        os.posix_fadvise(probe.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(tmp_path / "probe"):
        pytest.skip("this file system lives in memory")
    monkeypatch.setattr(files, "UNCACHED_BYTES", 2 << 20)
    cached = []

    class Watched(Share):
        def lease(self, box, write=False):
            cached.append(cached_bytes(next(tmp_path.glob("*/*.safetensors"))))
            return super().lease(box, write)

    arrays = {"params": Watched(np.zeros(24 << 20, np.float32))}
    path = directory.save(tmp_path, arrays, {}, alone(), keep=1, lineage=RUN, uncached=True)
    stored = directory.open_newest(tmp_path, alone(), uncached=True)
    stored.verify({"params": arrays["params"].boxes()})
    stored.load(arrays)
    assert max(cached) < 64 << 20  # Of 96. The kernel reads ahead by some MiB for each thread.
    assert cached_bytes(path / "params.rank-0.safetensors") < 16 << 20


@pytest.mark.parametrize("fails_in_caller", [True, False])
def test_an_error_in_any_thread_is_raised_once_all_have_stopped(fails_in_caller):
    all_busy, running = threading.Barrier(4), set()

    def action(item):
        if item < 4:
            running.add(item)
            all_busy.wait(30)
            if (threading.current_thread() is threading.main_thread()) == fails_in_caller:
                running.remove(item)
                raise OSError("the disk failed")
            time.sleep(0.02)
            running.remove(item)

    with pytest.raises(OSError, match="the disk failed"):
        _threads.for_each(action, itertools.count(), 4)
    assert not running


def test_the_manifest_is_strict_json_yet_keeps_nan(tmp_path):
    path = save(tmp_path, [math.nan, {"low": -math.inf}, 0.1])
    json.loads((path / reader.MANIFEST).read_text(), parse_constant=pytest.fail)
    assert str(manifest.read(path).metadata["value"]) == "[nan, {'low': -inf}, 0.1]"
