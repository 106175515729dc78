"""Attention, cross-entropy and the loss, against their plain forms, and under the Trainer."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxoffload
import simulator
from jaxoffload import llm
from jaxoffload._compat import xla_gpu
from jaxoffload.llm.network import attention, blockwise, cross_entropy
from llm_models import GPT2, LLAMA, LLAMA3_8B, packed, weights
from support import assert_close, assert_same_bits

LENGTH = 37


@pytest.fixture(autouse=True)
def small_pieces(request, monkeypatch):
    """Several blocks and chunks, with a remainder, at tiny sizes."""
    if "real_size" not in request.node.name:
        monkeypatch.setattr(blockwise, "BLOCK", 8)
        monkeypatch.setattr(cross_entropy, "CHUNK", 64)


@functools.cache
def with_gradients(attend):
    def run(query, key, value, first, d_out):
        out, pullback = jax.vjp(lambda *operands: attend(*operands, first), query, key, value)
        return out, *pullback(d_out)

    return jax.jit(run)


def attention_in_float64(query, key, value, visible, d_out):
    """The result and the three gradients."""
    rows, length, kv_heads, features = key.shape
    group = query.shape[2] // kv_heads
    key, value = (np.repeat(x.astype(float), group, 2) for x in (key, value))
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(features)
    p = np.where(visible[:, None], np.exp(scores), 0)
    p /= p.sum(-1, keepdims=True)
    d_p = np.einsum("bqhd,bkhd->bhqk", d_out, value)
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True)) / math.sqrt(features)
    shared = lambda x: x.reshape(rows, length, kv_heads, group, features).sum(3)
    return (
        np.einsum("bhqk,bkhd->bqhd", p, value),
        np.einsum("bhqk,bkhd->bqhd", d_scores, key),
        shared(np.einsum("bhqk,bqhd->bkhd", d_scores, query)),
        shared(np.einsum("bhqk,bqhd->bkhd", p, d_out)),
    )


MASKED = functools.partial(attention.masked, implementation="xla")
first_visible = jax.jit(attention.first_visible)


@pytest.mark.parametrize("attend", [blockwise.attend, MASKED], ids=["blockwise", "masked"])
@given(
    starts=st.lists(st.sets(st.integers(1, LENGTH - 1), max_size=6), min_size=2, max_size=2),
    window=st.none() | st.integers(1, LENGTH + 1),
)
def test_attention_sees_its_own_example_within_the_window(attend, starts, window):
    rng, index = np.random.default_rng(0), np.arange(LENGTH)
    query, d_out = rng.standard_normal((2, 2, LENGTH, 4, 8), "f4")
    key, value = rng.standard_normal((2, 2, LENGTH, 2, 8), "f4")
    examples = np.array([np.isin(index, list(row)).cumsum() for row in starts], "i4")
    distance = index[:, None] - index
    visible = (examples[..., None] == examples[:, None]) & (distance >= 0)
    visible &= distance < (window or LENGTH)
    first = first_visible(examples % 2, window)  # An id may come back.
    got = with_gradients(attend)(query, key, value, first, d_out)
    for g, w in zip(got, attention_in_float64(query, key, value, visible, d_out), strict=True):
        np.testing.assert_allclose(g, w, atol=1e-5, equal_nan=False)


@pytest.fixture(scope="module")
def count_blocks():
    """How many blocks of scores forward and backward really compute, for each row."""
    visits, scores = [], blockwise._scores

    def counted(query, *rest):
        jax.debug.callback(lambda: visits.append(len(query)))
        return scores(query, *rest)

    run = with_gradients(lambda *operands: blockwise.attend(*operands))

    def count(first):
        visits.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blockwise, "_scores", counted)
            x = np.ones((*first.shape, 1, 2), "f4")
            jax.block_until_ready(run(x, x, x, first, x))
        jax.effects_barrier()
        return sum(visits)

    return count


@given(
    starts=st.lists(st.sets(st.integers(1, 63), max_size=12), min_size=3, max_size=3),
    window=st.none() | st.integers(1, 64),
)
def test_both_passes_compute_just_the_blocks_that_are_seen(count_blocks, starts, window):
    index = np.arange(64)
    examples = np.array([np.isin(index, list(row)).cumsum() for row in starts], "i4")
    distance = index[:, None] - index
    visible = (examples[..., None] == examples[:, None]) & (distance >= 0)
    seen = (visible & (distance < (window or 64))).reshape(3, 8, 8, 8, 8).any((2, 4)).sum()
    assert count_blocks(first_visible(examples, window)) == 2 * seen


def test_blocks_that_no_query_sees_are_not_read():
    rng = np.random.default_rng(0)
    query, d_out = rng.standard_normal((2, 2, LENGTH, 4, 8), "f4")
    key, value = rng.standard_normal((2, 2, LENGTH, 2, 8), "f4")
    value[:, :8] = value[:, 32:] = np.nan
    first = first_visible(np.tile(np.arange(LENGTH, dtype="i4") // 8, (2, 1)), None)
    for result in with_gradients(blockwise.attend)(query, key, value, first, d_out):
        assert np.isfinite(np.asarray(result)[:, 8:32]).all()


def test_cross_entropy_and_its_gradients():
    vocabulary = 150
    rng, batch = np.random.default_rng(0), packed([[9], [9]], vocabulary)
    hidden, head = rng.standard_normal((2, 9, 8), "f4"), rng.standard_normal((vocabulary, 8), "f4")
    batch["targets"][0, :4], batch["weights"][0, :4] = [0, 63, 64, vocabulary - 1], 1
    targets, shares = batch["targets"], batch["weights"] / batch["weights"].sum()
    logits = hidden.astype(float) @ head.T
    log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    is_target = targets[..., None] == np.arange(vocabulary)
    d_logits = (np.exp(log_p) - is_target) * shares[..., None]
    loss = -((log_p * is_target).sum(-1) * shares).sum()
    want = loss, (d_logits @ head, np.einsum("btv,btw->vw", d_logits, hidden))

    mean = lambda *x: cross_entropy.mean(cross_entropy.per_token(*x[:3]), x[3])
    run = jax.jit(jax.value_and_grad(mean, (0, 1)))
    assert_close(run(hidden, head, targets, batch["weights"]), jax.tree.map(np.float32, want))
    assert not any(map(np.any, jax.tree.leaves(run(hidden, head, targets, 0 * shares))))
    assert np.isnan(run(hidden, head, targets + vocabulary, batch["weights"])[0])


def test_the_heads_gradient_is_summed_in_float32():
    hidden, head = np.ones((1, 8192, 2), jnp.bfloat16), np.zeros((128, 2), jnp.bfloat16)
    total = lambda head: cross_entropy.per_token(hidden, head, np.zeros((1, 8192), "i4")).sum()
    want = np.repeat([[-127 * 64], *[[64]] * 127], 2, 1)
    np.testing.assert_array_equal(np.asarray(jax.jit(jax.grad(total))(head), float), want)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_it_computes_in_the_dtype_of_the_weights(dtype):
    model, batch = llm.describe(LLAMA), packed([[4]])
    assert jax.eval_shape(model.logits, model.shapes(dtype), batch["tokens"]).dtype == dtype
    assert jax.eval_shape(model.loss, model.shapes(dtype), batch).dtype == jnp.float32


@pytest.mark.slow
def test_a_streamed_step_on_a_mesh_descends_the_loss_of_the_examples_alone(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK", 16)
    model, batch = llm.describe(LLAMA), packed([[12, 12], [12, 12]])
    batch["weights"][1, 12:] = batch["tokens"][1, 12:] = batch["positions"][1, 12:] = 0  # Padding.
    alone = {key: x.reshape(4, 12) for key, x in batch.items()}
    leaves, tree = jax.tree.flatten(params := weights(model))

    def loss(leaves):
        logits = np.asarray(model.logits(tree.unflatten(leaves), alone["tokens"]), float)
        log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        counts = alone["weights"] > 0
        return -log_p[counts][np.arange(counts.sum()), alone["targets"][counts]].mean()

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    options = {"mesh": mesh, "stream_params": True, "compute_dtype": jnp.float32}
    trainer = jaxoffload.Trainer(model.loss, params, optax.sgd(1.0), **options)
    assert trainer.step(batch).loss == pytest.approx(loss(leaves), rel=1e-5)
    for i, after in enumerate(jax.tree.leaves(trainer.params)):
        norm = np.linalg.norm(gradient := leaves[i] - after)
        moved = lambda by: [*leaves[:i], leaves[i] + by * gradient / norm, *leaves[i + 1 :]]  # noqa: B023
        assert (loss(moved(0.01)) - loss(moved(-0.01))) / 0.02 == pytest.approx(norm, rel=0.01)
    trainer.close()


def test_random_weights_are_lazy_and_the_same_in_any_slices():
    model = llm.describe(LLAMA3_8B)
    params = model.random_params(3)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 8_030_261_248
    rows = params["head"][128_000:]
    assert rows.std() == pytest.approx(0.02, rel=0.01) and abs(rows.mean()) < 1e-4
    assert not np.array_equal(rows, params["tokens"]["embedding"][128_000:])
    assert not np.array_equal(rows, model.random_params(4)["head"][128_000:])
    assert (np.asarray(params["final_norm"]["scale"]) == 1).all()

    odd = llm.describe(GPT2 | {"n_embd": 3, "n_head": 1}).random_params(0, jnp.bfloat16)
    for leaf in jax.tree.leaves(odd):
        assert_same_bits(np.stack([leaf[i] for i in range(leaf.shape[0])]), np.asarray(leaf))


def test_the_choice_of_attention():
    model = llm.describe(LLAMA)
    assert model.attention_for(64, jnp.float32) == model.attention_for(1 << 20) == "blockwise"
    with pytest.raises(llm.InputError, match=r"'cudnn' cannot be used: .* float32"):
        model.with_attention("cudnn").logits(model.random_params(), [[1, 2]])
    with pytest.raises(llm.InputError, match="not 'flash'"):
        llm.describe(LLAMA, attention="flash")


def test_a_bad_batch_is_named():
    model, batch = llm.describe(GPT2), packed([[49]])
    params = model.random_params()
    for bad, message in [
        (batch, "at most 48 tokens, not 49"),
        ({"tokens": batch["tokens"]}, "lacks targets, weights, segments, positions"),
        (batch | {"weights": batch["weights"][0]}, r"weights have shape \(49,\)"),
        ({key: x[0] for key, x in batch.items()}, r"integers of shape \[rows, length\]"),
    ]:
        with pytest.raises(llm.InputError, match=message):
            model.loss(params, bad)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.skipif(simulator.is_present(), reason="the simulated card has no cuDNN")
@pytest.mark.skipif(
    not xla_gpu.CUDNN_SKIPS_MASK_GRADIENT, reason="this JAX takes the blockwise form"
)
@pytest.mark.parametrize("window", [None, 300])
def test_cudnn_agrees_with_blockwise_at_real_size(window):
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = llm.describe(LLAMA | sizes | {"model_type": "mistral", "sliding_window": window})
    batch = packed([[4095], [1, 700, 3000, 394]])
    assert model.with_attention("cudnn").attention_for(4095) == "cudnn"

    rng = np.random.default_rng(0)
    query, d_out = rng.standard_normal((2, 2, 4095, 16, 128), "f4").astype(jnp.bfloat16)
    key, value = rng.standard_normal((2, 2, 4095, 4, 128), "f4").astype(jnp.bfloat16)
    operands = query, key, value, attention.first_visible(batch["segments"], window), d_out
    exact = with_gradients(blockwise.attend)(
        *(x.astype("f4") for x in operands[:3]), operands[3], d_out.astype("f4")
    )
    for attend in attention.IMPLEMENTATIONS.values():
        compiled = with_gradients(attend).lower(*operands).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2 * 16 * 4095**2 * 2  # The scores.
        for got, want in zip(compiled(*operands), exact, strict=True):
            np.testing.assert_allclose(got.astype("f4"), want, 0.03, 0.05, equal_nan=False)

    def step(name):  # Within the scan, the checkpoint and the Trainer's rewrite.
        loss, optimizer = model.with_attention(name).loss, jaxoffload.cpu_adamw()
        options = {"stream_params": True, "clip_norm": 1.0}
        trainer = jaxoffload.Trainer(loss, model.random_params(), optimizer, **options)
        result = trainer.step(batch)
        numbers = float(result.loss), float(result.grad_norm)
        trainer.close()
        return numbers

    assert step("cudnn") == pytest.approx(step("blockwise"), rel=0.01)


def plan(model, rows, length, **options):
    batch = {key: jax.ShapeDtypeStruct((rows, length), x.dtype) for key, x in packed([[1]]).items()}
    loss, optimizer = (
        model.with_attention("blockwise").loss,
        jaxoffload.cpu_adamw(mask=model.decays),
    )
    options |= {"gpu": "rtx4090", "stream_params": True, "clip_norm": 1.0}
    return jaxoffload.plan(loss, model.shapes(), optimizer, batch, **options)


@pytest.mark.compiler
@pytest.mark.slow
def test_llama_3_8b_fits_at_real_size():
    with jax.default_matmul_precision("default"):
        result = plan(llm.describe(LLAMA3_8B), 8, 4096)
    assert result.late_gradients == ()
    assert result.device_bytes <= 16.5 * 2**30


@pytest.mark.compiler
@pytest.mark.slow
def test_gpt2_streams_and_no_device_gathers_the_batch():
    result = plan(llm.describe(GPT2 | {"n_head": 4}), 22, 40, devices=2)
    assert result.late_gradients == ()
    shapes = re.findall(r"(?:bf16|f32)\[([\d,]+)\]", result.hlo)
    sizes = {int(size) for shape in shapes for size in shape.split(",")}
    assert 11 in sizes and not sizes & {22, 22 * 4, 22 * 40}
