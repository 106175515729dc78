"""`extra`, and `read_params`."""

import collections
import enum
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import jaxoffload
from checkpoints import flip, names, save
from jaxoffload import CheckpointError, read_params
from jaxoffload.checkpoint import extras, manifest, reader
from problems import batches, train, trainer, weights
from support import assert_same_bits

Stats = collections.namedtuple("Stats", "mean count")
Split = enum.IntEnum("Split", "TRAIN TEST")
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**200), 2**200)
    | st.floats()
    | st.text('a"\0é\udc80')
)
KEYS = st.sampled_from(["array", "int", "$float", "a'b", 3, None, (1, "x")])
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(KEYS, x), max_leaves=8
)


@given(VALUES)
def test_plain_values_come_back_with_and_without_a_template(tmp_path_factory, extra):
    stored = manifest.read(save(tmp_path_factory.mktemp("run"), extra=extra))
    assert repr(extras.read(stored)) == repr(extras.read(stored, extra)) == repr(extra)


def test_a_trainer_keeps_arrays_keys_and_a_generators_state(tmp_path):
    rng = np.random.default_rng(7)
    extra = {"epoch": 3, "mean": jnp.arange(3.0), "key": jax.random.key(5, impl="rbg"), "best": 0.1}
    (ours := trainer()).save(tmp_path, extra=extra | {"rng": rng.bit_generator.state})
    like = {"epoch": 0, "mean": jnp.zeros(3), "key": jax.random.key(0, impl="rbg"), "best": 0.0}
    plain, templated = ours.restore(tmp_path), ours.restore(tmp_path, extra=like)
    assert plain.pop("rng") == rng.bit_generator.state
    key = extra.pop("key")
    for restored in (plain, templated):
        assert restored.pop("key") == key and type(restored["epoch"]) is int
        assert_same_bits(restored, extra)
    assert ours.restore(ours.save(tmp_path)) is None


@pytest.mark.parametrize(
    "saved, like, want",
    [
        ({"seen": [1, 2, 3]}, {"seen": []}, {"seen": [1, 2, 3]}),
        ([1, 2, 3], [0], [1, 2, 3]),
        ({"best": 0.5, "name": "a"}, {"best": None, "new": None}, {"best": 0.5, "new": None}),
        ({"best": None}, {"best": 0.0}, {"best": None}),
        (np.array(0.5, jnp.bfloat16), 0.0, 0.5),
        (3, np.int64(0), np.array(3)),
        (np.ones(1, "f4"), jax.ShapeDtypeStruct((1,), "f4"), np.ones(1, "f4")),
        ({Split.TEST: Split.TEST}, {Split.TEST: Split.TRAIN}, {Split.TEST: Split.TEST}),
        (Stats(np.ones(1), 2), Stats(np.zeros(1), 0), Stats(np.ones(1), 2)),
        (Stats(np.ones(1), 2), None, {"mean": np.ones(1), "count": 2}),
        (collections.Counter("aab"), None, {"a": 2, "b": 1}),
    ],
)
def test_a_template_says_what_comes_back(saved, like, want, tmp_path):
    assert repr(extras.read(manifest.read(save(tmp_path, extra=saved)), like)) == repr(want)


@pytest.mark.parametrize(
    "like, message",
    [
        ({"mean": np.zeros(4)}, "extra['mean'] is float64(3,) there, but float64(4,) here"),
        ({"mean": np.zeros(3, "f4")}, "but float32(3,) here"),
        ({"best": 0}, "extra['best'] is float there, but int here"),
        ({"best": {"loss": 0.0}}, "it lacks extra['best']['loss']"),
    ],
)
def test_a_template_that_differs_is_refused_by_path(like, message, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        extras.read(manifest.read(save(tmp_path, extra={"mean": np.ones(3), "best": 0.5})), like)


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "value",
    [{1}, b"x", print, np.array(["a"]), np.array([None]), jax.ShapeDtypeStruct((), "f4"), LOOP],
)
def test_anything_else_is_refused_by_path_before_anything_is_written(value, tmp_path):
    with pytest.raises(TypeError, match=r"extra\['loader'\]\[1\]"):
        save(tmp_path / "run", extra={"loader": [0, value]})
    assert not names(tmp_path)


def test_weights_are_read_by_name_or_into_a_tree_that_trains(tmp_path):
    params = weights() | {"codes": np.arange(4).astype(jnp.int4), "key": jax.random.key(1)}
    ours = train(trainer(params=params | {"act": jnp.tanh}), batches(2))
    ours.save(tmp_path)
    by_name, want = read_params(tmp_path), ours.params
    assert by_name.keys() == {f"['{name}']" for name in params}
    assert_same_bits(jnp.asarray(by_name["['head']"]), want["head"])

    lazy = read_params(tmp_path, like=jax.eval_shape(lambda: params) | {"act": jnp.tanh})
    ours.save(tmp_path, keep=1)  # Prunes the one that `lazy` reads.
    got = trainer(jaxoffload.cpu_lion(0.1), params=lazy).params
    assert got.pop("key") == want.pop("key") and got.pop("act") is want.pop("act")
    assert_same_bits(got, want)

    with pytest.raises(CheckpointError, match=r"lacks params\['new'\]; params\['odd'\] has shape"):
        read_params(tmp_path, like={"new": np.ones(1), "odd": np.ones(6)})


def test_an_nnx_state_is_read_as_itself_or_as_a_pure_dict(tmp_path):
    state = nnx.State({"kernel": nnx.Param(np.arange(3, dtype=np.float32))})
    jaxoffload.Trainer(lambda s: 0.0, state, jaxoffload.cpu_adam()).save(tmp_path)
    for like in (state, nnx.to_pure_dict(state)):
        assert_same_bits(read_params(tmp_path, like), like)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    array = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", 60)
        path = save(tmp_path_factory.mktemp("run"), arrays={"params": array})
    return array, read_params(path)[""]


@given(index=numpy_st.basic_indices((4, 5, 6)))
def test_a_lazy_leaf_is_indexed_as_numpy_is(stack, index):
    array, lazy = stack
    assert_same_bits(lazy[index], array[index])


@pytest.mark.parametrize(
    "index, error", [(4, IndexError), ((0,) * 4, IndexError), ([0], TypeError), (True, TypeError)]
)
def test_other_indices_are_refused(stack, index, error):
    with pytest.raises(error, match="params"):
        stack[1][index]


def test_a_layer_is_read_and_checked_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 64)
    path = save(tmp_path, arrays={"params['w']": np.ones((3, 16), np.float32)})
    flip(path / "params.rank-0.safetensors", -1)
    lazy = read_params(tmp_path)["['w']"]
    assert (lazy.shape, lazy.dtype, lazy[:2].sum()) == ((3, 16), np.float32, 32)
    with pytest.raises(CheckpointError, match=r"params\['w'\] fails its checksum"):
        lazy[2]


def test_the_state_of_nnx_modules_comes_back(tmp_path):
    def modules(seed):
        return nnx.Sequential(
            nnx.BatchNorm(2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
        )

    used, fresh, x = modules(0), modules(1), np.float32([[1, 2], [4, 8]] * 4)
    used(x)
    trainer().save(tmp_path, extra={"state": nnx.state(used)})
    restored = trainer().restore(tmp_path, extra={"state": nnx.state(fresh)})["state"]
    assert jax.tree.structure(restored) == jax.tree.structure(nnx.state(used))
    nnx.update(fresh, restored)
    assert_same_bits(fresh.layers[0].mean[...], used.layers[0].mean[...])
    assert_same_bits(fresh(x), used(x))
