"""Tiles: the same loss and gradients as without them, in memory that hardly grows."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffload
from jaxoffload import llm
from jaxoffload._compat import jaxprs, xla_gpu
from jaxoffload.finetune.sizing import estimate
from jaxoffload.fit.layouts import Layout
from jaxoffload.llm.network import cross_entropy, tiles, trials
from llm_models import LLAMA, LLAMA3_8B, TINY, packed, weights

WIDTH = LLAMA["hidden_size"]
LENGTHS = [[11], [4, 7], [1, 10]]
# In tokens. Two rows do not divide three, nor do four tokens divide eleven.
TWO_ROWS, PART_OF_A_ROW, ALL = 24, 4, 1000


@contextlib.contextmanager
def tiles_of(tokens, width=WIDTH, chunk=100):
    """Traces with these, and leaves no trace behind for a test with other sizes."""
    jitted = llm.model._loss, llm.model._routed, llm.model._log_probs, llm.model._logits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "ELEMENTS", tokens * width)
        patch.setattr(tiles, "OVERHEAD", 10)  # Full tiles, whatever is left over.
        patch.setattr(cross_entropy, "CHUNK", chunk)
        try:
            [fn.clear_cache() for fn in jitted]
            yield
        finally:
            [fn.clear_cache() for fn in jitted]


def gradients(loss, params, batch, tokens):
    with tiles_of(tokens):
        return jax.jit(lambda *x: jax.value_and_grad(loss)(*x))(params, batch)


def assert_alike(got, want):
    """Each element, to within float32's rounding of its leaf's largest."""
    for (path, g), w in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        limit = 2e-5 * np.abs(w).max() + 1e-7
        np.testing.assert_allclose(g, w, 0, limit, False, jax.tree_util.keystr(path), strict=True)


@given(rows=st.integers(1, 300), length=st.integers(1, 40_000), width=st.integers(512, 16_384))
def test_a_tile_is_never_too_large_and_little_is_computed_twice(rows, length, width):
    most = tiles.most_tokens(width)
    by_row, by_token = tiles.of_rows(rows, length, width), tiles.of_tokens(rows, length, width)
    assert (by_token is None) == (rows * length <= most)
    assert (by_row is None) == (rows == 1 or by_token is None)
    if by_row:
        assert by_row.size == 1 or by_row.size * length <= most
        assert -rows % by_row.size <= rows / 8
    if by_token:
        assert most / 2 < by_token.size <= most
        assert -(rows * length) % by_token.size <= rows * length / 16


@settings(max_examples=8)
@given(rows=st.integers(3, 7), size=st.integers(1, 3), by_token=st.booleans())
def test_each_row_counts_once(rows, size, by_token):
    rng = np.random.default_rng(0)
    x, c, d_y = rng.standard_normal((3, rows, 2, 4), "f4")
    w, fn = rng.standard_normal((4, 4), "f4"), lambda w, x, c: jnp.cos(x @ w + c)

    @jax.jit
    def tiled(w, x):
        tiling = tiles.Tiling(1, size, by_token)
        y, pullback = jax.vjp(lambda w, x: tiles.apply(fn, tiling, w, x, c), w, x)
        return y, *pullback(d_y)

    d_angles = -np.sin(angles := x.astype(float) @ w + c) * d_y
    want = np.cos(angles), np.einsum("rti,rto->io", x, d_angles), d_angles @ w.T
    assert_alike(tiled(w, x), tuple(map(np.float32, want)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, tokens",
    [
        ("gpt2", PART_OF_A_ROW),
        ("qwen3_5", PART_OF_A_ROW),
        ("gemma4", PART_OF_A_ROW),
        ("ministral3", TWO_ROWS),
        ("gpt_oss", TWO_ROWS),
        ("gemma4_moe", PART_OF_A_ROW),
    ],
)
def test_the_loss_and_its_gradients_are_those_without_tiles(name, tokens):
    model, batch = llm.describe(TINY[name]), packed(LENGTHS)
    got, want = (gradients(model.loss, weights(model), batch, n) for n in (tokens, ALL))
    assert_alike(got, want)


@pytest.mark.slow
def test_so_are_logits_and_the_gradients_of_log_probs():
    model = llm.describe(TINY["gemma3"])
    params, batch = weights(model), packed(LENGTHS)
    batch["targets"] = np.abs(batch["targets"])
    loss = lambda params, batch: jnp.sin(model.log_probs(params, batch).sum(1)).sum()

    def results(tokens):
        with tiles_of(tokens):
            logits = model.logits(params, batch["tokens"])
        return logits, gradients(loss, params, batch, tokens)

    assert_alike(results(TWO_ROWS), results(ALL))


@pytest.mark.parametrize("shape", [(1024, 1), (1, 1024)], ids=["rows", "tokens"])
def test_a_bfloat16_gradient_does_not_stall_at_256_tiles(shape):
    """All tokens are alike, so the mean gradient is that of one."""
    model, one = llm.describe(LLAMA | {"num_hidden_layers": 1}), packed([[1]])
    batch = {key: np.broadcast_to(x, shape) for key, x in one.items()}
    batch["segments"] = np.arange(1024, dtype="i4").reshape(shape)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights(model))
    got = gradients(model.loss, params, batch, tokens=1)[1]
    want = gradients(model.loss, jax.tree.map(np.float32, params), one, tokens=1)[1]
    pairs = [(x["head"], *(x["blocks"][k] for k in ("value", "mlp_in"))) for x in (got, want)]
    for g, w in zip(*map(jax.tree.leaves, pairs), strict=True):
        np.testing.assert_allclose(np.float32(g), w, 0, 0.05 * np.abs(w).max())


@functools.cache
def untiled_step(kv_heads):
    model, batch = llm.describe(LLAMA | {"num_key_value_heads": kv_heads}), packed(LENGTHS * 2)
    return model, batch, gradients(model.loss, weights(model), batch, ALL)


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.devices(4)
def test_cudnn_gets_each_devices_own_tile_in_the_form_that_it_needs(kv_heads, monkeypatch):
    """JAX fails to partition cuDNN's call where only some of a mesh's axes are manual."""
    ran, plain = [], jax.nn.dot_product_attention

    def library(query, key, value, mask, is_causal, implementation):
        assert jax.sharding.get_abstract_mesh().are_all_axes_manual
        assert key.shape[::2] == (1, 1)
        jax.debug.callback(lambda: ran.append(mask is None))
        return plain(query, key, value, mask=mask, is_causal=is_causal)

    monkeypatch.setattr(jax.nn, "dot_product_attention", library)
    monkeypatch.setattr(trials.Contest, "choose", lambda self, wanted, *_: wanted or self.plain)
    monkeypatch.setattr(xla_gpu, "CUDNN_SKIPS_MASK_GRADIENT", True)
    model, batch, want = untiled_step(kv_heads)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))):
        got = gradients(model.with_attention("cudnn").loss, weights(model), batch, tokens=11)
    assert_alike(got, want)
    jax.effects_barrier()
    assert set(ran) == {True, False}


@pytest.mark.parametrize(
    "transfer, shape, tokens",
    [
        ("direct", (1, 1), PART_OF_A_ROW),
        ("direct", (2, 1), TWO_ROWS),
        ("pinned", (2, 2), PART_OF_A_ROW),
    ],
)
def test_a_streamed_step_is_the_same_on_any_route_and_mesh(transfer, shape, tokens):
    model, batch, (loss, want) = untiled_step(2)
    params, devices = weights(model), np.array(jax.devices()[: np.prod(shape)])
    if devices.size < np.prod(shape):
        pytest.skip(f"it needs {np.prod(shape)} devices")
    options = {"transfer": transfer, "stream_params": True, "compute_dtype": jnp.float32}
    options["mesh"] = jax.sharding.Mesh(devices.reshape(shape), ("data", "model"))
    if shape[1] > 1:
        split = lambda x: jax.P(None, "model") if x.ndim == 3 else jax.P()
        options["param_specs"] = jax.tree.map(split, params)
    with tiles_of(tokens):
        trainer = jaxoffload.Trainer(model.loss, params, optax.sgd(1024.0), **options)
        assert trainer.step(batch).loss == pytest.approx(float(loss), rel=1e-6)
    assert_alike(jax.tree.map(lambda x, y: (x - y) / 1024, params, trainer.params), want)
    trainer.close()


def traced(model, tokens):
    with tiles_of(tokens):
        return jax.jit(lambda *x: jax.grad(model.loss)(*x)).trace(model.shapes(), packed(LENGTHS))


@pytest.mark.parametrize("tokens", [TWO_ROWS, PART_OF_A_ROW])
def test_backward_keeps_one_input_a_layer_and_recomputes_it_once(tokens):
    model = llm.describe(TINY["qwen3_5"])  # Two periods of two layers, and one more.
    eqns = jaxprs.equations(traced(model, tokens).jaxpr)
    scans = [eqn for eqn in eqns if eqn.primitive.name == "scan"]
    rows = (len(LENGTHS), 11)
    kept = [x.aval.shape for eqn in scans for x in eqn.outvars if x.aval.shape[1:3] == rows]
    assert [x for x in kept if len(x) == 4] == [(2, *rows, WIDTH)] * 2 + [(1, *rows, WIDTH)]

    texts = (traced(llm.describe(LLAMA), n).lower().as_text() for n in (tokens, ALL))
    with_tiles, without = (text.count("dot_general") for text in texts)
    assert with_tiles == without


def plan(model, rows, length, **options):
    batch = {key: jax.ShapeDtypeStruct((rows, length), x.dtype) for key, x in packed([[1]]).items()}
    options |= {"gpu": "rtx4090", "transfer": "direct", "stream_params": True, "quiet": True}
    loss = model.with_attention("blockwise").loss
    return jaxoffload.plan(loss, model.shapes(), jaxoffload.cpu_adamw(), batch, **options)


@pytest.mark.compiler
@pytest.mark.slow
def test_a_further_row_costs_a_device_little_more_than_its_layers_inputs():
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 9000}
    model = llm.describe(LLAMA | sizes)
    with tiles_of(1024, width=512, chunk=4096):
        few, many = (plan(model, 2 * rows, 1024, devices=2) for rows in (4, 20))
        offloaded = plan(model, 40, 1024, devices=2, offload_activations=True)
    assert few.late_gradients == many.late_gradients == ()
    hidden_states = 16 * 1024 * 512 * 2
    assert many.device_bytes - few.device_bytes <= (model.config.layers + 6) * hidden_states
    assert offloaded.bytes_down - many.bytes_down == estimate.kept_bytes(
        model, 20, 1024, "bfloat16"
    )

    # Nothing is gathered but weights, and nothing is reduced within the loop over a layer's tiles.
    assert not re.search(r"\[40,1024|\[40960", many.hlo)
    reductions = re.findall(
        r"(?:all-reduce|reduce-scatter)(?:-start)?\(.*op_name=\"(.*?)\"", many.hlo
    )
    assert reductions and all(name.count("while/body") <= 1 for name in reductions)


@pytest.mark.compiler
@pytest.mark.slow
def test_a_row_of_131072_tokens_fits_and_the_estimate_is_a_little_high():
    model = llm.describe(LLAMA3_8B)
    with jax.default_matmul_precision("default"):
        result = plan(model, 1, 2**17, offload_activations=True)
    assert result.late_gradients == () and result.device_bytes <= 15 * 2**30
    use = estimate.device_use(
        model, 1, 2**17, Layout("bfloat16", "int8", "direct", True, 1, 1, True)
    )
    assert 1 <= use.on_device() / (result.device_bytes - result.ring_bytes) <= 1.3
