"""A frequent token gets its whole gradient, however the table is looked into."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffload
from jaxoffload._compat import jaxprs
from jaxoffload.device import lookups

WIDTH = 2
FEW_ROWS, MANY_ROWS = 8, 5000  # Fewer than there are tokens, and more.
TOKENS = np.random.default_rng(0).choice([3, 0, 7, -2], (64, 64), p=[0.9, 0.05, 0.04, 0.01])


def index(table, tokens):
    return table[tokens]


def with_nnx(table, tokens):
    embed = nnx.Embed(*table.shape, dtype=table.dtype, rngs=nnx.Rngs(0))
    embed.embedding = nnx.Param(table)
    return embed(tokens)


def with_custom_vjp(table, tokens):
    lookup = jax.custom_vjp(index)
    backward = lambda tokens, grad: (jnp.zeros(table.shape, grad.dtype).at[tokens].add(grad), None)
    lookup.defvjp(lambda table, tokens: (table[tokens], tokens), backward)
    return lookup(table, tokens)


def scanned(lookup, *shape):
    return lambda table, tokens: jax.lax.map(lambda t: lookup(table, t), tokens.reshape(shape))


take = lambda table, tokens: jnp.take(table, tokens, axis=0)
LOOKUPS = {
    "index": index,
    "take": take,
    "columns": lambda table, tokens: jnp.moveaxis(table.T[:, tokens], 0, -1),
    "linen": lambda table, t: nn.Embed(*table.shape).apply({"params": {"embedding": table}}, t),
    "nnx": with_nnx,
    "remat of jit": jax.checkpoint(jax.jit(index)),
    "cond": lambda table, t: jax.lax.cond(t.max() > 0, index, lambda *a: -index(*a), table, t),
    "custom_vjp": with_custom_vjp,
    "vmap over tokens": jax.vmap(index, (None, 0)),
    "vmap over both": lambda table, t: jax.vmap(index)(jnp.stack([table] * 2), t.reshape(2, -1)),
    "scan": scanned(take, -1, 2),
    "scan of remat": scanned(jax.checkpoint(take), -1, 2),
    "scan of cond": scanned(lambda *a: jax.lax.cond(a[1][0] > 0, index, take, *a), -1, 2),
    "scan of scan": scanned(scanned(index, -1, 2), -1, 4),
    "scan of single tokens": scanned(index, -1),
}


def check(lookup, rows, dtype="bfloat16", is_tied=False, **options):
    def loss(table, tokens):
        total = (lookup(table, tokens).astype(jnp.float32) * np.float32([1, -3])).sum()
        return (total + is_tied * 64 * table.astype(jnp.float32).sum()) / 2**14

    want = (np.bincount(TOKENS.ravel() % rows, minlength=rows)[:, None] * [1, -3]) + is_tied * 64
    optimizer = jaxoffload.cpu_adam(0.0, b1=0.0)  # Its first moment is the gradient.
    table = np.ones((rows, WIDTH), np.float32)
    with jaxoffload.Trainer(loss, table, optimizer, compute_dtype=dtype, **options) as trainer:
        assert not trainer.step(TOKENS).skipped
        got = optax.tree.get(trainer.opt_state, "mu")
    np.testing.assert_allclose(got * 2**14, want, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", LOOKUPS)
def test_every_kind_of_lookup(name):
    check(LOOKUPS[name], MANY_ROWS)


@pytest.mark.parametrize(
    "name, rows, options",
    [
        ("take", FEW_ROWS, {"dtype": "float16", "is_tied": True}),
        ("take", MANY_ROWS, {"dtype": "float16", "transfer": "callback"}),
        ("take", MANY_ROWS, {"is_tied": True, "stream_params": True}),
        ("scan", FEW_ROWS, {"is_tied": True, "stream_params": True}),
    ],
    ids=str,
)
def test_every_kind_of_trainer(name, rows, options):
    check(LOOKUPS[name], rows, **options)


@pytest.mark.parametrize("rows", [FEW_ROWS, MANY_ROWS])
@pytest.mark.parametrize("spec", [jax.P("model"), jax.P(None, "model")], ids=str)
def test_on_a_mesh(rows, spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    check(take, rows, mesh=mesh, param_specs=spec)


@pytest.mark.parametrize("name", ["take", "scan"])
def test_inside_shard_map(name):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    check(lambda *a: jax.shard_map(LOOKUPS[name], **specs)(*a), MANY_ROWS, mesh=mesh)


def test_a_table_in_each_layer_still_leaves_early():
    def loss(tables, tokens):
        return jax.lax.map(lambda table: table[tokens].astype(jnp.float32).mean(), tables).sum()

    tables, optimizer = np.ones((3, 8, 1), np.float32), jaxoffload.cpu_adam()
    with jaxoffload.Trainer(loss, tables, optimizer, stream_params=True) as trainer:
        assert trainer.step(np.zeros(4096, np.int32)).grad_norm == pytest.approx(3**0.5)
        assert not trainer._pipeline.program.late


@given(
    st.sampled_from([3, 40]),
    st.integers(0, 2),
    st.sampled_from(["clip", "drop", "promise_in_bounds"]),
    st.lists(st.integers(-45, 45) | st.integers(-2, 2), min_size=12, max_size=12),
)
@settings(max_examples=10)
@pytest.mark.slow
def test_a_scatter_add_is_the_float32_one_rounded_once(rows, axis, mode, indices):
    add = lambda table, at, updates: table.at[(slice(None),) * axis + (at,)].add(updates, mode=mode)
    rng, at = np.random.default_rng(0), np.reshape(indices, (3, 4))
    table = rng.integers(-200, 200, np.insert([2, 5], axis, rows)).astype(jnp.bfloat16)
    updates = rng.integers(-200, 200, np.insert([2, 5], axis, at.shape)).astype(jnp.bfloat16)
    widened = lookups.sum_in_float32(jax.make_jaxpr(add)(table, at, updates))
    (got,) = jax.jit(jax.extend.core.jaxpr_as_fun(widened))(table, at, updates)
    want = jax.jit(add)(table.astype(np.float32), at, updates.astype(np.float32))
    np.testing.assert_array_equal(got, np.asarray(want).astype(jnp.bfloat16))


def test_sums_of_one_term_are_left_alone():
    """A float32 copy of the logits, or of all the layers, would be large and gain nothing."""

    def loss(stack, x):
        logits = jax.lax.fori_loop(0, len(stack), lambda i, x: x @ stack[i], x)
        return jnp.take_along_axis(logits, jnp.zeros((5, 1), int), axis=1).sum()

    shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(3, 4, 4), (5, 4)])
    jaxpr = jax.make_jaxpr(jax.grad(loss))(*shapes)
    assert "scatter-add" in {eqn.primitive.name for eqn in jaxprs.equations(jaxpr)}
    assert lookups.sum_in_float32(jaxpr) is jaxpr


@pytest.mark.compiler
@pytest.mark.slow
def test_a_large_table_is_never_whole_in_float32():
    table = jax.ShapeDtypeStruct((128_256, 4096), jnp.float32)
    tokens = jax.ShapeDtypeStruct((2, 4096), jnp.int32)
    loss = lambda table, tokens: jnp.tanh(table[tokens]).astype(jnp.float32).mean()
    result = jaxoffload.plan(loss, table, jaxoffload.cpu_adam(), tokens, quiet=True)
    assert result.device_bytes <= 2 * 2 * table.size + 6 * tokens.size * 4096
