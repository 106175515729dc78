"""The step that sends gradients early and streams weights, against plain `jax.grad`."""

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
from support import assert_close

LAYERS, WIDTH = 3, 8
TOKENS = np.array([1, 4, 4, 0])
ROUTES = [{}, {"stream_params": True}, {"transfer": "callback"}]
ROUTES += [{"transfer": "direct", "stream_params": True}]

WRAPPERS = {
    "remat": jax.checkpoint,
    "remat saving dots": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    "jit": jax.jit,
    "cond": lambda f: lambda x, w: jax.lax.cond(x.sum() < 1e9, f, lambda x, w: x, x, w),
}
# What happens to the stacked weights on their way into the loop, and whether it goes by layer.
PREPARATIONS = {
    "nothing": (lambda w: w, True),
    "cast": (lambda w: w.astype(jnp.bfloat16).astype(w.dtype), True),
    "transposed": (lambda w: w.mT, True),
    "mixed across layers": (lambda w: w - w.mean(0) / 2, False),
    "flipped": (lambda w: w[::-1], False),
}

stacks = st.fixed_dictionaries(
    {
        "loop": st.sampled_from(["scan", "scan", "reverse", "unrolled", "python", "fori", "twice"]),
        "inner": st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=2),
        "outer": st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=2),
        "preparation": st.sampled_from(sorted(PREPARATIONS)),
        "shares": st.booleans(),
    }
)


def wrap(fn, names):
    for name in names:
        fn = WRAPPERS[name](fn)
    return fn


def run_stack(x, weights, shared, loop, inner, outer, preparation, shares):
    def layer(x, w):
        return jax.nn.relu(x @ w["matrix"] + w["bias"]) + jnp.tanh(x @ shared if shares else x)

    def stack(x, w):
        w, step = w | {"matrix": PREPARATIONS[preparation][0](w["matrix"])}, wrap(layer, inner)
        pick = lambda i, x: step(x, jax.tree.map(lambda leaf: leaf[i], w))
        if loop == "fori":
            return jax.lax.fori_loop(0, LAYERS, pick, x)
        if loop == "python":
            return pick(2, pick(1, pick(0, x)))
        options = {"reverse": loop == "reverse", "unroll": 1 + (loop == "unrolled")}
        for _ in range(1 + (loop == "twice")):
            x, means = jax.lax.scan(lambda x, w: (step(x, w), x.mean()), x, w, **options)
        return x + means.sum() / 10

    return wrap(stack, outer)(x, weights)


def generate(descriptions, is_tied=True):
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.normal(0, 0.2, shape).astype(np.float32)
    params = {name: draw(WIDTH, WIDTH) for name in ("embedding", "head", "shared")}
    params["stacks"] = [
        {"matrix": draw(LAYERS, WIDTH, WIDTH), "bias": draw(LAYERS, WIDTH)} for _ in descriptions
    ]

    def loss(params, tokens):
        x = params["embedding"][tokens]
        for weights, description in zip(params["stacks"], descriptions, strict=True):
            x = run_stack(x, weights, params["shared"], **description)
        return jnp.mean((x @ params["embedding" if is_tied else "head"].T) ** 2)

    return loss, params


def check_gradient(loss, params, argument, **options):
    """Returns the names of the gradients that could not leave layer by layer."""
    optimizer = jaxoffload.cpu_adam(0.0, b1=0.0)  # Its first moment is the gradient.
    want_loss, want = jax.jit(jax.value_and_grad(loss))(params, argument)
    with jaxoffload.Trainer(loss, params, optimizer, compute_dtype="float32", **options) as trainer:
        assert_close(trainer.step(argument).loss, want_loss)
        assert_close(optax.tree.get(trainer.opt_state, "mu"), want)
        assert_close(trainer.evaluate(loss, argument), want_loss)
        return trainer._pipeline.program.late


@given(st.lists(stacks, min_size=1, max_size=2), st.booleans(), st.sampled_from(ROUTES))
@settings(max_examples=8)
@pytest.mark.slow
def test_generated_models(descriptions, is_tied, route):
    check_gradient(*generate(descriptions, is_tied), TOKENS, **route)


