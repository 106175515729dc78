"""Drop-in acceptance: jaxoffload.cpu_adam / cpu_adamw against optax.adam / adamw.

Each scenario is a small training script that takes the optimizer library as its
only argument. It runs once with optax and once with jaxoffload; the parameters
must agree, and must have moved.
"""

import functools
import inspect
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import jax_utils, nnx, serialization
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxoffload
from support import quick_compiles

REFERENCE = SimpleNamespace(adam=optax.adam, adamw=optax.adamw)
CANDIDATE = SimpleNamespace(adam=jaxoffload.cpu_adam, adamw=jaxoffload.cpu_adamw)

LR, DECAY, STEPS = 0.02, 0.3, 6  # DECAY is large so that a wrong mask shows.
FP32 = 2e-6  # Room for fused multiply-adds and another pow(), not for other maths.

# Adam ignores the scale of a steady gradient, so the batches differ in scale too.
_rng = np.random.default_rng(0)
XS = _rng.normal(size=(STEPS, 8, 8)).astype("float32")
YS = (_rng.normal(size=(STEPS, 8)) * [[1], [5], [0.3], [3], [1], [8]]).astype("float32")
BATCHES = list(zip(XS, YS, strict=False))


@pytest.fixture(autouse=True)
def _exact_matmuls_and_quick_compiles():
    with quick_compiles(), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def _as_on_a_gpu(request, monkeypatch):
    """The CPU backend's own placement only leaves moves out, so most scenarios skip it."""
    if "placement" not in request.fixturenames:
        monkeypatch.setenv("JAXOFFLOAD_PINNED", "1")


def draw(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).uniform(-0.5, 0.5, shape), "float32")


def weights(seed=0):
    shapes = {"w": (8, 4), "b": (4,), "head": (4,)}
    return {k: jnp.array(draw(s, (seed, i))) for i, (k, s) in enumerate(shapes.items())}


def loss(params, batch):
    x, y = batch
    return jnp.mean((jnp.tanh(x @ params["w"] + params["b"]) @ params["head"] - y) ** 2)


grad = jax.jit(jax.grad(loss))


def wobble(params, batch):
    """A batch-dependent stand-in gradient for a tree of any shapes and dtypes."""
    return jax.tree.map(lambda p: jnp.cos(3 * p + batch[1][0].astype(p.dtype)) + p, params)


def apply(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def stepper(tx, grad_fn=grad):
    return lambda params, state, batch: apply(tx, params, state, grad_fn(params, batch))


def loop(step, params, state, batches=BATCHES):
    for batch in batches:
        params, state = jax.block_until_ready(step(params, state, batch))
    return params, state


def fit(tx, params=None, grad_fn=grad, batches=BATCHES):
    params = weights() if params is None else params
    return loop(jax.jit(stepper(tx, grad_fn)), params, tx.init(params), batches)[0]


def close(got, want, tol=FP32):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, g), w in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=False):
        g, w, where = np.asarray(g), np.asarray(w), jax.tree_util.keystr(path)
        assert (g.shape, g.dtype) == (w.shape, w.dtype), where
        g, w = g.astype(complex), w.astype(complex)
        assert np.isfinite(w).all(), where
        scale = min(np.abs(w).max(initial=0), 1)  # Or a small leaf would always pass.
        np.testing.assert_allclose(g, w, rtol=tol, atol=tol * scale, err_msg=where)


def same(script, start=None, tol=FP32, frozen=()):
    """Runs `script` with both libraries; it returns parameters or a list of them."""
    want = jax.device_get(script(REFERENCE))
    got = jax.device_get(script(CANDIDATE))
    close(got, want, tol)
    start = jax.tree.leaves_with_path(weights() if start is None else start)
    for end in got if isinstance(got, list) else [got]:
        for (path, a), b in zip(start, jax.tree.leaves(end), strict=True):
            gap = np.abs(np.asarray(a).astype(complex) - np.asarray(b).astype(complex))
            if getattr(path[0], "key", None) in frozen:
                assert not gap.any(), f"{path} should be frozen"
            elif gap.size:
                assert gap.max() > max(1e-3, 4 * tol), f"{path} did not move"


def schedule():
    return optax.warmup_cosine_decay_schedule(0.0, 2 * LR, 2, STEPS + 1)


def full_recipe(lib):
    mask = {"w": True, "b": False, "head": True}
    return lib.adamw(schedule(), b2=0.95, weight_decay=DECAY, mask=mask)


