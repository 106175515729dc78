"""Loading and export: what comes back, what is refused, and whose files are touched."""

import errno
import importlib
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import jaxoffload
import llm_models
from jaxoffload import llm
from jaxoffload.checkpoint.files import locked
from jaxoffload.llm import lazy
from jaxoffload.llm.hub import exporting
from jaxoffload.llm.hub.source import INDEX, WEIGHTS
from llm_models import CHAT, GPT2, LLAMA, LLAMA3_ROPE, contents, read, weights
from support import assert_same_bits, run_code

MODEL, TOKENIZER = llm.describe(LLAMA), llm_models.tokenizer()
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def export(folder, seed=0, model=MODEL, **options):
    llm.export(folder, model, weights(model, seed), TOKENIZER, **options)
    return folder


def edit(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.fixture
def folder(tmp_path):
    return export(tmp_path / "model")


@pytest.mark.parametrize("document", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_an_export_comes_back_whole_in_one_file_or_many(document, tmp_path):
    model = llm.describe(document)
    for seed, shard_bytes in enumerate([4000, None]):
        export(tmp_path, seed, model, shard_bytes=shard_bytes)
        assert (len(list(tmp_path.glob("model*"))) > 1) == bool(shard_bytes)
        assert_same_bits(read(tmp_path), weights(model, seed))
    loaded, _, tokenizer = llm.load(tmp_path)
    assert loaded == model == llm.describe(tmp_path) == llm.describe(tmp_path / "config.json")
    assert tokenizer.generation == TOKENIZER.generation
    assert tokenizer.chat_template == TOKENIZER.chat_template
    assert tokenizer.eos_ids == (256, 7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_an_export_keeps_the_stored_dtype(dtype, tmp_path):
    edit(export(tmp_path / "a", dtype=dtype) / "config.json", {"dtype": "float32"})
    llm.export(tmp_path / "b", *llm.load(tmp_path / "a"))
    assert (tmp_path / "b" / WEIGHTS).read_bytes() == (tmp_path / "a" / WEIGHTS).read_bytes()
    assert llm.describe(tmp_path / "b").stored_dtype == dtype
    want = jax.tree.map(lambda x: x.astype(dtype).astype("f4"), weights(MODEL))
    assert_same_bits(read(tmp_path / "b"), want)


@pytest.fixture(scope="module")
def lazy_weights(tmp_path_factory):
    return llm.load(export(tmp_path_factory.mktemp("model")))[1]


@given(index=st.slices(300) | st.integers(-2, 1))
def test_a_lazy_weight_is_indexed_like_an_array(lazy_weights, index):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "PIECE", 1000)
        pick = lambda tree: jax.tree.map(lambda leaf: leaf[index], tree)
        assert_same_bits(pick(lazy_weights), pick(weights(MODEL)))


def test_neither_loading_nor_export_holds_the_model(tmp_path):
    model = llm.describe(LLAMA | {"num_hidden_layers": 16, "intermediate_size": 8192})
    params = model.random_params()
    tracemalloc.start()
    llm.export(tmp_path / "a", model, params, TOKENIZER, shard_bytes=1 << 20)
    llm.export(tmp_path / "b", *llm.load(tmp_path / "a"), shard_bytes=1 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(4 * leaf.size for leaf in jax.tree.leaves(params)) / 4
    assert_same_bits(read(tmp_path / "b"), params)


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path):
    model = llm.describe(LLAMA | {"tie_word_embeddings": True})
    tensors = safetensors.numpy.load_file(path := export(tmp_path, model=model) / WEIGHTS)
    assert HEAD not in tensors
    embedding = {EMBEDDING: (matrix := tensors.pop(EMBEDDING))}
    for others in (tensors, tensors | embedding):
        safetensors.numpy.save_file(others | {HEAD: matrix.copy()}, path)
        assert_same_bits(read(tmp_path), weights(model))
    safetensors.numpy.save_file(tensors | embedding | {HEAD: matrix[1:].copy()}, path)
    with pytest.raises(llm.InputError, match=r"lm_head\.weight of .* has shape \(269, 16\)"):
        llm.load(tmp_path)


def test_names_without_the_prefix_and_old_buffers(folder):
    tensors = safetensors.numpy.load_file(folder / WEIGHTS)
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(2)
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(bare, folder / WEIGHTS)
    assert_same_bits(read(folder), weights(MODEL))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"score.weight": np.ones(2, "f4")}, r"has the tensor .*score\.weight"),
        ({"model.layers.1.self_attn.q_proj.bias": np.ones(16, "f4")}, r"q_proj\.bias, which is no"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones(1, "f4")}, r"tensor model\.layers\.2\."),
        ({HEAD: None}, r"lacks the tensor lm_head\.weight"),
        ({HEAD: np.ones((16, 270), "f4")}, r"shape \(16, 270\), not \(270, 16\)"),
        ({HEAD: np.ones((270, 16), "i1")}, "stored as I8"),
        ({"norm.weight": np.ones(16, "f4")}, r"norm\.weight twice"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named(folder, change, message):
    tensors = safetensors.numpy.load_file(folder / WEIGHTS) | change
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS
    )
    with pytest.raises(llm.InputError, match=message):
        llm.load(folder)