@pytest.mark.parametrize("preparation", PREPARATIONS)
def test_a_gradient_that_cannot_leave_early_is_named(preparation):
    stack = {"loop": "scan", "inner": ["remat"], "outer": ["jit", "remat"], "shares": False}
    model = generate([stack | {"preparation": preparation}])
    late = check_gradient(*model, TOKENS, stream_params=True)
    assert late == ([] if PREPARATIONS[preparation][1] else ["['stacks'][0]['matrix']"])


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_linen_scan(route):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.gelu(nn.Dense(WIDTH)(nn.LayerNorm()(x))), None

    lifting = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYERS}
    model, x = nn.scan(nn.remat(Layer), **lifting)(), np.eye(4, WIDTH, dtype=np.float32)
    loss = lambda params, x: jnp.mean(model.apply(params, x, None)[0] ** 2)
    assert check_gradient(loss, jax.jit(model.init)(jax.random.key(0), x, None), x, **route) == []


@pytest.mark.parametrize("route", ROUTES[1::2], ids=str)
def test_nnx_scan(route):
    make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(make(jax.random.split(jax.random.key(0), LAYERS)))

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def forward(x, layer):
        return jnp.tanh(layer(x))

    loss = lambda params, x: jnp.mean(forward(x, nnx.merge(graph, params, copy=True)) ** 2)
    assert check_gradient(loss, params, np.eye(4, WIDTH, dtype=np.float32), **route) == []


def nested(params, x, order, remat):
    """Layers of experts: a scan over the first axis, and within it one over the second."""

    def expert(h, w):
        return h + jnp.tanh(h @ w), None

    def layer(h, weights):
        h, _ = jax.lax.scan(remat(expert), h @ weights["mixer"], weights["experts"], reverse=True)
        return h, None

    stacks = {"mixer": params["mixer"], "experts": params["experts"].transpose(order)}
    return jnp.mean(jax.lax.scan(remat(layer), x, stacks)[0] ** 2)


@pytest.mark.parametrize("remat", [jax.checkpoint, lambda f: f], ids=["remat", "plain"])
@pytest.mark.parametrize(
    "shape, order, most",
    [
        ((3, 4, 8, 8), (0, 1, 2, 3), 64),
        ((4, 3, 8, 8), (1, 0, 3, 2), 64),
        ((3, 8, 4, 8), (0, 2, 1, 3), 64),
        ((8, 3, 8, 4), (1, 3, 0, 2), 256),  # An expert would need rows of two pitches.
    ],
)
def test_a_scan_in_a_scan_streams_its_own_slices(shape, order, most, remat):
    rng = np.random.default_rng(0)
    params = {"mixer": rng.normal(0, 0.4, (3, 8, 8)), "experts": rng.normal(0, 0.2, shape)}
    params, x = jax.tree.map(np.float32, (params, rng.normal(size=(4, 8))))
    loss = lambda params, x: nested(params, x, order, remat)
    assert check_gradient(loss, params, x, **ROUTES[-1]) == []
    with jaxoffload.Trainer(loss, params, jaxoffload.cpu_adam(), **ROUTES[-1]) as trainer:
        trainer.step(x)
        transfers = trainer._pipeline.program.route.fence.schedule.transfers
    assert max(transfer.rows * transfer.width for transfer in transfers) == most


def test_the_layers_of_a_period_cross_one_by_one():
    def loss(params, x):
        def period(h, layers):
            for w in layers:
                h = jax.checkpoint(lambda h, w: jnp.tanh(h @ w))(h, w)
            return h, None

        return jax.lax.scan(period, x, params)[0].sum()

    params = [np.full((2, 8, 8), 0.1 * i, np.float32) for i in (1, 2)]
    with jaxoffload.Trainer(loss, params, jaxoffload.cpu_adam(), **ROUTES[-1]) as trainer:
        trainer.step(np.ones((1, 8), jnp.bfloat16))
        transfers = trainer._pipeline.program.route.fence.schedule.transfers
    moves = [f"{'get' if x.term < 0 else 'put'} {x.leaf}" for x in transfers]
    assert moves == 2 * ["get 0", "get 1"] + 2 * ["get 1", "put 1", "get 0", "put 0"]