def data_mesh():
    return Mesh(np.array(jax.devices("cpu")[:4]), ("data",))


def stack(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


# ---- Everyday scripts ----


def test_signatures_and_defaults():
    """Argument names, order and defaults are optax's, and train the same when left alone."""

    def describe(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]

    for name in ("adam", "adamw"):
        ours, theirs = describe(getattr(CANDIDATE, name)), describe(getattr(optax, name))
        assert [p[:2] for p in ours[: len(theirs)]] == [p[:2] for p in theirs]
        assert ours[1 : len(theirs)] == theirs[1:]  # learning_rate may gain a default.
    assert isinstance(CANDIDATE.adam(LR), optax.GradientTransformationExtraArgs)
    same(lambda lib: [fit(lib.adam(LR)), fit(lib.adamw(LR))])


def test_eager_update_without_params(placement):
    """A tutorial loop: no jit, and update() is not given the parameters."""

    def script(lib):
        tx, params = lib.adam(learning_rate=LR), weights()
        state = tx.init(params)
        for batch in BATCHES:
            updates, state = tx.update(grad(params, batch), state)
            params = optax.apply_updates(params, updates)
        return params

    same(script)


def test_jit_with_donation(placement):
    """Parameters and state are donated to a jitted step that is traced only once."""

    def script(lib):
        tx, params, traces = lib.adamw(LR, weight_decay=DECAY), weights(), []

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state, batch):
            traces.append(1)
            return stepper(tx)(params, state, batch)

        params, _ = loop(step, params, tx.init(params))
        assert len(traces) == 1
        return params

    same(script)


def test_linen_train_state():
    """A linen model trained through TrainState.apply_gradients."""
    model = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(1)])
    start = jax.jit(model.init)(jax.random.key(0), XS[0])["params"]

    @jax.jit
    def step(state, x, y):
        mse = lambda p: jnp.mean((state.apply_fn({"params": p}, x)[:, 0] - y) ** 2)
        return state.apply_gradients(grads=jax.grad(mse)(state.params))

    def script(lib):
        state = TrainState.create(apply_fn=model.apply, params=start, tx=lib.adam(LR))
        for x, y in BATCHES:
            state = step(state, x, y)
        return state.params

    same(script, start)


def test_nnx_optimizer():
    """nnx.Optimizer updates a model in place under nnx.jit."""

    class Net(nnx.Module):
        def __init__(self):
            for name, value in weights().items():
                setattr(self, name, nnx.Param(value))

    values = lambda model: nnx.to_pure_dict(nnx.state(model, nnx.Param))

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda m: loss(values(m), batch))(model))

    def script(lib):
        model = Net()
        optimizer = nnx.Optimizer(model, lib.adamw(LR, 0.8), wrt=nnx.Param)
        for batch in BATCHES:
            step(model, optimizer, batch)
        return values(model)

    same(script)


def test_traced_learning_rate():
    """The optimizer is rebuilt inside the step from a traced learning rate."""

    def script(lib):
        step = jax.jit(lambda p, s, item: stepper(lib.adam(item[0]))(p, s, item[1]))
        items = [(LR / (i + 1), batch) for i, batch in enumerate(BATCHES)]
        return loop(step, weights(), lib.adam(0.0).init(weights()), items)[0]

    same(script)


def test_inject_hyperparams():
    """The learning rate is overwritten in state.hyperparams between steps."""

    def script(lib):
        tx = optax.inject_hyperparams(lib.adamw)(learning_rate=LR, weight_decay=DECAY)
        step = jax.jit(stepper(tx))
        params, state = loop(step, weights(), tx.init(weights()), BATCHES[:3])
        state.hyperparams["learning_rate"] = state.hyperparams["learning_rate"] / 4
        return loop(step, params, state, BATCHES[3:])[0]

    same(script)


@pytest.mark.parametrize(
    "mask",
    [{"w": True, "b": False, "head": False}, lambda t: jax.tree.map(lambda p: p.ndim > 1, t)],
    ids=["tree", "callable"],
)
def test_weight_decay_mask(mask):
    """Only the leaves that the mask selects are decayed."""
    same(lambda lib: fit(lib.adamw(LR, weight_decay=DECAY, mask=mask)))


def test_nesterov_and_eps_root():
    """Positional b1, b2, eps and eps_root, and nesterov=True, all take effect."""
    args = (LR, 0.7, 0.9, 1e-2, 1e-3)
    same(lambda lib: [fit(lib.adam(*args, nesterov=True)), fit(lib.adamw(*args, nesterov=True))])


