import dataclasses
import functools
import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import files
import gpt
import train_gpt_flax
from jaxoffload.llm import InputError
from jaxoffload.llm.hub import exporting
from llm_models import LLAMA
from support import assert_same_bits, quick_compiles

CONFIG = gpt.Config(2, 16, 2, context=32, vocabulary=256)
WEIGHTS = "model.safetensors"
TEXT = "Où est la bibliothèque?\t\x00 \xad 图书馆\n"


@functools.cache
def random_params(config=CONFIG):
    rng = np.random.default_rng(0)
    draw = lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32)
    return jax.tree.map(draw, gpt.GPT(config).shapes())


def load(folder):
    model, params, tokenizer = gpt.load(str(folder))
    return model, jax.tree.map(np.asarray, params), tokenizer


def logits(model, params, tokens):
    with quick_compiles():
        return np.asarray(jax.jit(model.apply)({"params": params}, tokens))


@pytest.fixture
def folder(tmp_path):
    gpt.export(tmp_path / "model", CONFIG, random_params(), files.Bytes())
    return tmp_path / "model"


def test_an_export_comes_back_whole_in_one_file_or_many(folder, monkeypatch):
    for limit, is_sharded in [(4000, True), (1 << 20, False)]:
        monkeypatch.setattr(gpt, "SHARD_BYTES", limit)
        gpt.export(folder, CONFIG, random_params(), files.Bytes())
        assert (len(list(folder.glob("model*"))) > 1) == is_sharded
        model, params, tokenizer = load(folder)
        assert model.config == CONFIG
        assert_same_bits(params, random_params())
    assert tokenizer.encode(TEXT).tolist() == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


