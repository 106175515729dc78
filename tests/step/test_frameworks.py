"""What users of NNX and Equinox hand to the Trainer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxoffload
import problems
from support import assert_close, assert_same_bits

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


def square(model):
    return jnp.mean(model(X) ** 2)


@pytest.mark.parametrize("unbox", [lambda state: state, nnx.as_pure], ids=["boxed", "pure"])
def test_lora_moves_over_from_an_nnx_optimizer(unbox):
    model = nnx.LoRALinear(4, 3, lora_rank=2, rngs=nnx.Rngs(0))
    theirs = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.LoRAParam)
    grad = nnx.grad(square, argnums=nnx.DiffState(0, nnx.LoRAParam))
    theirs.update(model, grad(model))

    graph, weights = nnx.split(model, nnx.Param)
    loss = lambda weights: square(nnx.merge(graph, weights))
    options = {"trainable": nnx.LoRAParam, "opt_state": unbox(theirs.opt_state)}
    ours = problems.trainer(jaxoffload.cpu_adamw(0.1), loss, weights, **options)
    ours.step()
    theirs.update(model, grad(model))
    assert_close(jax.tree.leaves(ours.params), jax.tree.leaves(nnx.state(model)))


@pytest.mark.parametrize("layer, kind", [(nnx.BatchNorm, "BatchStat"), (nnx.Dropout, "RngCount")])
def test_nnx_state_among_the_weights_warns(layer, kind):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), layer(4, rngs=rngs))
    with pytest.warns(UserWarning, match=f"is an nnx.{kind}, but what the forward pass writes"):
        problems.trainer(loss_fn=square, params=model)


@pytest.mark.filterwarnings("error")
def test_frozen_batch_statistics_do_not_warn():
    model = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
    trainer = problems.trainer(loss_fn=square, params=model, trainable=nnx.Param)
    trainer.step()
    assert_same_bits(trainer.params.var[...], model.var[...])


def tied(shares_module=False):
    first, second = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))
    second.kernel = first.kernel
    return nnx.Sequential(first, first if shares_module else second)


@pytest.mark.parametrize(
    "make",
    [tied, lambda: tied(shares_module=True), lambda: nnx.State(dict.fromkeys("ab", nnx.Param(X)))],
    ids=["weight", "module", "state"],
)
def test_a_shared_nnx_weight_is_refused(make):
    with pytest.raises(ValueError, match=r"params\S+ and params\S+ are one shared .*nnx\.split"):
        problems.trainer(loss_fn=square, params=make())


def test_a_shared_nnx_weight_stays_tied_once_split():
    graph, state = nnx.split(model := tied())
    trainer = problems.trainer(optax.sgd(0.1), lambda s: square(nnx.merge(graph, s)), state)
    trainer.step()
    nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(model, nnx.grad(square)(model))
    assert_close(jax.tree.leaves(trainer.params), jax.tree.leaves(nnx.state(model)))


def test_a_shared_nnx_weight_may_be_frozen():
    only_biases = lambda model: jax.tree.map(lambda leaf: leaf.ndim == 1, model)
    trainer = problems.trainer(loss_fn=square, params=tied(), trainable=only_biases)
    assert_close(trainer.step().loss, square(tied()))


def test_one_array_given_twice_is_two_weights():
    loss = lambda params: (params["a"] - params["b"]).sum()
    trainer = problems.trainer(optax.sgd(1.0), loss, {"a": X, "b": X})
    trainer.step()
    assert_close(trainer.params, {"a": X - 1, "b": X + 1})


def test_set_params_refuses_a_changed_constant():
    model = eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Dropout(0.2)
    trainer = problems.trainer(loss_fn=lambda model: square(jax.vmap(model[0])), params=model)
    trainer.set_params(trainer.params)
    with pytest.raises(ValueError, match=r"params\[1\]\.inference is True, but .* False"):
        trainer.set_params(eqx.nn.inference_mode(model))


def test_an_array_of_strings_is_named():
    with pytest.raises(TypeError, match=r"params\['names'\] has dtype <U1"):
        problems.trainer(params=problems.weights() | {"names": np.array(["a"])})


def test_a_python_float_restores_a_narrower_one(tmp_path):
    (trainer := problems.trainer()).save(tmp_path, extra={"best": jnp.float32(0.75)})
    assert trainer.restore(tmp_path, extra={"best": float("inf")}) == {"best": 0.75}