def test_mu_dtype():
    """mu_dtype stores the first moment in bfloat16 and leaves the rest in float32."""

    def script(lib, b1=0.5):
        tx = lib.adamw(LR, b1=b1, mu_dtype="bfloat16")
        params, state = loop(jax.jit(stepper(tx)), weights(), tx.init(weights()))
        assert optax.tree_utils.tree_get(state, "mu")["w"].dtype == jnp.bfloat16
        assert optax.tree_utils.tree_get(state, "nu")["w"].dtype == jnp.float32
        return params

    same(script)
    # Optax multiplies by b1 in bfloat16, which is exact only for a power of two. Otherwise the
    # two differ by a part of the distance moved, whatever the size of the weight.
    got, want = (jax.tree.leaves(script(lib, b1=0.9)) for lib in (CANDIDATE, REFERENCE))
    for g, w in zip(got, want, strict=True):
        np.testing.assert_allclose(g, w, rtol=5e-4, atol=5e-4)


# ---- Inside optax's wrappers ----


def test_chain():
    """Gradients are clipped before Adam, and its updates are smoothed after it."""
    clip, smooth = optax.clip_by_global_norm(0.5), optax.ema(0.5)
    same(lambda lib: fit(optax.chain(clip, lib.adamw(LR, weight_decay=DECAY), smooth)))


def test_multi_steps():
    """With gradient accumulation the moments advance only on every second call."""
    same(lambda lib: fit(optax.MultiSteps(lib.adam(LR), every_k_schedule=2)))


def test_apply_if_finite():
    """A batch full of NaN is skipped and leaves no trace in the moments."""
    batches = [*BATCHES[:2], (XS[0], YS[0] * np.nan), *BATCHES[2:]]
    same(lambda lib: fit(optax.apply_if_finite(lib.adam(LR), 3), batches=batches))


def test_masked():
    """optax.masked gives Adam some of the leaves and SGD the others."""

    def script(lib):
        adam = optax.masked(lib.adam(LR), {"w": True, "b": False, "head": True})
        sgd = optax.masked(optax.sgd(LR), {"w": False, "b": True, "head": False})
        return fit(optax.chain(adam, sgd))

    same(script)


def test_partition_with_frozen_leaves():
    """Two Adam groups with their own settings train beside a frozen group."""

    def script(lib):
        groups = {"slow": lib.adamw(LR, weight_decay=DECAY), "fast": lib.adam(3 * LR)}
        labels = {"w": "slow", "head": "fast", "b": "frozen"}
        return fit(optax.multi_transform({**groups, "frozen": optax.set_to_zero()}, labels))

    same(script, frozen=["b"])


def test_dynamic_scale():
    """Loss scaling undoes an overflowed step with jnp.where over the whole state."""

    def script(lib):
        tx = lib.adamw(LR)

        @jax.jit
        def step(params, carry, batch):
            state, scaler = carry
            scaler, finite, _, grads = scaler.value_and_grad(loss)(params, batch)
            keep = functools.partial(jnp.where, finite)
            params, state = jax.tree.map(keep, apply(tx, params, state, grads), (params, state))
            return params, (state, scaler)

        batches = [*BATCHES[:2], (XS[0], YS[0] * 1e36), *BATCHES[2:]]
        scaler = DynamicScale(scale=np.float32(2**16), fin_steps=np.int32(0))
        params, (_, scaler) = loop(step, weights(), (tx.init(weights()), scaler), batches)
        assert scaler.scale == 2**15
        return params

    same(script)


# ---- Under JAX's transformations ----


def test_abstract_and_jitted_init():
    """eval_shape(tx.init) predicts what jit(tx.init) builds, and that state trains."""

    def script(lib):
        tx = full_recipe(lib)
        abstract, state = jax.eval_shape(tx.init, weights()), jax.jit(tx.init)(weights())
        describe = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)
        assert describe(abstract) == describe(state)
        return loop(jax.jit(stepper(tx)), weights(), state)[0]

    same(script)


