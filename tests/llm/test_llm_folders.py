"""A folder means to us what it means to `transformers`, and so does our export of it."""

import errno
import fcntl
import functools
import json
import os
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import tokenizers

import llm_models
from jaxoffload import llm
from jaxoffload.llm import embeddings, lazy
from jaxoffload.llm.hub import documents, exporting
from jaxoffload.llm.hub.source import CONFIG, GENERATION, INDEX, TOKENIZER, WEIGHTS, Source
from jaxoffload.llm.hub.source import TOKENIZER_CONFIG as SETTINGS
from llm_models import CHAT, GPT2, LLAMA, contents, read, weights
from support import LFS_POINTER, assert_close, assert_same_bits

MODEL, END = llm.describe(LLAMA), "<|endoftext|>"
TEXTS = [f"Où e\u0301 <new>a  12{END} b", " lead\n\n3", ""]


def write(folder, files, model=MODEL, seed=0, **options):
    """An export, changed: None removes a file, and a dict is merged into one."""
    llm.export(folder, model, weights(model, seed), llm_models.tokenizer(), **options)
    (folder / exporting.CHECKSUMS).unlink()
    for name, change in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if change is None:
            path.unlink()
        elif isinstance(change, dict):
            path.write_text(json.dumps(json.loads(contents(folder).get(name, "{}")) | change))
        else:
            path.write_text(change)
    return folder


def piece_tokenizer():
    """Laid out as Llama 2's, whose way of adding a space `LlamaTokenizer` replaces."""
    letters = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{i:02X}>" for i in range(256))]
    pairs = tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, [("▁", "a")])
    inner, steps = tokenizers.Tokenizer(pairs), tokenizers.normalizers
    inner.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    return inner.to_str()