def as_vocabulary_and_merges(folder):
    """The older files of a tokenizer, with ids up to 252."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    vocabulary = {text: i for text, i in vocabulary.items() if i < 253 and text not in "xyz"}
    vocabulary |= {"<pad>": 120, "ab": 121, "<|endoftext|>": 122}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()


def test_a_tokenizer_as_vocabulary_and_merges(folder):
    as_vocabulary_and_merges(folder)
    assert load(folder)[2].encode("abc<|endoftext|>").tolist() == [121, 99, 122]


ROLES = {"eos_token": "<end>", "pad_token": "<pad>", "additional_special_tokens": ["<user>"]}
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}"
ADDED = {"<user>": 253, "<end>": 254, "né": 255}
ADDITIONS = {
    "older": {
        "added_tokens.json": ADDED,
        "special_tokens_map.json": ROLES | {"eos_token": {"content": "<end>", "lstrip": False}},
        "tokenizer_config.json": {"chat_template": TEMPLATE},
    },
    "newer": {
        "chat_template.jinja": TEMPLATE,
        "tokenizer_config.json": ROLES
        | {"added_tokens_decoder": {i: {"content": text} for text, i in ADDED.items()}},
    },
}


@pytest.fixture(params=ADDITIONS)
def chat_model(request, folder, tmp_path):
    """A folder with added tokens and a chat template, and its export."""
    as_vocabulary_and_merges(folder)
    for file, content in ADDITIONS[request.param].items():
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    gpt.export(tmp_path / "exported", CONFIG, *load(folder)[1:])
    return folder, tmp_path / "exported"


def test_added_tokens_and_the_chat_template_are_read_and_exported(chat_model):
    for folder in chat_model:
        tokenizer = load(folder)[2]
        assert tokenizer.encode("<user>abné<end><pad>").tolist() == [253, 121, 255, 254, 120]
        assert (ROLES | {"chat_template": TEMPLATE}).items() <= tokenizer.settings.items()
    config = json.loads((folder / "config.json").read_text())
    assert [config[f"{role}_token_id"] for role in ("bos", "eos", "pad")] == [122, 254, 120]


@pytest.mark.transformers
def test_transformers_reads_the_same_chat_from_the_export(chat_model):
    from transformers import AutoTokenizer

    source, exported = map(AutoTokenizer.from_pretrained, chat_model)
    for tokenizer in (source, exported):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "abné"}])["input_ids"]
        assert chat == [253, 121, 255, 254]
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (254, 120)
    assert exported.added_tokens_decoder == source.added_tokens_decoder


@pytest.mark.parametrize("index", [97, 122, 255])
def test_an_added_token_that_cannot_have_its_id_is_named(folder, index):
    as_vocabulary_and_merges(folder)
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": index}))
    with pytest.raises(InputError, match="<new>"):
        load(folder)


def test_the_head_must_be_the_embedding_and_may_stand_for_it(folder):
    tensors = safetensors.numpy.load_file(path := folder / WEIGHTS)
    embedding = {"transformer.wte.weight": (matrix := tensors.pop("transformer.wte.weight"))}
    for others in (tensors, tensors | embedding):
        safetensors.numpy.save_file(others | {"lm_head.weight": matrix.copy()}, path)
        assert_same_bits(load(folder)[1], random_params())
    for head in (np.where(matrix == matrix.max(), 0, matrix), matrix[1:].copy()):
        safetensors.numpy.save_file(tensors | embedding | {"lm_head.weight": head}, path)
        with pytest.raises(InputError, match=r"lm_head\.weight of .* (differs|has shape)"):
            load(folder)


def test_a_loop_of_layers_exports_the_same_function(tmp_path):
    config = dataclasses.replace(CONFIG, scan=False)
    gpt.export(tmp_path, config, params := random_params(config), files.Bytes())
    tokens = np.arange(32)[None]
    want = logits(gpt.GPT(config), params, tokens)
    np.testing.assert_allclose(logits(*load(tmp_path)[:2], tokens), want, atol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_tensors_without_the_prefix(folder, dtype):
    tensors = safetensors.numpy.load_file(path := folder / WEIGHTS)
    narrow = {k.removeprefix("transformer."): v.astype(dtype) for k, v in tensors.items()}
    safetensors.numpy.save_file(narrow, path)
    want = jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), random_params())
    assert_same_bits(load(folder)[1], want)


@pytest.mark.parametrize(
    "change, message",
    [
        (LLAMA, "model_type='llama'"),
        ({"n_inner": 32}, "n_inner=32"),
        ({"layer_norm_epsilon": 0.1}, "layer_norm_epsilon=0.1"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"n_head": None}, "n_head.*None"),
        ({"n_layer": 3}, r"lacks the tensor transformer\.h\.2\."),
        ({"n_positions": 64}, r"wpe.weight of .* has shape \(32, 16\), not \(64, 16\)"),
        ({"vocab_size": 100}, "more tokens than its model"),
    ],
)
def test_another_architecture_is_named(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-50])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        load(folder)
    (folder / file).unlink()
    with pytest.raises(InputError, match="has no"):
        load(folder)


def export_again(folder):
    gpt.export(folder, CONFIG, random_params(), files.Bytes())


@pytest.mark.parametrize(
    "file",
    ["config.json", "tokenizer.json", "model.safetensors", "model-00001-of-00002.safetensors"],
)
def test_an_export_never_replaces_what_it_did_not_write(folder, file):
    (folder / file).write_text("{}")
    with pytest.raises(InputError, match=f"would overwrite .*{file}"):
        export_again(folder)
    assert (folder / file).read_text() == "{}"


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_export_removes_its_stale_shards_and_nothing_else(folder, has_checksums, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gpt, "SHARD_BYTES", 4000)
        export_again(folder)
    if not has_checksums:  # As the example's first release left it.
        (folder / exporting.CHECKSUMS).unlink()
    theirs = {"model-best.safetensors", "model.safetensors.bak"}
    for name in theirs:
        (folder / name).write_text("theirs")
    export_again(folder)
    assert {path.name for path in folder.glob("model*")} == theirs | {WEIGHTS}


def test_an_export_that_transformers_saved_again_is_the_users(folder):
    (folder / exporting.CHECKSUMS).unlink()
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_version": "5.0"}))
    with pytest.raises(InputError, match="would overwrite"):
        export_again(folder)


@pytest.mark.slow
def test_fine_tuning_from_a_folder_to_a_folder(folder, tmp_path):
    flags = ["--init-from", folder, "--export", tmp_path / "tuned", "--steps", 1]
    flags += ["--dtype", "float32", "--batch-size", 2, "--eval-batches", 1]
    with quick_compiles():
        train_gpt_flax.run([*map(str, flags), "--sample-tokens", "0"])
    moved = np.abs(load(tmp_path / "tuned")[1]["positions"] - random_params()["positions"])
    assert np.median(moved) == pytest.approx(5e-5, rel=0.05)  # Adam's first step is its rate.


@pytest.mark.transformers
@pytest.mark.parametrize(
    "name", [pytest.param("openai-community/gpt2", marks=pytest.mark.hub), "ours", "their shards"]
)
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
        (folder / WEIGHTS).unlink()
        theirs.save_pretrained(folder, max_shard_size="5KB")
    source = name if "/" in name else folder
    model, params, tokenizer = load(source)
    assert_agree(source)

    params["positions"] = params["positions"] * np.float32(1.1)
    monkeypatch.setattr(gpt, "SHARD_BYTES", 200 << 20)
    gpt.export(tmp_path / "exported", model.config, params, tokenizer)
    assert_agree(tmp_path / "exported")