@pytest.mark.parametrize("kind", ["scan", "fori_loop"])
def test_compiled_loop(kind):
    """init and all the steps live in one compiled function, which is called twice."""

    def script(lib):
        tx = lib.adam(LR)

        @jax.jit
        def train(params, xs, ys):
            body = lambda i, carry: stepper(tx)(*carry, (xs[i], ys[i]))
            carry = (params, tx.init(params))
            if kind == "fori_loop":
                return jax.lax.fori_loop(0, STEPS, body, carry)[0]
            return jax.lax.scan(lambda c, i: (body(i, c), None), carry, jnp.arange(STEPS))[0][0]

        return [train(weights(), XS, YS), train(weights(), XS, -YS)]

    same(script)


def test_cond():
    """lax.cond learns on some steps and passes the state through on the others."""

    def script(lib):
        tx = lib.adam(LR)
        skip = lambda params, state, batch: (params, state)
        step = jax.jit(lambda p, s, item: jax.lax.cond(item[0], stepper(tx), skip, p, s, item[1]))
        items = [(i % 3 != 1, batch) for i, batch in enumerate(BATCHES)]
        return loop(step, weights(), tx.init(weights()), items)[0]

    same(script)


def test_vmap_over_seeds():
    """Three independent runs, init included, are batched with vmap."""
    start = stack([weights(seed) for seed in range(3)])

    def script(lib):
        tx = lib.adamw(LR, weight_decay=DECAY)
        step = jax.jit(jax.vmap(stepper(tx), in_axes=(0, 0, None)))
        return loop(step, start, jax.vmap(tx.init)(start))[0]

    same(script, start)


def test_meta_gradient():
    """An initialisation and a learning rate are learned by differentiating through Adam."""
    start = {"init": weights(), "log_lr": np.float32(-2.0)}

    def script(lib):
        def after_adapting(meta, batch):
            tx = lib.adam(jnp.exp(meta["log_lr"]), eps_root=1e-2)
            carry = (meta["init"], tx.init(meta["init"]))
            for inner in BATCHES[:2]:
                carry = stepper(tx)(*carry, inner)
            return loss(carry[0], batch)

        return fit(optax.sgd(0.1), start, jax.grad(after_adapting), BATCHES[2:4])

    same(script, start, tol=2e-5)


# ---- On several devices ----


def test_data_parallel():
    """Parameters and state are replicated over a mesh and the batch is split."""

    def script(lib):
        tx, mesh = lib.adamw(LR, weight_decay=DECAY), data_mesh()
        carry = jax.device_put((weights(), tx.init(weights())), NamedSharding(mesh, P()))
        batches = jax.device_put(BATCHES, NamedSharding(mesh, P("data")))
        return loop(jax.jit(stepper(tx)), *carry, batches)[0]

    same(script)


def test_fully_sharded(placement):
    """Shardings derived from eval_shape split the parameters and the state alike."""

    def script(lib):
        tx, mesh = full_recipe(lib), data_mesh()
        split = lambda x: NamedSharding(mesh, P("data") if x.ndim else P())
        layout = jax.tree.map(split, (weights(), jax.eval_shape(tx.init, weights())))
        params = jax.device_put(weights(), layout[0])
        state = jax.jit(tx.init, out_shardings=layout[1])(params)
        step = jax.jit(
            stepper(tx), in_shardings=(*layout, None), out_shardings=layout, donate_argnums=(0, 1)
        )
        return loop(step, params, state)[0]

    same(script)


def test_shard_map(placement):
    """The update runs inside shard_map, on a mix of split and replicated leaves."""

    def script(lib):
        tx = lib.adamw(LR, weight_decay=DECAY)
        state = tx.init(weights())
        specs = jax.tree.map(lambda x: P("data") if x.ndim == 2 else P(), (weights(), state))
        step = jax.shard_map(
            stepper(tx, wobble), mesh=data_mesh(), in_specs=(*specs, P()), out_specs=specs
        )
        placed = jax.tree.map(lambda spec: NamedSharding(data_mesh(), spec), specs)
        return loop(jax.jit(step), *jax.device_put((weights(), state), placed))[0]

    same(script)


def test_pmap():
    """The state is replicated, donated to a pmapped step, and every replica agrees."""

    def script(lib):
        tx, devices = full_recipe(lib), jax.devices("cpu")[:4]
        mean_grad = lambda params, batch: jax.lax.pmean(grad(params, batch), "i")
        step = jax.pmap(stepper(tx, mean_grad), "i", devices=devices, donate_argnums=(0, 1))
        carry = jax_utils.replicate((weights(), tx.init(weights())), devices)
        return loop(step, *carry, [(x.reshape(4, 2, 8), y.reshape(4, 2)) for x, y in BATCHES])[0]

    same(script)


