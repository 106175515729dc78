"""The choice of attention on a GPU, with JAX's plain attention in the place of cuDNN's."""

import jax
import jax.numpy as jnp
import pytest

from jaxoffload import llm
from jaxoffload._compat import xla_gpu
from jaxoffload.llm.network import attention, trials
from jaxoffload.llm.triton_kernels import launching
from llm_models import LLAMA, packed, weights
from support import assert_close

MODEL = llm.describe(LLAMA)
PLAIN = jax.nn.dot_product_attention


def forget():
    for cached in (trials._apart, trials._report_once):
        cached.cache_clear()
    trials._passes.clear_cache()


@pytest.fixture
def library(monkeypatch):
    """Call it with what cuDNN is to compute."""

    def install(attend):
        def call(query, key, value, mask, is_causal, implementation):
            assert is_causal and implementation == "cudnn"
            return attend(query, key, value, mask)

        monkeypatch.setattr(jax.nn, "dot_product_attention", call)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(xla_gpu, "CUDNN_SKIPS_MASK_GRADIENT", True)
    monkeypatch.setattr(trials, "TRIAL_LENGTH", 31)
    monkeypatch.setattr(launching, "obstacle", lambda _: "it is left out")
    monkeypatch.setattr(trials.Contest, "seconds", lambda *_: 1.0)
    forget()
    yield install
    forget()


def right(query, key, value, mask):
    return PLAIN(query, key, value, mask=mask, is_causal=True)


def unsupported(*_):
    raise NotImplementedError("The head dim must be <= 128\nand a long log")


def test_a_right_library_is_taken_in_silence_even_within_a_trace(library, caplog):
    library(right)
    chosen = []
    jax.jit(lambda: chosen.extend(MODEL.attention_for(n) for n in (8, 9)))()
    assert chosen == ["cudnn"] * 2 and not caplog.messages


@pytest.mark.parametrize(
    "attend, reason",
    [
        (unsupported, "NotImplementedError: The head dim must be <= 128$"),
        (lambda q, k, v, mask: right(q, k, v, None), "its output was"),
        (lambda q, k, v, mask: right(q, k, v, mask) * (2 if mask is None else 1), "its output was"),
        (lambda q, k, v, mask: right(q, k, v, mask).at[1, 30].set(jnp.nan), "its output was nan"),
        (lambda q, k, v, mask: right(q, jax.lax.stop_gradient(k), v, mask), "key gradient was"),
    ],
)
def test_a_wrong_library_is_refused_with_the_reason(attend, reason, library, caplog):
    library(attend)
    assert MODEL.with_attention("blockwise").attention_for(8) == "blockwise"
    with pytest.raises(llm.InputError, match=reason) as refusal:
        MODEL.with_attention("cudnn").attention_for(8)
    assert not caplog.messages
    assert MODEL.attention_for(8) == MODEL.attention_for(8) == "blockwise"
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert record.message.endswith(str(refusal.value).partition(": ")[2] + ")")


@pytest.mark.parametrize(
    "seconds, winner",
    [
        ((1, 2, 3), "fused"),
        ((1, 0.95, 3), "fused"),
        ((1, 0.5, 3), "cudnn"),
        ((1, 2, 0.5), "blockwise"),
    ],
)
def test_the_quickest_that_is_right_wins_by_a_margin(seconds, winner, library, monkeypatch):
    times = dict(zip(attention.IMPLEMENTATIONS, seconds, strict=True))
    monkeypatch.setattr(trials.Contest, "obstacle", lambda *_: None)
    monkeypatch.setattr(trials.Contest, "seconds", lambda _, name, *__: times[name])
    assert MODEL.attention_for(8) == winner


def test_without_a_gpu_nothing_is_said_unless_cudnn_was_asked_for(library, monkeypatch, caplog):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert MODEL.attention_for(8) == MODEL.attention_for(8, jnp.float32) == "blockwise"
    assert not caplog.messages
    with pytest.raises(llm.InputError, match="JAX sees no GPU"):
        MODEL.with_attention("cudnn").attention_for(8)


@pytest.mark.parametrize(
    "lengths, longest_masked, calls",
    [
        ([[11], [7, 4]], 8, ["causal"]),  # The second row ends in padding.
        ([[11], [4, 7]], 11, ["masked"]),
        ([[11], [4, 7]], 8, []),
    ],
)
def test_rows_of_one_example_need_no_mask_at_any_length(
    lengths, longest_masked, calls, library, monkeypatch
):
    ran = set()

    def noting(query, key, value, mask):
        jax.debug.callback(lambda: ran.add("causal" if mask is None else "masked"))
        return right(query, key, value, mask)

    library(noting)
    monkeypatch.setattr(trials.Contest, "choose", lambda self, wanted, *_: wanted or self.plain)
    monkeypatch.setattr(attention, "CUDNN_MAX_LENGTH", longest_masked)
    for jitted in (llm.model._loss, llm.model._routed):
        jitted.clear_cache()  # An earlier case's trace has another limit.
    batch = packed(lengths)
    batch["weights"][1, 7:] = 0
    batch["weights"][1, 6], batch["targets"][1, 6] = 1, 1
    got, want = (
        jax.jit(jax.value_and_grad(MODEL.with_attention(name).loss))(weights(MODEL), batch)
        for name in ("cudnn", "blockwise")
    )
    assert_close(got, want)
    jax.effects_barrier()
    assert sorted(ran) == calls
