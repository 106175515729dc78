"""`borrow_frozen`: frozen weights that no checkpoint holds, and that may stay in their files."""

import fcntl
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxoffload
from jaxoffload.engine import memory
from jaxoffload.llm.hub import storage
from jaxoffload.state.stores import Tier
from support import assert_same_bits

RNG = np.random.default_rng(0)
# No tensor begins or ends with a block. Of four devices, each takes columns of the second stack,
# and a flat and padded piece of the third.
SHAPES = {"rows": (3, 404, 501), "columns": (3, 201, 404), "flat": (3, 301, 101)}
BASE = {name: RNG.normal(size=shape).astype(jnp.bfloat16) for name, shape in SHAPES.items()}
OWN = {"scale": np.ones(4, np.float32)}
OPTIONS = {"transfer": "direct", "stream_params": True, "borrow_frozen": True}
OPTIONS["trainable"] = dict.fromkeys(BASE, False) | {"scale": True}


def loss(params):
    def layer(total, w):
        places = jnp.sin(jnp.arange(w.size)).reshape(w.shape)
        return total + jnp.mean(jnp.square(params["scale"].sum() * w - places)), None

    return sum(jax.lax.scan(jax.checkpoint(layer), 0.0, params[name])[0] for name in BASE)


@pytest.fixture
def in_files(tmp_path):
    """Each layer is a tensor, and they lie in two files."""
    for file, layers in {"a": [2, 0], "b": [1]}.items():
        tensors = {f"{name}.{i}": x[i] for name, x in BASE.items() for i in layers}
        safetensors.numpy.save_file(tensors, tmp_path / file)
    found = {x.key: x for x in storage.list_tensors([tmp_path / "a", tmp_path / "b"])}
    parts = lambda name: [found[f"{name}.{i}"] for i in range(3)]
    return {name: storage.join(x.shape, x.dtype, parts(name)) for name, x in BASE.items()}


def start(base, **options):
    return jaxoffload.Trainer(loss, base | OWN, jaxoffload.cpu_adam(0.1), **OPTIONS | options)


@pytest.mark.parametrize(
    "devices, room",
    [(1, 0), (1, 700_000), (1, None), pytest.param(4, 150_000, marks=pytest.mark.devices(4))],
)
def test_they_give_the_bits_of_weights_in_ram(devices, room, in_files, monkeypatch):
    mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices()[:devices])
    monkeypatch.setattr(memory, "room", lambda *_: {Tier.IN_FILES: room or 0})
    if room is None:  # A file system without direct I/O.
        monkeypatch.setattr(fcntl, "fcntl", lambda *_: 0)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "room", lambda *_: {})
        with start(BASE, mesh=mesh) as whole:
            want = [whole.step().loss for _ in range(2)]
    with start(in_files, mesh=mesh, host_memory="64GiB") as ours:
        assert [ours.step().loss for _ in range(2)] == want and want[1] < want[0]
        held = sum(x.pieces[0].nbytes for x in ours._pipeline.state.params[1:])
    assert (room or 0) / 2 <= held <= (room or 0)
    assert_same_bits(ours.params, whole.params)


def test_checkpoints_and_set_params_leave_them_alone(tmp_path):
    with start(BASE) as first, start(BASE) as second:
        first.step()
        first.save(tmp_path)
        assert list(jaxoffload.read_params(tmp_path)) == ["['scale']"]
        second.restore(tmp_path)
        assert second.step().loss == first.step().loss
        second.set_params(jax.tree.map(np.zeros_like, BASE) | OWN)
        assert_same_bits(second.params, BASE | OWN)


def test_a_file_may_go_but_not_change(in_files, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "room", lambda *_: {Tier.IN_FILES: 0})
    with start(in_files, host_memory="64GiB") as trainer:
        (tmp_path / "b").unlink()
        assert np.isfinite(trainer.step().loss)
        os.truncate(tmp_path / "a", 100)
        with pytest.raises(OSError, match="a has changed since"):
            trainer.step()
        assert trainer.steps == 1