QWEN = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gemma"}, "of type 'gemma'"),
        ({"model_type": ["llama"]}, "of type"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"sliding_window": 8}, "sliding_window=8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0, "mscale": 1.0}}, "mscale=1.0"),
        ({"model_type": "deepseek_v3"}, "'deepseek_v3'; supported are"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "more than its num_local_experts=8"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv=8.0"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "is not valid"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "num_experts=None"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"sliding_window": 3}}},
            "per_layer_config",
        ),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3"}, "no text_config"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 3}, "linear_num_key_heads=3"),
        ({"model_type": "phi3", "resid_pdrop": 0.1}, "resid_pdrop=0.1"),
        ({"rope_scaling": {"factor": 2}}, "factor=2 for its RoPE"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_scaling": LLAMA3_ROPE | {"factor": -1.0}}, "factor=-1.0"),
        ({"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 4.0}}, "does not exceed"),
        ({"configuration_files": ["config.4.0.json"]}, "configuration_files"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        (QWEN | {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000, .* 1 to 4,096"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"rope_theta": float("nan")}, "rope_theta=nan"),
        ({"hidden_size": "16"}, "hidden_size='16'"),
        ({"intermediate_size": None}, "intermediate_size.*None"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3, which does not divide"),
        ({"head_dim": 3}, "head_dim=3"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings.*'false'"),
        (QWEN | {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, message):
    with pytest.raises(llm.InputError, match=message):
        llm.describe(LLAMA | change)


@pytest.mark.parametrize(
    "change, window",
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        (QWEN | {"use_sliding_window": False, "max_window_layers": 1}, None),
        (QWEN | {"max_window_layers": 2}, None),
        (QWEN | {"max_window_layers": 0}, 5),
        (QWEN | {"layer_types": ["sliding_attention"] * 2}, 5),
    ],
)
def test_the_window(change, window):
    assert {layer.window for layer in llm.describe(LLAMA | change).config.all_layers} == {window}


def test_both_spellings_of_rope_agree():
    older = llm.describe(LLAMA | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}).config
    newer = llm.describe(LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}}).config
    assert older == newer != llm.describe(LLAMA | {"rope_theta": 5e5}).config


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", WEIGHTS])
def test_a_damaged_or_missing_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-50])
    with pytest.raises(llm.InputError, match=f"{file} is damaged"):
        llm.load(folder)
    (folder / file).unlink()
    with pytest.raises(llm.InputError, match=f"has no {file}"):
        llm.load(folder)


def test_an_index_names_only_safetensors_beside_it(folder):
    outside = (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    for file in (f"../{WEIGHTS}", str(outside), "pytorch_model.bin", 3):
        (folder / INDEX).write_text(json.dumps({"weight_map": {HEAD: file}}))
        with pytest.raises(llm.InputError, match="no safetensors file beside it"):
            llm.load(folder)


def test_lazy_weights_notice_that_their_file_was_replaced(folder):
    model, params, tokenizer = llm.load(folder)
    llm.export(folder, model, params, tokenizer, dtype=jnp.bfloat16)
    with pytest.raises(llm.InputError, match="has changed since"):
        np.asarray(params["head"])


def test_only_the_needed_files_are_asked_of_the_hub(tmp_path, monkeypatch):
    remote, snapshot = export(tmp_path / "remote", shard_bytes=20000), tmp_path / ("a" * 40)
    needed = set(contents(remote)) - {exporting.CHECKSUMS}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (remote / name).touch()
    snapshot.mkdir()

    def download(name, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy2(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert llm.describe("some/model") == MODEL
    assert list(contents(snapshot)) == ["config.json"]
    assert llm.load_tokenizer("some/model").size == 257 and not list(snapshot.glob("model*"))
    assert_same_bits(read("some/model"), weights(MODEL))
    assert set(contents(snapshot)) == needed


def test_the_hubs_cache_serves_offline(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(llm.InputError, match="cannot reach the Hugging Face hub"):
        llm.load("some/model")
    with pytest.raises(llm.InputError, match="neither a folder nor a model"):
        llm.load(tmp_path / "absent")
    shutil.copytree(folder, tmp_path / "models--some--model/snapshots" / ("a" * 40))
    (tmp_path / "models--some--model/refs").mkdir()
    (tmp_path / "models--some--model/refs/main").write_text("a" * 40)
    assert_same_bits(read("some/model"), weights(MODEL))


def test_text_and_chats():
    texts = ["图书馆 \x00<|endoftext|>", ""]
    ids = TOKENIZER.encode_batch(texts)
    assert ids[0].tolist() == TOKENIZER.encode(texts[0]).tolist() and ids[0][-1] == 256
    assert list(map(TOKENIZER.decode, ids)) == texts
    text = TOKENIZER.render_chat(CHAT[:1], add_generation_prompt=True)
    assert text == "user: Où?<|endoftext|>assistant:"
    with pytest.raises(llm.InputError, match="template fails: no tools here"):
        TOKENIZER.render_chat([{"role": "tool", "content": ""}])
    with pytest.raises(llm.InputError, match="no chat template"):
        llm.Tokenizer(TOKENIZER.document).render_chat(CHAT)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", WEIGHTS, "model-00001-of-00002.safetensors"]
)
def test_an_export_never_replaces_what_it_did_not_write(folder, file):
    (folder / file).write_text("{}")
    before = contents(folder)
    for attempt in (llm.require_exportable, export):
        with pytest.raises(llm.InputError, match=f"would overwrite .*{file}"):
            attempt(folder)
    assert contents(folder) == before
    with pytest.raises(llm.InputError, match="cannot export to"):
        llm.require_exportable(folder / file)


def test_a_failed_export_leaves_the_earlier_one(folder, monkeypatch):
    before, params = contents(folder), weights(MODEL)
    with pytest.raises(llm.InputError, match=r"params\['head'\] has shape"):
        llm.export(folder, MODEL, params | {"head": params["head"].T}, TOKENIZER)
    with pytest.raises(llm.InputError, match=r"lm_head\.weight has values too large for float16"):
        llm.export(folder, MODEL, params | {"head": params["head"] * 1e6}, TOKENIZER, dtype="f2")
    with (
        locked(folder / exporting.LOCK, OSError()),
        pytest.raises(llm.InputError, match="another process"),
    ):
        export(folder)

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", fill_the_disk)
    with pytest.raises(llm.InputError, match="No space left"):
        export(folder, seed=1)
    assert contents(folder) == before


def test_a_kill_at_any_moment_leaves_no_mixed_model_and_no_obstacle(tmp_path, monkeypatch):
    folder, moments, replace = export(tmp_path / "model", shard_bytes=30000), [], Path.replace
    for name in ("notes.txt", "model-best.safetensors"):
        (folder / name).write_text("theirs")

    def copy_then_replace(path, target):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_replace)
        export(folder, seed=1, shard_bytes=30000)
    assert_same_bits(read(moments[0]), weights(MODEL, 0))
    assert_same_bits(read(moments[-1]), weights(MODEL, 1))
    assert len(moments) > 6 and not any((m / "config.json").exists() for m in moments[1:-1])
    want = contents(export(folder, seed=2))
    assert want["notes.txt"] == want["model-best.safetensors"] == b"theirs" and INDEX not in want
    for moment in moments:
        assert contents(export(moment, seed=2)) == want


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(
        ImportError, match=r'transformers, jinja2: pip install "jaxoffload\[llm\]"$'
    ):
        importlib.reload(jaxoffload.llm)


@pytest.mark.slow
def test_the_core_imports_none_of_the_extra():
    run_code("""
        import sys, jaxoffload
        assert not {"huggingface_hub", "tokenizers", "transformers"} & set(sys.modules)
        assert jaxoffload.llm.load and "transformers" not in sys.modules
    """)
