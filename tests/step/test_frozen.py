"""Frozen constants keep float32, frozen weights take 16 bits, and neither widens the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxoffload
from problems import trainer
from support import assert_same_bits

FREQUENCIES = (5e5 ** -(np.arange(8) / 8)).astype(np.float32) / 3
POSITIONS = np.arange(4090, 4094, dtype=np.int32)
ANGLES = np.float32(POSITIONS)[:, None] * FREQUENCIES
ROUTES = [{}, {"stream_params": True}, {"transfer": "direct", "stream_params": True}]


def mixed(loss, params, **options):
    trainable = {name: name == "w" for name in params}
    options = {"compute_dtype": "bfloat16", "has_aux": True, "trainable": trainable} | options
    return trainer(None, loss, params, **options)


def dtypes(tree):
    return {name: leaf.dtype.name for name, leaf in tree.items()}


def test_a_frozen_float32_table_reaches_the_loss_and_evaluate_as_given():
    angles = lambda params: 4096 * params["rope"].astype(jnp.float32)
    loss = lambda params: (params["w"].sum(), angles(params))
    ours = mixed(loss, {"w": np.ones(4, np.float32), "rope": FREQUENCIES})
    assert ours.evaluate(lambda params: params["rope"] @ params["rope"]).dtype == jnp.bfloat16
    assert_same_bits([ours.step().aux, ours.evaluate(angles)], [4096 * FREQUENCIES] * 2)
    ours.set_params(ours.params | {"rope": FREQUENCIES / 7})
    assert_same_bits(ours.step().aux, 4096 * (FREQUENCIES / 7))


@pytest.mark.parametrize(
    "table, angles",
    [
        (FREQUENCIES, lambda table: jnp.outer(POSITIONS, table)),
        (FREQUENCIES, lambda table: jnp.einsum("i,j->ij", POSITIONS, table)),
        (FREQUENCIES, lambda table: np.float32(POSITIONS)[:, None] @ table[None]),
        (ANGLES, lambda table: table[POSITIONS - 4090]),
    ],
    ids=["outer", "einsum", "matmul", "lookup"],
)
def test_rotary_angles_are_exact_however_they_are_made(table, angles):
    def loss(params):
        turned = jnp.cos(made := angles(params["rope"])).astype(params["w"].dtype)
        return (turned @ params["w"]).sum(), made

    params = {"w": np.ones(8, np.float32), "rope": table}
    assert_same_bits(mixed(loss, params).step().aux, ANGLES)


def scanned(carry_like):
    shapes = {"embedding": (6, 8), "w": (3, 8, 8), "base": (3, 8, 8), "scale": (3, 8), "bias": (8,)}
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    params |= {"rope": np.stack([FREQUENCIES] * 3), "unused": np.ones(8, np.float32)}
    seen = {}

    def loss(params):
        def layer(x, own):
            angles = POSITIONS[:, None] * own["rope"]
            x = (x * (1 + own["scale"]) * jnp.cos(angles)) @ (own["base"] + own["w"])
            return jnp.tanh(x + params["bias"]), angles

        x = params["embedding"][POSITIONS % 6].astype(params[carry_like].dtype)
        stacks = {name: params[name] for name in ("w", "base", "scale", "rope")}
        x, angles = jax.lax.scan(jax.checkpoint(layer), x, stacks)
        seen.update(dtypes(params | {"x": x}))
        return x.sum(), angles

    return loss, params, seen


@pytest.mark.parametrize(
    "route, carry_like, exact",
    [*((x, "base", {"rope", "scale", "bias"}) for x in ROUTES), ({}, "scale", {"rope"})],
    ids=["pinned", "streamed", "direct", "float32 carry"],
)
def test_a_scanned_model_keeps_16_bit_weights_and_activations(route, carry_like, exact):
    loss, params, seen = scanned(carry_like)
    assert_same_bits(mixed(loss, params, **route).step().aux, np.stack([ANGLES] * 3))
    assert {name for name, dtype in seen.items() if dtype != "bfloat16"} == exact


@pytest.mark.compiler
def test_plan_counts_alike():
    loss, params, _ = scanned("base")
    options = {"has_aux": True, "trainable": {name: name == "w" for name in params}}
    plan = jaxoffload.plan(loss, params, jaxoffload.cpu_adam(), quiet=True, **options)
    assert plan.resident_weight_bytes == 2 * (48 + 192 + 192 + 8) + 4 * (24 + 8 + 24)


def test_nnx_lora_keeps_16_bit_matrices_and_activations():
    rngs = nnx.Rngs(0)
    layers = [nnx.Embed(6, 8, dtype=jnp.bfloat16, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)]
    layers += [nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)]
    graph, state = nnx.split(nnx.Sequential(*layers, nnx.Linear(8, 3, rngs=rngs)))

    def loss(state):
        logits = nnx.merge(graph, state)(POSITIONS % 6)
        return logits.sum(), (logits, jax.tree.leaves(state))

    options = {"compute_dtype": "bfloat16", "has_aux": True, "trainable": nnx.LoRAParam}
    logits, leaves = trainer(None, loss, state, **options).step().aux
    assert logits.dtype == jnp.bfloat16
    assert {(x.ndim, x.dtype.name) for x in leaves} == {(1, "float32"), (2, "bfloat16")}


@pytest.mark.parametrize("route", ROUTES)
def test_a_constant_far_larger_than_the_model_is_exact(route):
    table = np.float32(np.arange(1 << 17))[:, None] * FREQUENCIES
    loss = lambda p: (p["w"].sum(), p["angles"][POSITIONS])
    ours = mixed(loss, {"w": FREQUENCIES, "angles": table}, **route)
    assert_same_bits(ours.step().aux, ANGLES)


def test_an_anchor_that_only_meets_its_weight_takes_16_bits():
    seen = {}

    def loss(params):
        seen.update(dtypes(params))
        return (params["w"] - params["anchor"]).sum(), jnp.cos(params["rope"])

    mixed(loss, dict.fromkeys(("w", "anchor"), ANGLES) | {"rope": FREQUENCIES}).step()
    assert seen == {"w": "bfloat16", "anchor": "bfloat16", "rope": "float32"}


@pytest.mark.parametrize("route", ROUTES)
def test_a_constant_that_only_a_later_flag_reads_is_exact(route):
    angles = lambda params, is_late: jnp.outer(POSITIONS, params["rope"]) if is_late else 0
    loss = lambda params, is_late: (params["w"].sum(), angles(params, is_late))
    ours = mixed(loss, {"w": FREQUENCIES, "rope": FREQUENCIES}, **route)
    for _ in range(2):
        assert ours.step(False).aux == ours.evaluate(angles, False) == 0
        assert_same_bits([ours.step(True).aux, ours.evaluate(angles, True)], [ANGLES] * 2)


@pytest.mark.parametrize("route", [*ROUTES, {"transfer": "callback"}])
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_arrays_of_four_bits_reach_the_loss(route, dtype):
    codes = np.arange(8).astype(dtype)
    loss = lambda p, x: ((p["w"] * p["codes"].astype("f") * x.astype("f")).sum(), None)
    ours = mixed(loss, {"w": np.ones(8, "f"), "codes": codes}, **route)
    argument = jax.device_put(codes, jax.devices()[0])
    assert ours.evaluate(loss, argument)[0] == ours.step(argument).loss == 140


@pytest.mark.parametrize(
    "mix, message",
    [
        (lambda w, rope: jnp.cos(jax.lax.mul(w, rope)).sum(), "will be rounded"),
        (lambda w, rope: w @ jnp.cos(jnp.arange(8, dtype=rope.dtype) * rope), "to matrix products"),
    ],
)
def test_a_constant_that_cannot_be_both_exact_and_harmless_is_named(mix, message):
    with pytest.warns(UserWarning, match=rf"params\['rope'\] {message}"):
        mixed(lambda p: (mix(**p), None), {"w": FREQUENCIES, "rope": FREQUENCIES}).step()
