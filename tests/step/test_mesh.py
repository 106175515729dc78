"""The Trainer on four CPU devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import P

import jaxoffload
import problems
from jaxoffload.engine import cores
from jaxoffload.engine.cores import Team
from jaxoffload.state.arrays import HostArray
from jaxoffload.state.partition import Partition
from problems import batches, state_of, train
from support import assert_close, assert_same_bits

SCHEDULE = optax.linear_schedule(0.02, 0.005, 10)
REPLICATED = dict.fromkeys(problems.SHAPES, P())
PARTITIONS = {
    "4x1": ((4, 1), None),
    "4x1, fully sharded": ((4, 1), REPLICATED | {"layers": P(None, "data"), "head": P("data")}),
    "2x2": ((2, 2), REPLICATED | {"layers": P(None, None, "model"), "head": P(("model", "data"))}),
}


def mesh_of(shape):
    return jax.make_mesh(shape, ("data", "model"), devices=jax.devices("cpu"))


def on(partition):
    shape, specs = PARTITIONS[partition]
    return {"mesh": mesh_of(shape), "param_specs": specs}


@pytest.mark.parametrize(
    "partition, route",
    [
        ("4x1", {"stream_params": True}),
        ("4x1, fully sharded", {"transfer": "callback"}),
        ("4x1, fully sharded", {"stream_params": True}),
        ("2x2", {"transfer": "callback"}),
        ("2x2", {}),
    ],
    ids=str,
)
def test_a_mesh_trains_like_one_device(partition, route):
    delay = jaxoffload.Delay(warmup=1, lookahead=False)
    options, data = {"clip_norm": 0.5, "accumulate": 2, "delay": delay}, batches(12, poisoned=[6])
    trainer = train(problems.trainer(**on(partition), **route, **options), data)
    assert_close(state_of(trainer), problems.optax_loop(optax.adamw(SCHEDULE), data, **options))
    assert trainer.skipped_updates == 1
    want = jax.jit(problems.loss)(trainer.params, data[0])
    assert_close(trainer.evaluate(problems.loss, data[0]), want)


def test_an_optimizer_that_needs_whole_leaves():
    trainer = train(problems.trainer(optax.lamb(0.02), **on("2x2")), batches(4))
    assert_close(state_of(trainer), problems.optax_loop(optax.lamb(0.02), batches(4)))


def test_loss_scaling_decides_once_for_all_shards():
    # With a large eps, a gradient near zero does not take a full step in its rounding's direction.
    overflowing = lambda params, batch: 16 * problems.loss(params, batch)
    optimizer = jaxoffload.cpu_adam(0.02, eps=16 * 0.1)
    trainer = problems.trainer(optimizer, overflowing, compute_dtype="float16", **on("2x2"))
    results = [trainer.step(batch) for batch in batches(12)]
    taken = [batch for batch, r in zip(batches(12), results, strict=True) if not r.skipped]
    assert 0 < len(taken) < 12 and results[-1].loss_scale < results[0].loss_scale
    assert_close(trainer.params, problems.optax_loop(optax.adam(0.02, eps=0.1), taken)[0], 1e-3)


def test_stochastic_rounding_does_not_depend_on_the_shards():
    loss = lambda params: sum(jnp.sum(leaf**2) for leaf in params.values())

    def run(**options):
        trainer = problems.trainer(loss_fn=loss, state_dtype="bfloat16", **options)
        for _ in range(4):
            trainer.step()
        return state_of(trainer)

    with jax.default_device(jax.devices("cpu")[0]):
        alone = run()
    for partition in PARTITIONS:
        assert_same_bits(run(**on(partition)), alone)


@given(
    st.lists(st.integers(0, 9), max_size=3).map(tuple),
    st.sampled_from([(4, 1), (2, 2), (1, 4)]),
    st.booleans(),
)
def test_each_element_is_on_the_host_exactly_once(shape, mesh_shape, is_split):
    is_split &= bool(shape) and shape[-1] % mesh_shape[1] == 0
    spec = P(*[None] * (len(shape) - 1), "model") if is_split else P()
    array = HostArray.zeros(Partition(shape, mesh_of(mesh_shape), spec), np.float32)
    size = int(np.prod(shape))
    array.assign(values := np.arange(1, size + 1, dtype=np.float32).reshape(shape))
    held = np.concatenate([piece.ravel() for piece in array.pieces])
    assert sorted(held[held > 0]) == list(values.ravel()) and held.size < size + 4
    assert np.array_equal(array.assemble(), values)


def test_a_checkpoint_restores_on_any_other_mesh(tmp_path):
    options, data = {"accumulate": 2, "delay": jaxoffload.Delay(warmup=0)}, batches(13)
    whole = train(problems.trainer(**options), data)
    train(problems.trainer(**options), data[:3]).save(tmp_path)
    for placement in [*map(on, PARTITIONS), {}]:
        trainer = problems.trainer(params=problems.weights(1), **placement, **options)
        trainer.restore(tmp_path)
        train(trainer, data[trainer.steps :][:3]).save(tmp_path)
    assert_close(state_of(trainer), state_of(whole))


def shardings_seen(params, *args, **options):
    """How the device program gets the weights and the arguments."""
    loss = lambda params: sum(map(jnp.sum, jax.tree.leaves(params)))
    trainer = problems.trainer(loss_fn=loss, params=params, mesh=mesh_of((2, 2)), **options)
    seen = trainer.evaluate(lambda *values: jax.tree.leaves(values), *args)
    return [x.sharding.shard_shape(x.shape) for x in seen]


def test_flax_metadata_and_placement_say_how_weights_are_split():
    ones, mesh = np.ones((4, 8), np.float32), mesh_of((2, 2))
    with jax.set_mesh(mesh):
        variable = nnx.Param(jnp.ones((4, 8)), out_sharding=("model", None))
    params = [
        nn.Partitioned(ones, (None, "model")),
        nn.LogicallyPartitioned(
            ones, ("embed", "mlp"), rules=[("embed", "data"), ("mlp", "model")]
        ),
        variable,
        jax.device_put(ones, jax.NamedSharding(mesh, P(None, "data"))),
        ones,
    ]
    assert shardings_seen(params) == [(4, 4), (2, 4), (2, 8), (4, 4), (4, 8)]


def test_arguments_keep_their_sharding_or_are_split_by_rows():
    placed = jax.device_put(np.ones((4, 8)), jax.NamedSharding(mesh_of((2, 2)), P(None, "model")))
    seen = shardings_seen([np.ones(3)], np.ones((4, 8)), np.ones((3, 8)), jnp.ones(6), placed)
    assert seen[1:] == [(2, 8), (3, 8), (3,), (4, 4)]


@pytest.mark.parametrize(
    "specs, message",
    [
        (REPLICATED | {"head": P("tensor")}, r"params\['head'\] has .* does not fit axes"),
        (REPLICATED | {"odd": P(None, "data")}, r"params\['odd'\] has shape \(5,\), too few"),
        ({"head": P()}, "param_specs does not match"),
    ],
)
def test_a_bad_spec_is_named(specs, message):
    with pytest.raises(ValueError, match=message):
        problems.trainer(mesh=mesh_of((2, 2)), param_specs=specs)


def test_a_spec_that_does_not_divide_warns_and_trains():
    with pytest.warns(UserWarning, match=r"does not divide params\['odd'\]"):
        trainer = problems.trainer(
            mesh=mesh_of((4, 1)), param_specs=REPLICATED | {"odd": P("data")}
        )
    want = problems.optax_loop(optax.adamw(SCHEDULE), batches(2))
    assert_close(state_of(train(trainer, batches(2))), want)


SOCKETS = [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    "nodes, devices, quota, teams",
    [
        (SOCKETS[:1], [[None], [None]], None, [[Team([0], [0, 1])], [Team([0], [2, 3])]]),
        (SOCKETS[:1], [[None], [None]], 2, [[Team([0], [0])], [Team([0], [2])]]),
        ([[5]], [[None], [None]], None, [[Team([0], [5])], [Team([0], [5])]]),
        (SOCKETS, [[None] * 4], None, [[Team([0, 1], SOCKETS[0]), Team([2, 3], SOCKETS[1])]]),
        (SOCKETS, [[1], [0]], None, [[Team([0], SOCKETS[1])], [Team([0], SOCKETS[0])]]),
    ],
    ids=["shared", "quota", "one core", "two sockets", "the devices' own sockets"],
)
def test_cores_are_divided(nodes, devices, quota, teams):
    assert cores.divide(nodes, devices, quota) == teams
