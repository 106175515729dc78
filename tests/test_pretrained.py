import dataclasses
import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import corpus
import gpt
import pretrained
from support import ROOT, assert_same_bits, run_python

CONFIG = gpt.Config(2, 16, 2, context=32, vocabulary=256)
TEXT = "Où est la bibliothèque?\t\x00 \xad 图书馆\n"


def random_params(config=CONFIG):
    rng = np.random.default_rng(0)
    draw = lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32)
    return jax.tree.map(draw, gpt.GPT(config).shapes())


def load(folder):
    model, params, tokenizer = pretrained.load(str(folder))
    return model, jax.tree.map(np.asarray, params), tokenizer


def logits(model, params, tokens):
    return np.asarray(jax.jit(model.apply)({"params": params}, tokens))


@pytest.fixture
def folder(tmp_path):
    pretrained.export(tmp_path / "model", CONFIG, random_params(), corpus.Bytes())
    return tmp_path / "model"


def test_an_export_comes_back_whole_in_one_file_or_many(folder, monkeypatch):
    for limit, is_sharded in [(4000, True), (1 << 20, False)]:
        monkeypatch.setattr(pretrained, "SHARD_BYTES", limit)
        pretrained.export(folder, CONFIG, random_params(), corpus.Bytes())
        assert (len(list(folder.glob("model*"))) > 1) == is_sharded
        model, params, tokenizer = load(folder)
        assert model.config == CONFIG
        assert_same_bits(params, random_params())
    assert tokenizer.encode(TEXT).tolist() == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


def test_a_tokenizer_as_vocabulary_and_merges(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    del vocabulary["y"], vocabulary["z"]
    (folder / "vocab.json").write_text(json.dumps(vocabulary | {"ab": 121, "<|endoftext|>": 122}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    (folder / "tokenizer.json").unlink()
    assert load(folder)[2].encode("abc<|endoftext|>").tolist() == [121, 99, 122]


def test_a_loop_of_layers_exports_the_same_function(tmp_path):
    config = dataclasses.replace(CONFIG, scan=False)
    pretrained.export(tmp_path, config, params := random_params(config), corpus.Bytes())
    tokens = np.arange(32)[None]
    want = logits(gpt.GPT(config), params, tokens)
    np.testing.assert_allclose(logits(*load(tmp_path)[:2], tokens), want, atol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_tensors_without_the_prefix(folder, dtype):
    tensors = safetensors.numpy.load_file(path := folder / pretrained.WEIGHTS)
    narrow = {k.removeprefix("transformer."): v.astype(dtype) for k, v in tensors.items()}
    safetensors.numpy.save_file(narrow, path)
    want = jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), random_params())
    assert_same_bits(load(folder)[1], want)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "llama"}, "of type 'llama'"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"n_head": None}, "n_head=None"),
        ({"n_layer": 3}, r"lacks the tensor h\.2\."),
        ({"n_positions": 64}, r"wpe.weight of .* has shape \(32, 16\), not \(64, 16\)"),
        ({"vocab_size": 100}, "more tokens than its model"),
    ],
)
def test_another_architecture_is_named(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(corpus.InputError, match=message):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-50])
    with pytest.raises(corpus.InputError, match=f"{file} is damaged"):
        load(folder)
    (folder / file).unlink()
    with pytest.raises(corpus.InputError, match="has no"):
        load(folder)


def test_an_export_never_replaces_someone_elses_model(folder):
    (folder / "config.json").write_text("{}")
    with pytest.raises(corpus.InputError, match="would overwrite"):
        pretrained.export(folder, CONFIG, random_params(), corpus.Bytes())
    assert (folder / "config.json").read_text() == "{}"


def test_no_network_gets_one_line(tmp_path):
    script, offline = ROOT / "examples/train_gpt_flax.py", {"HF_HUB_OFFLINE": "1"}
    flags = ["--init-from", "openai-community/gpt2"]
    result = run_python(script, *flags, check=False, HF_HUB_CACHE=str(tmp_path), **offline)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: cannot reach the Hugging Face hub")
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_fine_tuning_from_a_folder_to_a_folder(folder, tmp_path):
    flags = ["--init-from", folder, "--export", tmp_path / "tuned", "--steps", 1]
    run_python(ROOT / "examples/train_gpt_flax.py", *flags, "--sample-tokens", 0)
    moved = np.abs(load(tmp_path / "tuned")[1]["positions"] - random_params()["positions"])
    assert np.median(moved) == pytest.approx(5e-5, rel=0.05)  # Adam's first step is its rate.


@pytest.mark.transformers
@pytest.mark.parametrize("name", ["openai-community/gpt2", "ours", "their shards"])
def test_logits_agree_with_transformers_both_ways(name, folder, tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def assert_agree(source):
        tokens = np.array([AutoTokenizer.from_pretrained(source)(TEXT[:24])["input_ids"]])
        assert tokens[0].tolist() == tokenizer.encode(TEXT[:24]).tolist()
        with torch.no_grad():
            want = AutoModelForCausalLM.from_pretrained(source)(torch.tensor(tokens)).logits
        np.testing.assert_allclose(logits(model, params, tokens), want, rtol=0, atol=1e-3)

    if name == "their shards":
        theirs = AutoModelForCausalLM.from_pretrained(folder)
        (folder / pretrained.WEIGHTS).unlink()
        theirs.save_pretrained(folder, max_shard_size="5KB")
    source = name if "/" in name else folder
    model, params, tokenizer = load(source)
    assert_agree(source)

    params["positions"] = params["positions"] * np.float32(1.1)
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 200 << 20)
    pretrained.export(tmp_path / "exported", model.config, params, tokenizer)
    assert_agree(tmp_path / "exported")
