"""The drop-ins beyond everyday scripts: nested transformations, placement and aliasing."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffload
from jaxoffload.ffi import calls, lowering
from support import assert_close, assert_same_bits

X = np.linspace(-1, 2, 24, dtype=np.float32).reshape(8, 3)


def moments(state):
    return jax.tree.leaves([optax.tree.get(state, name) for name in ("mu", "nu")])


def memory_kinds(state):
    return {getattr(leaf, "sharding", leaf).memory_kind for leaf in moments(state)}


def mesh(axis_type=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


def two_steps(adam):
    def run(x):
        optimizer = adam(0.1, b1=0.5 + 0.1 * jnp.tanh(x.sum()), b2=0.9, eps_root=1e-2)
        state = optimizer.init(x)
        for _ in range(2):
            update, state = optimizer.update(jnp.sin(2 * x) + x, state)
            x += update
        return x

    return run


NESTINGS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f, 1, 1)(jnp.stack([x, x / 2], 1)).mean(1),
    "grad": lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum()),
    "jvp": lambda f: lambda x: sum(jax.jvp(f, (x,), (jnp.cos(x),))),
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() > 0, f, jnp.cos, x),
}


@settings(max_examples=10)
@given(st.lists(st.sampled_from(sorted(NESTINGS)), min_size=1, max_size=3))
def test_any_nesting_of_transformations(pinned, names):
    def nested(adam):
        f = two_steps(adam)
        for name in names:
            f = NESTINGS[name](f)
        return jax.jit(f)(X)

    assert_close(nested(jaxoffload.cpu_adam), nested(optax.adam), 1e-4)


def test_vmap_over_gradients_alone(placement):
    def script(optimizer):
        return jax.vmap(optimizer.update, (1, None))(X, optimizer.init(X[:, 0]))

    assert_close(script(jaxoffload.cpu_adam(0.1)), script(optax.adam(0.1)))


def test_with_jit_disabled(placement):
    with jax.disable_jit():
        assert_close(two_steps(jaxoffload.cpu_adam)(X), two_steps(optax.adam)(X))


@pytest.mark.parametrize("params", ["float32", "bfloat16"])
@pytest.mark.parametrize("grads", ["float32", "bfloat16"])
@pytest.mark.parametrize("mu_dtype", [None, "float32", "bfloat16"])
def test_mixed_dtypes_follow_optax(pinned, params, grads, mu_dtype):
    def script(scale):
        optimizer = scale(b1=0.5, b2=0.75, mu_dtype=mu_dtype)
        return optimizer.update(jnp.asarray(X, grads), optimizer.init(jnp.asarray(X, params)))

    assert_close(script(jaxoffload.scale_by_cpu_adam), script(optax.scale_by_adam), 2**-7)


def test_none_and_python_scalars(placement):
    def script(optimizer):
        return optimizer.update({"a": None, "b": 2.0}, optimizer.init({"a": None, "b": 1.0}))

    assert_close(script(jaxoffload.scale_by_cpu_adam()), script(optax.scale_by_adam()))


def test_wrong_shape_names_the_leaf():
    optimizer = jaxoffload.cpu_adam()
    with pytest.raises(ValueError, match=r"\['w'\] has shape \(3, 8\)"):
        optimizer.update({"w": X.T}, optimizer.init({"w": X}))


def test_explicit_sharding(placement):
    def script(optimizer):
        with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
            x = jax.device_put(X, jax.P("a"))
            update, state = jax.jit(optimizer.update)(x, optimizer.init(x))
        assert all(leaf.sharding.spec[0] == "a" for leaf in [update, *moments(state)])
        return update, state

    assert_close(script(jaxoffload.cpu_adam(0.1)), script(optax.adam(0.1)))


def test_shard_map_with_a_state_made_inside(placement):
    def script(optimizer):
        update = lambda x: optimizer.update(x, optimizer.init(jnp.zeros(x.shape)))[0]
        spec = jax.P(("a", "b"))
        return jax.jit(jax.shard_map(update, mesh=mesh(), in_specs=spec, out_specs=spec))(X)

    assert_close(script(jaxoffload.cpu_adam(0.1)), script(optax.adam(0.1)))


@pytest.mark.parametrize("donate", [True, False])
def test_moments_are_updated_in_place_only_when_donated(placement, donate):
    optimizer, grads = jaxoffload.cpu_adam(), jnp.ones(4096)
    step = jax.jit(lambda s, grads: optimizer.update(grads, s)[1], donate_argnums=[0] * donate)
    state = step(optimizer.init(grads), grads)
    compiled = step.lower(state, grads).compile()
    if lowering.obstacle("cpu" if jax.default_backend() == "cpu" else "cuda") is None:
        lines = compiled.as_text().splitlines()
        (call,) = (line for line in lines if f'custom_call_target="{calls.TARGET}' in line)
        assert re.findall(r"\{\d\}: \((\d), \{\}\)", call) == ["2", "3"]  # The aliased operands.
    before = [np.array(jnp.copy(m)) for m in moments(state)]
    addresses = [m.unsafe_buffer_pointer() for m in moments(state)]
    stepped = moments(step(state, grads))
    after = [m.unsafe_buffer_pointer() for m in stepped]
    assert_close(stepped, [np.full(4096, 1 - b**2, np.float32) for b in (0.9, 0.999)])
    if donate:
        assert after == addresses
        # On a GPU the unused direction takes a buffer.
        spare = grads.nbytes * (jax.default_backend() != "cpu")
        assert compiled.memory_analysis().temp_size_in_bytes < grads.nbytes + spare
    else:
        assert not set(after) & set(addresses)
        assert_same_bits(moments(state), before)


@pytest.mark.parametrize("donated", [(1,), (0, 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_donated_moments_are_never_paired_with_weights(pinned, donated, order):
    def step(params, state):
        updates, state = optimizer.update(params, state)
        return (params + updates, state)[::order]

    optimizer, params = jaxoffload.cpu_adam(), jnp.ones(4096)
    state = optimizer.init(params)
    want = jax.device_get(jax.jit(step)(params, state))
    addresses = [m.unsafe_buffer_pointer() for m in moments(state)]
    got = jax.jit(step, donate_argnums=donated)(params, state)
    assert [m.unsafe_buffer_pointer() for m in moments(got[::order][1])] == addresses
    assert_same_bits(got, want)


def test_moments_stay_where_init_put_them(placement):
    want = {"pinned_host" if placement == "pinned" or jax.default_backend() != "cpu" else "device"}
    optimizer = jaxoffload.cpu_adamw()
    with warnings.catch_warnings(action="error", category=UserWarning):
        for state in (optimizer.init(X), jax.jit(optimizer.init)(X)):
            update, after = jax.jit(optimizer.update)(X, state, X)
            assert memory_kinds(state) == memory_kinds(after) == want
            assert update.sharding.memory_kind == "device"


@pytest.fixture
def pinned(monkeypatch):
    monkeypatch.setenv("JAXOFFLOAD_PINNED", "1")


def test_restored_moments_warn_once_until_moved_back(pinned):
    optimizer = jaxoffload.cpu_adam()
    state = optimizer.update(X, optimizer.init(X))[1]
    restored = serialization.from_bytes(state, serialization.to_bytes(state))
    with pytest.warns(UserWarning, match="to_host") as caught:
        results = [optimizer.update(X, restored) for _ in range(2)]
    assert len(caught) == 1 and memory_kinds(results[0][1]) == {"device"}

    moved = jaxoffload.to_host({"anything": restored})["anything"]
    assert memory_kinds(moved) == {"pinned_host"} and moved[0].count is restored[0].count
    assert_close(optimizer.update(X, moved), results[0])
    as_dict = jaxoffload.to_host(serialization.to_state_dict(restored))
    assert as_dict["0"]["mu"].sharding.memory_kind == "pinned_host"


def test_to_host_mends_the_type_of_what_orbax_restores(pinned, tmp_path):
    optimizer = jaxoffload.cpu_adam()
    _, state = optimizer.update(X, optimizer.init(X))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = jaxoffload.to_host(checkpointer.restore(tmp_path / "state", state))
    assert {jax.typeof(m).memory_space for m in moments(restored)} == {jax.memory.Space.Host}
    assert_same_bits(restored, state)


def test_to_host_on_abstract_trees_and_shardings(pinned):
    abstract = jax.eval_shape(optax.adam(0.1).init, X)
    assert memory_kinds(jaxoffload.to_host(abstract)) == {"pinned_host"}
    split = lambda x: jax.NamedSharding(mesh(), jax.P("a") if x.ndim else jax.P())
    shardings = jaxoffload.to_host(jax.tree.map(split, abstract))
    assert shardings[0].count.memory_kind == "device"
    state = jax.jit(jaxoffload.cpu_adam().init, out_shardings=shardings)(X)
    assert memory_kinds(state) == {"pinned_host"} and state[0].mu.sharding.spec[0] == "a"


def test_a_platform_without_a_handler_says_so(pinned):
    optimizer = jaxoffload.cpu_adam()
    traced = jax.jit(optimizer.update).trace(X, optimizer.init(X))
    with pytest.warns(UserWarning, match="plain JAX"):
        text = traced.lower(lowering_platforms=("rocm",)).as_text()
    assert "@jaxoffload" not in text and "pinned_host" in text