# ---- The state is a value ----


def test_rollback():
    """An old state can be used again after training has moved on from it."""

    def script(lib):
        tx = lib.adam(LR)
        step = jax.jit(stepper(tx))
        kept = loop(step, weights(), tx.init(weights()), BATCHES[:2])
        return [loop(step, *kept, b)[0] for b in (BATCHES[2:], BATCHES[4:], BATCHES[2:])]

    same(script)


def test_two_states_from_one_optimizer():
    """One optimizer object trains two models of the same shape in alternation."""

    def script(lib):
        tx = lib.adam(LR, b1=0.5)
        step = jax.jit(stepper(tx))
        a, b = [(p, tx.init(p)) for p in (weights(), weights())]
        for x, y in BATCHES:
            a, b = step(*a, (x, y)), step(*b, (x, 1 - y))
        return [a[0], b[0]]

    same(script)


def test_reading_the_state():
    """tree_get finds count, mu and nu, and they hold optax's values."""
    seen = []

    def script(lib):
        tx = lib.adam(LR)
        params, state = loop(jax.jit(stepper(tx)), weights(), tx.init(weights()))
        count, mu, nu = (optax.tree_utils.tree_get(state, k) for k in ("count", "mu", "nu"))
        assert count == STEPS
        seen.append((mu, jax.tree.map(np.sqrt, jax.device_get(nu))))
        return params

    same(script)
    close(seen[1], seen[0], tol=1e-5)


def test_tree_map_params():
    """Moments that tree_map_params rescales are the ones the next step uses."""

    def script(lib):
        tx = lib.adamw(schedule())
        step = jax.jit(stepper(tx))
        params, state = loop(step, weights(), tx.init(weights()), BATCHES[:3])
        state = optax.tree_utils.tree_map_params(tx, lambda moment: moment / 4, state)
        return loop(step, params, state, BATCHES[3:])[0]

    same(script)


def resumed(writer, reader, save, load):
    """Saves after two steps, trains on, then resumes from the save with a new optimizer."""
    tx = full_recipe(writer)
    step = jax.jit(stepper(tx))
    params, state = loop(step, weights(), tx.init(weights()), BATCHES[:2])
    saved = save({"params": params, "opt": state})
    loop(step, params, state, BATCHES[2:4])
    tx = full_recipe(reader)
    restored = load({"params": weights(1), "opt": tx.init(weights(1))}, saved)
    return loop(jax.jit(stepper(tx)), restored["params"], restored["opt"], BATCHES[2:])[0]


def test_checkpoint_written_by_optax():
    """A run that optax started is continued by the replacement."""
    same(lambda lib: resumed(REFERENCE, lib, serialization.to_bytes, serialization.from_bytes))


def test_orbax(tmp_path_factory):
    """Training resumes from an Orbax checkpoint loaded into a fresh state."""

    def save(tree):
        path = tmp_path_factory.mktemp("run") / "checkpoint"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
        return path

    def load(target, path):
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path, target)

    same(lambda lib: resumed(lib, lib, save, load))


# ---- Unusual leaves ----


def test_odd_leaves(placement):
    """Scalar, empty, None and odd-sized leaves share one tree."""
    start = {"scalar": draw(()), "empty": draw((0, 3)), "none": None}
    start["odd"] = (draw(1), [draw(17), draw((3, 5, 7))])
    same(lambda lib: fit(lib.adamw(LR, weight_decay=DECAY), start, wobble), start)


def test_complex_leaves():
    """A complex leaf beside a real one uses the squared modulus as its second moment."""
    start = {"z": draw(5) + 1j * draw(5, 1), "r": draw(5, 2)}
    same(lambda lib: fit(lib.adamw(LR, weight_decay=DECAY), start, wobble), start)


def test_float64():
    """With x64 enabled, double-precision parameters get double-precision updates."""
    start = {"w": draw(17).astype("float64")}
    jax.config.update("jax_enable_x64", True)
    try:
        same(lambda lib: fit(lib.adamw(LR, weight_decay=DECAY), start, wobble), start, 1e-12)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("dtype, tol", [("bfloat16", 1e-2), ("float16", 2e-3)])
def test_half_precision_parameters(dtype, tol):
    """Half-precision parameters keep their dtype and agree to a few roundings."""
    start = {"w": jnp.asarray(draw(37), dtype)}
    same(lambda lib: fit(lib.adamw(LR, b2=0.95, eps=1e-3), start, wobble), start, tol)
