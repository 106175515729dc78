"""What the families need beyond their logits: stacks, the delta net, and the rest of a folder."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import command
import llm_models
from benchmarks.shapes import SHAPES
from jaxoffload import llm
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import forecast
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.llm.hub import documents, exporting
from jaxoffload.llm.network import delta_net
from llm_models import DELTA, FULL, GEMMA3, QWEN3_5, TINY, contents


@given(st.lists(st.sampled_from([DELTA, FULL]), min_size=1, max_size=6), st.data())
def test_the_scans_run_each_layer_once_and_in_order(pattern, data):
    types = (pattern * 40)[: data.draw(st.integers(1, 40))]
    config = llm.describe(QWEN3_5 | {"num_hidden_layers": len(types), "layer_types": types}).config
    periods = (zip(*(stack.numbers for stack in scan), strict=True) for scan in config.scans)
    assert [n for scan in periods for period in scan for n in period] == [*range(len(types))]
    assert all(len({types[n] for n in numbers}) == 1 for numbers in config.stacks.values())
    assert len(config.stacks) < 2 * len(pattern)


def test_layers_that_differ_only_in_what_they_see_share_one_stack():
    config = llm.describe(GEMMA3 | {"num_hidden_layers": 62, "sliding_window_pattern": 6}).config
    assert config.stacks == {"blocks": range(62)}


@pytest.mark.parametrize("name", TINY)
def test_only_matrices_decay(name):
    model = llm.describe(TINY[name])
    decays = jax.tree.leaves(model.decays(model.shapes()))
    for (_, [(name, shape, _), *_]), decayed in zip(model.parts(), decays, strict=True):
        assert decayed == (len(shape) >= 2 and not name.endswith("bias")), name


def delta_rule_in_float64(query, key, value, log_decay, strength, first):
    """Of one row, a token at a time."""
    unit = lambda x: (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)).repeat(2, 1)
    query, key, outs = unit(query.astype(float)) / key.shape[-1] ** 0.5, unit(key.astype(float)), []
    for t in range(len(query)):
        if first[t] == t:
            state = np.zeros((value.shape[1], key.shape[-1], value.shape[-1]))
        state = state * np.exp(log_decay[t].astype(float))[:, None, None]
        error = value[t] - np.einsum("hk,hkv->hv", key[t], state)
        state = state + np.einsum("hk,h,hv->hkv", key[t], strength[t], error)
        outs.append(np.einsum("hk,hkv->hv", query[t], state))
    return np.stack(outs)


PLAIN = delta_net.IMPLEMENTATIONS["plain"]
mix = jax.jit(PLAIN)


@given(
    starts=st.sets(st.integers(1, 149) | st.sampled_from([63, 64, 65, 128]), max_size=5),
    fastest=st.sampled_from([1e-3, 1.0, 300.0]),
    is_repetitive=st.booleans(),
)
def test_the_delta_net_starts_afresh_at_each_example(starts, fastest, is_repetitive):
    """Equal keys are the hardest case for the triangular system."""
    rng, index = np.random.default_rng(0), np.arange(150)
    query, key = rng.standard_normal((2, 150, 2, 8), "f4")
    key = key[[0] * 150] if is_repetitive else key
    log_decay = np.float32(-np.exp(rng.uniform(np.log(1e-4), np.log(fastest), (150, 4))))
    first = np.maximum.accumulate(np.where(np.isin(index, list(starts)), index, 0))
    value, strength = rng.standard_normal((150, 4, 5), "f4"), rng.random((150, 4), "f4") ** 0.2
    operands = query, key, value, log_decay, strength, first
    got = mix(*(x[None] for x in operands))[0]
    np.testing.assert_allclose(got, delta_rule_in_float64(*operands), 0, 1e-5, equal_nan=False)


def test_the_delta_net_keeps_one_float32_state_for_each_span(monkeypatch):
    monkeypatch.setattr(delta_net, "SPAN_TOKENS", 64)

    def saved(length):
        vectors = jnp.ones((1, length, 2, 16), jnp.bfloat16)
        rest = -jnp.ones((1, length, 2)), jnp.ones((1, length, 2)), jnp.zeros((1, length), "i4")
        backward = lambda x: jax.vjp(lambda x: PLAIN(x, x, x, *rest), x)[1]
        return jax.tree.leaves(jax.eval_shape(backward, vectors))

    sizes = [sum(x.size for x in saved(64 * chunks)) for chunks in (2, 4, 6)]
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] < 2 * 2 * (16 * 16 + 4 * 64 * 16)
    assert [x.dtype for x in saved(256) if x.shape == (4, 1, 2, 16, 16)] == [np.float32]


@pytest.mark.parametrize(
    "name, prefix, others",
    [
        ("qwen3_5", "model.language_model.", ["model.visual.a", "mtp.fc.weight"]),
        ("gemma3", "language_model.model.", ["vision_tower.a"]),
        ("gemma3", "model.language_model.", ["model.vision_tower.a"]),
        (
            "gemma4",
            "model.language_model.",
            ["model.language_model.layers.5.self_attn.k_proj.weight"],
        ),
    ],
)
def test_an_export_passes_on_all_that_is_not_the_text_model(name, prefix, others, tmp_path):
    model, source = llm.describe(TINY[name]), tmp_path / "source"
    llm.export(source, model, llm_models.weights(model), llm_models.tokenizer(), dtype="bfloat16")
    stored = safetensors.numpy.load_file(source / "model.safetensors")
    stored = {key.replace(model.storage.naming.prefix, prefix): x for key, x in stored.items()}
    stored[f"{prefix}norm.weight"] = np.linspace(1, 2, 16, dtype="f4")  # As Qwen's decays are.
    stored |= {key: np.arange(6).reshape(2, 3).astype(jnp.bfloat16) for key in others}
    stored |= {"model.audio_tower.limit": np.array(np.inf, "f4"), "ids": np.arange(3)}
    safetensors.numpy.save_file(stored, source / "model.safetensors", {"format": "pt"})
    (source / "preprocessor_config.json").write_bytes(b'{ "size":\r\n8 }')

    model, params, tokenizer = llm.load(source)
    exporting.write_description(
        tmp_path / "description", model, documents.of_tokenizer(model, tokenizer)
    )
    params, before = jax.tree.map(np.asarray, params), contents(source)
    shutil.rmtree(source)
    model, tokenizer = exporting.read_description(tmp_path / "description")
    for _ in range(2):  # The second replaces the first.
        exporting.write(tmp_path / "export", model, params, tokenizer)
    after = contents(tmp_path / "export")
    for file in ("model.safetensors", "preprocessor_config.json", "chat_template.jinja"):
        assert after[file] == before[file], file


def test_a_stray_tensor_within_a_wrapped_text_model_is_refused(tmp_path):
    model = llm.describe(TINY["gemma3"])
    llm.export(tmp_path, model, model.random_params(), llm_models.tokenizer())
    stored = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
    safetensors.numpy.save_file(stored | {"language_model.model.extra": np.ones(1, "f4")}, path)
    with pytest.raises(llm.InputError, match=r"model\.extra, which is no part"):
        llm.load(tmp_path)


def test_phi3s_pointer_to_its_own_code_is_neither_followed_nor_exported(tmp_path):
    model = llm.describe(TINY["phi3"] | {"auto_map": {"AutoConfig": "code.Config"}})
    llm.export(tmp_path, model, model.random_params(), llm_models.tokenizer())
    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.slow
def test_layers_of_several_kinds_stream_on_the_pinned_route_too(tmp_path):
    model = llm.describe(QWEN3_5 | {"num_hidden_layers": 3, "layer_types": [DELTA, DELTA, FULL]})
    llm.export(tmp_path / "model", model, model.random_params(), llm_models.tokenizer())
    (data := tmp_path / "data.txt").write_text("The tide turns at noon.")
    flags = {"model": tmp_path / "model", "data": data, "steps": 3, "learning_rate": 0.01}
    for route in ("pinned", "direct"):
        command.run("finetune", "--stream-params", **flags, transfer=route, output=tmp_path / route)
    losses = [[x["loss"] for x in command.metrics(tmp_path / y)] for y in ("pinned", "direct")]
    assert losses[0] == pytest.approx(losses[1], 1e-5) and losses[0][-1] < 0.95 * losses[0][0]


def planned(document):
    settings = Settings("", gpu="rtx4090", accumulate=1, stream_params=True, transfer="direct")
    return forecast.forecast(Job(llm.describe(document), settings, 8, 4096)).plan


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("name, rows", [("qwen3-30b-a3b", 64), ("gpt-oss-20b", 32)])
def test_a_mixture_of_experts_fits_an_rtx_4090_with_a_disk(name, rows):
    settings = Settings(
        "", gpu="rtx4090", host_memory=62 << 30, state_dir="absent/state", json=True
    )
    found = forecast.forecast(Job(llm.describe(SHAPES[name]), settings, rows, 4096))
    assert found.plan.fits and found.plan.device_bytes <= 21 << 30 and not found.plan.late_gradients
    assert found.as_json()["tokens_per_second"] >= 2000


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", llm_models.LARGE)
def test_real_shapes_fit_an_rtx_4090_and_a_vocabulary_costs_only_its_table(name):
    plan = planned(document := llm_models.LARGE[name])
    assert plan.fits_device and not plan.late_gradients
    if "Gemma" in name:
        few_words = planned(document | {"vocab_size": 4096})
        assert plan.device_bytes - few_words.device_bytes <= 2 * 262_208 * 3840
