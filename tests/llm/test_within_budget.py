"""Loading, saving and exporting take no memory and no page cache that grows with the model."""

import ctypes
import mmap
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import jaxoffload
import llm_models
from jaxoffload import llm
from jaxoffload.checkpoint import files, reader
from jaxoffload.llm import lazy
from jaxoffload.llm.hub import documents, exporting, storage
from jaxoffload.llm.hub.source import WEIGHTS, Source
from jaxoffload.state import arrays, block_file, boxes
from jaxoffload.state.partition import Partition
from support import assert_same_bits

# A layer of each of three stacks has 4 MiB in float32.
WIDE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 16384, "dtype": "bfloat16"}
MODEL, TOKENIZER = llm.describe(llm_models.LLAMA | WIDE), llm_models.tokenizer()
PART = 1 << 15


def cached_bytes(folder):
    total = 0
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
            start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
            assert not ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages.ctypes)
        total += int((pages & 1).sum()) * mmap.PAGESIZE
    return total


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def source(tmp_path, monkeypatch):
    for module, name in (arrays, "PART_ELEMENTS"), (lazy, "PIECE"), (reader, "BLOCK_BYTES"):
        monkeypatch.setattr(module, name, PART)
    monkeypatch.setattr(files, "HASHED_BYTES", PART)
    llm.export(tmp_path / "source", MODEL, MODEL.random_params(), TOKENIZER)
    return tmp_path / "source"


def start(params, folder):
    return jaxoffload.Trainer(MODEL.loss, params, jaxoffload.cpu_adam(), state_dir=folder)


def test_no_layer_is_ever_whole_between_a_model_and_its_export(source, tmp_path):
    trainer = start(MODEL.random_params(1), tmp_path)
    params, run = llm.load(source)[1], tmp_path / "run"
    stored = lambda: jaxoffload.read_params(run, MODEL.shapes())
    for name, action in {
        "load": lambda: trainer.set_params(params),
        "save": lambda: trainer.save(run),
        "restore": lambda: trainer.restore(run),
        "read_params": lambda: trainer.set_params(stored()),
        "export": lambda: llm.export(tmp_path / "tuned", MODEL, stored(), TOKENIZER),
    }.items():
        assert peak_of(action)[1] < 2 << 20, name
    want = jax.tree.map(np.asarray, MODEL.random_params(dtype=jnp.bfloat16))
    assert_same_bits(trainer.params, jax.tree.map(np.float32, want))
    assert (tmp_path / "tuned" / WEIGHTS).read_bytes() == (source / WEIGHTS).read_bytes()


@pytest.mark.parametrize("has_direct_io", [True, False])
def test_nothing_is_left_in_the_page_cache(has_direct_io, source, tmp_path, monkeypatch):
    with (tmp_path / "probe.safetensors").open("wb", buffering=0) as probe:
        probe.write(bytes(4096))
        os.fsync(probe)
        os.posix_fadvise(probe.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(tmp_path) - cached_bytes(source):
        pytest.skip("this file system lives in memory")
    monkeypatch.setattr(files, "UNCACHED_BYTES", 1 << 20)
    assert cached_bytes(source) == 0
    Source(source).digest()
    assert cached_bytes(source) == 0
    params = llm.load(source)[1]
    header = cached_bytes(source)  # With what the kernel read ahead.
    with monkeypatch.context() as patch:
        if not has_direct_io:
            patch.delattr(os, "O_DIRECT")
        got = jax.tree.map(np.asarray, params)
    assert cached_bytes(source) <= header
    want = jax.tree.map(np.float32, MODEL.random_params(dtype=jnp.bfloat16))
    assert_same_bits(got, want)
    start(got, tmp_path).save(tmp_path / "run")
    stored = jaxoffload.read_params(tmp_path / "run", MODEL.shapes())
    llm.export(tmp_path / "tuned", MODEL, stored, TOKENIZER)
    assert cached_bytes(tmp_path / "run") < 8 << 20  # Of 12 read.


def test_planes_on_the_disk_move_in_whole_blocks(tmp_path, monkeypatch):
    """Though no row ends with a block. Only a leaf's end needs a block to be read and rewritten."""
    weight, sizes = lazy.uniform((2200, 1000), np.float32, [0]), []
    transfer = block_file.BlockFile._transfer

    def counting(file, call, blocks, offset):
        sizes.append(blocks.size)
        transfer(file, call, blocks, offset)

    trainer = jaxoffload.Trainer(jnp.sum, weight, jaxoffload.cpu_adam(), state_dir=tmp_path)
    monkeypatch.setattr(block_file.BlockFile, "_transfer", counting)
    path = trainer.save(tmp_path)
    assert len(sizes) == 3 * -(-4 * weight.size // reader.BLOCK_BYTES)
    sizes.clear()
    trainer.restore(path)
    assert sum(size <= 2 * block_file.BLOCK for size in sizes) == 3 * 2


@given(st.lists(st.integers(0, 9), max_size=4), st.integers(1, 200))
def test_a_split_covers_its_box_in_order(shape, most):
    whole = np.arange(np.prod([x + 1 for x in shape], dtype=int)).reshape([x + 1 for x in shape])
    box = tuple((1, x + 1) for x in shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "ALIGNMENT", 8)
        parts = [whole[boxes.index(part)].ravel() for part in boxes.split(box, most)]
    assert all(0 < part.size <= most for part in parts)
    assert [x for part in parts for x in part] == whole[boxes.index(box)].ravel().tolist()


@given(st.sampled_from([jax.P(), jax.P(None, None, "data"), jax.P("data")]), st.integers(1, 80))
def test_a_lazy_stack_fills_any_partition(spec, most):
    want = np.arange(3 * 5 * 6, dtype=np.float32).reshape(3, 5, 6)
    layers = [lambda begin, end, x=x: x.ravel()[begin:end] for x in want]
    mesh = jax.make_mesh((3,), ("data",), devices=jax.devices("cpu")[:3])
    array = arrays.HostArray.zeros(Partition(want.shape, mesh, spec), np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "PART_ELEMENTS", most)
        array.load(lazy.join(want.shape, np.float32, layers))
    assert_same_bits(array.assemble(), want)


def test_an_untrained_tensor_of_any_dtype_is_passed_on_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "PIECE", 7)
    given = {"a": np.arange(3, dtype="u1"), "b": np.arange(5.0), "c": np.array(2, "i4")}
    given["d"] = np.zeros((0, 2), "f4")
    safetensors.numpy.save_file(given, tmp_path / WEIGHTS)
    model = llm.describe(llm_models.LLAMA)
    model.storage.untrained.update({x.key: x for x in storage.list_tensors([tmp_path / WEIGHTS])})
    exporting.write_description(tmp_path / "out", model, documents.of_tokenizer(model, TOKENIZER))
    assert_same_bits(
        safetensors.numpy.load_file(path := tmp_path / "out" / exporting.UNTRAINED), given
    )
    stored = storage.list_tensors([path])
    assert all(x.offset % given[x.key].itemsize == 0 for x in stored if x.nbytes)