VOCABULARY = json.dumps(llm_models.tokenizer().document["model"]["vocab"])
NAMED = [{"name": "tool_use", "template": "T{{ eos_token }}"}, {"name": "default", "template": "D"}]
FOLDERS = {
    "a template in its own file": {"chat_template.jinja": "J{{ eos_token }}\r\n"},
    "a template for processors": {"chat_template.json": {"chat_template": "P"}},
    "templates in a folder": {
        "chat_template.jinja": "D",
        "additional_chat_templates/tool_use.jinja": "T",
    },
    "templates in a list": {SETTINGS: {"chat_template": NAMED}},
    "older files": {
        "added_tokens.json": {"<new>": 257},
        "special_tokens_map.json": {"eos_token": {"content": "<new>"}},
    },
    "older files that are overruled": {
        SETTINGS: {"added_tokens_decoder": {}},
        "special_tokens_map.json": {"eos_token": "a"},
    },
    "a role that adds its token": {SETTINGS: {"pad_token": "<new>"}},
    "roles of the model's own": {
        SETTINGS: {"extra_special_tokens": {"image_token": "<new>", "audio": "<a>"}},
        "chat_template.jinja": "{{ image_token }}{{ audio }}",
    },
    "a list of special tokens": {SETTINGS: {"additional_special_tokens": ["<new>"]}},
    "a class that adds a space": {
        SETTINGS: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    },
    "a class that rebuilds": {
        TOKENIZER: piece_tokenizer(),
        SETTINGS: {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "</s>"},
    },
    "a class that the family forces": {
        CONFIG: {"model_type": "qwen2"},
        SETTINGS: {"add_prefix_space": True, "pad_token": None, "unk_token": None},
    },
    "a vocabulary and merges": {
        CONFIG: {"model_type": "qwen3"},
        TOKENIZER: None,
        SETTINGS: {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True},
        "vocab.json": VOCABULARY,
        "merges.txt": "#version: 0.2\n",
    },
    "a document for each version": {
        SETTINGS: {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        "tokenizer.4.0.json": piece_tokenizer(),
    },
}


def describe(folder, model, tokenizer):
    exporting.write_description(folder, model, documents.of_tokenizer(model, tokenizer))


def meaning(folder):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    chats = [theirs.apply_chat_template(CHAT, tools=x, tokenize=False) for x in (None, [])]
    return theirs(TEXTS)["input_ids"], chats, theirs.eos_token_id, theirs.pad_token_id, len(theirs)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_tokenizer_means_what_it_means_to_transformers_and_so_does_its_export(name, tmp_path):
    folder = write(tmp_path / "source", FOLDERS[name])
    model, tokenizer = llm.describe(folder), llm.load_tokenizer(folder)
    ids = [x.tolist() for x in tokenizer.encode_batch(TEXTS, add_special_tokens=True)]
    chats = [tokenizer.render_chat(CHAT, tools=tools) for tools in (None, [])]
    pad = tokenizer.id_of(tokenizer.settings.get("pad_token"))
    assert (ids, chats, tokenizer.eos_ids[0], pad, tokenizer.size) == meaning(folder)

    describe(once := tmp_path / "once", model, tokenizer)
    assert meaning(once) == meaning(folder)
    describe(tmp_path / "twice", llm.describe(once), llm.load_tokenizer(once))
    assert contents(tmp_path / "twice") == contents(once)


def test_an_export_keeps_the_tokenizers_settings_and_the_files_beside_the_weights(tmp_path):
    roles = {"boi_token": "<new>", "image_token": "<a>"}  # As Gemma 3 has them.
    settings = {"extra_special_tokens": roles, "add_bos_token": False, "legacy": False}
    settings |= {"processor_class": "Mine", "tokenizer_class": "GPT2Tokenizer"}
    settings |= {"added_tokens_decoder": {"256": {"content": END, "special": True}}}
    kept = {"tokenizer.model": "pieces", "added_tokens.json": "{}", "LICENSE.txt": "Share alike."}
    others = {"training_args.bin": "private", "README.md": "Another model's card."}
    source = write(tmp_path / "source", {SETTINGS: settings} | kept | others)
    model, params, tokenizer = llm.load(source)
    describe(tmp_path / "description", model, tokenizer)
    model, tokenizer = exporting.read_description(tmp_path / "description")
    for _ in range(2):  # The second replaces the first.
        exporting.write(tmp_path / "tuned", model, params, tokenizer)
    written = contents(tmp_path / "tuned")
    assert {name: written[name].decode() for name in written.keys() & (kept | others)} == kept
    assert settings.items() <= json.loads(written[SETTINGS]).items()

    (tmp_path / "tuned/LICENSE.txt").write_text("Mine.")
    llm.export(tmp_path / "tuned", model, params, llm_models.tokenizer())
    written = contents(tmp_path / "tuned")
    assert written["LICENSE.txt"] == b"Mine." and "tokenizer.model" not in written


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    files = {SETTINGS: {"chat_template": None}, "chat_template.json": {"chat_template": "P"}}
    assert llm.load_tokenizer(write(tmp_path, files)).render_chat(CHAT) == "P"


@pytest.mark.parametrize("marker, digits", [("[INST]", [16, 17]), ("<other>", [257])])
def test_mistrals_tokenizer_splits_as_its_model_was_trained(tmp_path, marker, digits):
    """Mistral Small 3.1 came with Llama 3's pattern, which keeps digits together."""
    from transformers import AutoTokenizer

    vocabulary = json.loads(VOCABULARY) | {"12": 257}
    vocabulary |= {f"#{i}": i for i in range(258, 100_100)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2")]))
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    inner.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(False, use_regex=False)])
    inner.add_special_tokens([marker])
    config = {"model_type": "mistral", "vocab_size": 100_200, "transformers_version": "4.50.0"}
    folder = write(tmp_path / "source", {TOKENIZER: inner.to_str(), CONFIG: config})
    tokenizer = llm.load_tokenizer(folder)
    describe(tmp_path / "tuned", llm.describe(folder), tokenizer)
    exported = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert tokenizer.encode("12").tolist() == exported.encode("12") == digits


def test_a_wrapped_model_is_described_as_the_hub_has_it():
    small = llm_models.wrapped("mistral3", llm_models.tiny("mistral"))
    assert not llm.describe(small).config.tied
    assert llm.describe(small | {"tie_word_embeddings": True}).config.tied
    small["text_config"] |= {"tie_word_embeddings": True, "dtype": "bfloat16"}
    assert llm.describe(small).config.tied and llm.describe(small).stored_dtype == "bfloat16"
    quantized = llm_models.TINY["ministral3"] | {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(llm.InputError, match="ends in -BF16"):
        llm.describe(quantized)


@pytest.mark.parametrize("file", [WEIGHTS, TOKENIZER])
def test_a_pointer_of_git_lfs_is_named(tmp_path, file):
    with pytest.raises(llm.InputError, match=f"{file} is only a pointer"):
        llm.load(write(tmp_path, {file: LFS_POINTER}))


def test_a_file_system_without_locks_or_flushes_takes_an_export(tmp_path, monkeypatch):
    def refuse(code, *_):
        raise OSError(code, "not here")

    def flush_only_files(file, fsync=os.fsync):
        return refuse(errno.EINVAL) if os.path.isdir(file) else fsync(file)  # noqa: PTH112

    monkeypatch.setattr(fcntl, "flock", functools.partial(refuse, errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", flush_only_files)
    assert_same_bits(read(write(tmp_path, {})), weights(MODEL))


def test_blank_embeddings_that_are_read_start_from_the_mean_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "PIECE", 100)  # No whole number of rows.
    params = weights(MODEL)
    table = params["tokens"]["embedding"]
    table[[6, 200, 269]] = [[0], [1e-21], [0]]
    llm.export(tmp_path, MODEL, params, llm_models.tokenizer())
    filled, blank = embeddings.fill_blank_rows(llm.load(tmp_path)[1], np.array([5, 6, 200]))
    table[[6, 200]] = np.delete(table, [6, 200, 269], axis=0).mean(axis=0, dtype="f8")
    assert blank == [6, 200]
    assert_close(jax.tree.map(np.asarray, filled), params, 1e-7)


def test_the_steps_that_gpt2s_class_would_drop_are_kept(tmp_path):
    """As in SmolLM2, which was trained with its digits split off."""
    from transformers import AutoTokenizer

    document = llm_models.tokenizer().document
    steps = [{"type": "Digits", "individual_digits": True}, document["pre_tokenizer"]]
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    document["model"]["vocab"]["12"], document["model"]["merges"] = 257, [["1", "2"]]
    files = {TOKENIZER: document, SETTINGS: {"tokenizer_class": "GPT2Tokenizer"}}
    model, params, tokenizer = llm.load(write(tmp_path / "source", files))
    llm.export(tmp_path / "tuned", model, params, tokenizer)
    exported = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert tokenizer.encode("12").tolist() == exported.encode("12") == [16, 17]


@pytest.mark.parametrize(
    "files, message",
    [
        ({SETTINGS: {"split_special_tokens": True}}, "split_special_tokens"),
        ({SETTINGS: {"padding_side": "up"}}, "cannot read the tokenizer .* up"),
        ({SETTINGS: {"additional_special_tokens": [f"<{i}>" for i in range(14)]}}, "more tokens"),
        ({"special_tokens_map.json": "{"}, r"special_tokens_map\.json is damaged"),
        ({GENERATION: "[]"}, r"generation_config\.json is damaged"),
        ({"adapter_config.json": {}}, "merge the adapter"),
        (
            {TOKENIZER: None, "merges.txt": "", SETTINGS: {"tokenizer_class": "LlamaTokenizer"}},
            "finds no vocabulary",
        ),
        ({CONFIG: {"transformers_weights": f"../{WEIGHTS}"}}, "no safetensors file beside it"),
        ({CONFIG: {"transformers_weights": "adapter_model.bin"}}, "no safetensors file beside it"),
        ({CONFIG: {"transformers_weights": "gone.safetensors"}}, r"has no gone\.safetensors"),
    ],
)
def test_what_cannot_be_honoured_is_named(files, message, tmp_path):
    with pytest.raises(llm.InputError, match=message):
        llm.load(write(tmp_path, files))


def test_a_tokenizers_own_code_is_not_run(tmp_path):
    code = {"auto_map": {"AutoTokenizer": [None, "mine.Mine"]}, "tokenizer_class": "Mine"}
    write(tmp_path, {SETTINGS: code, "mine.py": "raise SystemExit"})
    with pytest.raises(llm.InputError, match="custom code"):
        llm.load_tokenizer(tmp_path)


def test_a_padding_token_may_lie_past_the_embedding(tmp_path):
    model = llm.describe(LLAMA | {"vocab_size": 257})
    assert llm.load(write(tmp_path, {SETTINGS: {"pad_token": "<pad>"}}, model))[2].size == 258


def test_without_a_generation_config_the_models_own_applies(tmp_path):
    stated = {"eos_token_id": [7, 8], "do_sample": True, "top_k": 3}
    tokenizer = llm.load_tokenizer(write(tmp_path / "a", {GENERATION: None, CONFIG: stated}))
    assert stated.items() <= tokenizer.generation.items() and tokenizer.eos_ids == (256, 7, 8)
    folder = write(tmp_path / "b", {GENERATION: "{}", CONFIG: stated})
    llm.export(tmp_path / "c", *llm.load(folder))
    assert llm.load_tokenizer(tmp_path / "c").eos_ids == (256,)


def test_the_weights_are_those_that_transformers_prefers(tmp_path):
    folder, other = write(tmp_path / "a", {}, shard_bytes=20000), write(tmp_path / "b", {}, seed=1)
    shutil.copy(other / WEIGHTS, folder / "model-00001-of-00009.safetensors")  # A stale shard.
    assert_same_bits(read(folder), weights(MODEL, 0))
    shutil.copy(other / WEIGHTS, folder)
    assert_same_bits(read(folder), weights(MODEL, 1))
    (folder / CONFIG).write_text(json.dumps(LLAMA | {"transformers_weights": INDEX}))
    assert_same_bits(read(folder), weights(MODEL, 0))
    llm.export(tmp_path / "c", *llm.load(folder))
    assert_same_bits(read(tmp_path / "c"), weights(MODEL, 0))


@pytest.mark.parametrize("document", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_a_description_makes_the_same_export_even_of_a_head_that_is_not_tied(document, tmp_path):
    untied = llm.describe(document | {"tie_word_embeddings": False})
    claims = {CONFIG: {"tie_word_embeddings": True, "dtype": "float32"}}
    folder = write(tmp_path / "source", claims, untied, dtype="float16")
    model, params, tokenizer = llm.load(folder)
    assert model == untied != llm.describe(folder)

    tokenizer.generation = tokenizer.generation | {"eos_token_id": [9]}
    llm.export(tmp_path / "straight", model, params, tokenizer)
    describe(kept := tmp_path / "description", model, tokenizer)
    model, tokenizer = exporting.read_description(kept)
    exporting.write(tmp_path / "later", model, params, tokenizer)
    assert contents(tmp_path / "later") == contents(tmp_path / "straight")
    assert contents(tmp_path / "later")[WEIGHTS] == contents(folder)[WEIGHTS]
    assert llm.describe(tmp_path / "later") == untied
    assert llm.load_tokenizer(tmp_path / "later").eos_ids == (256, 9)


def test_an_export_holds_no_path(tmp_path):
    keys = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "output_dir")
    paths = dict.fromkeys(keys, "private")
    paths |= {"base": "/home/private/a", "trained": {"on": r"C:\private\b", "epochs": 3}}
    files = {CONFIG: paths, SETTINGS: paths, GENERATION: paths | {"stop_strings": "/end"}}
    llm.export(tmp_path / "tuned", *llm.load(write(tmp_path / "private", files)))
    written = contents(tmp_path / "tuned")
    assert [name for name, content in written.items() if b"private" in content] == []
    assert json.loads(written[CONFIG])["trained"] == {"epochs": 3}
    assert json.loads(written[GENERATION])["stop_strings"] == "/end"


@pytest.mark.parametrize(
    "file",
    [
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
        "special_tokens_map.json",
        "added_tokens.json",
        "adapter_config.json",
        "tekken.json",
    ],
)
def test_a_leftover_file_that_would_override_the_export_is_refused(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("Left from another model.")
    for attempt in (llm.require_exportable, lambda folder: write(folder, {})):
        with pytest.raises(llm.InputError, match=f"{file} would change"):
            attempt(tmp_path)
    assert contents(tmp_path) == {file: b"Left from another model."}


def test_a_digest_follows_the_contents_and_not_the_place(tmp_path):
    folder = write(tmp_path / "a", {}, shard_bytes=20000)
    copy, digest = shutil.copytree(folder, tmp_path / "b"), Source(folder).digest()
    (copy / "notes.txt").write_text("Not part of the model.")
    assert (Source(copy).digest(), Source(copy).revision) == (digest, None)
    for path in [copy / CONFIG, *copy.glob("*.safetensors")]:
        path.write_bytes(path.read_bytes() + b" ")
        assert digest != (digest := Source(copy).digest())


def test_a_pinned_revision_serves_offline_after_the_hub_has_moved_on(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cache, old, new = tmp_path / "models--some--model", "a" * 40, "b" * 40
    write(cache / "snapshots" / old, {"chat_template.jinja": "old"})
    write(cache / "snapshots" / new, {CONFIG: {"rms_norm_eps": 0.5}}, seed=1)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(new)
    assert (Source("some/model").revision, Source("some/model", old).revision) == (new, old)
    model, params, tokenizer = llm.load("some/model", old)
    assert model == llm.describe("some/model", old) == MODEL != llm.describe("some/model")
    assert tokenizer.chat_template == llm.load_tokenizer("some/model", old).chat_template == "old"
    np.testing.assert_array_equal(params["head"], weights(MODEL)["head"])
    with pytest.raises(llm.InputError, match="is a folder, which has no revision"):
        llm.load(cache / "snapshots" / old, old)
