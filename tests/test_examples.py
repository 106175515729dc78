import codecs
import json
import math

import numpy as np
import pytest

import corpus
from support import ROOT, run_python

TEXT = "Où est la bibliothèque? Le garçon a répondu qu'elle était fermée cet été.\n" * 20


def train_gpt(*flags, **options):
    small = ["--seq-len", 16, "--batch-size", 4, "--eval-batches", 2, "--sample-tokens", 5]
    return run_python(ROOT / "examples/train_gpt_flax.py", *small, *flags, **options)


def read_metrics(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [{key: value for key, value in r.items() if key != "seconds"} for r in records]


@pytest.mark.slow
def test_the_modes_train_alike(tmp_path):
    runs = {}
    for mode in ("optax", "dropin", "offload"):
        flags = ["--mode", mode, "--steps", 20, "--dtype", "float32", "--metrics", tmp_path / mode]
        assert "Sample:" in train_gpt(*flags, "--checkpoint", tmp_path / f"{mode}.ckpt").stdout
        runs[mode] = read_metrics(tmp_path / mode)
    first, *middle, last = runs["optax"]
    assert first == {"step": 0, "val_loss": pytest.approx(math.log(256), abs=0.1)}
    assert [set(record) for record in middle] == [{"step", "loss"}] * 19
    assert last["step"] == 20 and last["val_loss"] < 4
    for mode in ("dropin", "offload"):
        assert runs[mode] == [pytest.approx(record, rel=1e-4) for record in runs["optax"]]


@pytest.mark.parametrize("mode", ["delayed", "dropin"])
@pytest.mark.slow
def test_a_resumed_run_repeats_the_whole_one(mode, tmp_path):
    metrics, folder, plot = tmp_path / "m.jsonl", tmp_path / "run", tmp_path / "plot.svg"
    (data := tmp_path / "$x^$ <b>.txt").write_text(TEXT)
    flags = ["--mode", mode, "--data", data, "--steps", 50, "--save-every", 45]
    flags += ["--metrics", metrics, "--checkpoint", folder]
    train_gpt(*flags)
    whole = read_metrics(metrics)
    max(folder.iterdir()).rename(tmp_path / "as if never saved")
    assert "Resuming from step 45" in train_gpt(*flags, "--plot", plot).stdout
    assert read_metrics(metrics) == whole
    assert "$x^$ &lt;b&gt;.txt" in plot.read_text()
    assert ("The last steps" in plot.read_text()) == (mode == "delayed")


def test_a_bad_file_gets_one_line(tmp_path):
    result = train_gpt("--data", tmp_path / "absent.txt", check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        f"error: cannot read {tmp_path}/absent.txt: No such file or directory"
    ]


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b"short", "too short"),
        (np.random.default_rng(0).bytes(4000), "does not look like text"),
    ],
    ids=["empty", "only a mark", "short", "binary"],
)
def test_unusable_text_is_named(contents, message, tmp_path):
    (path := tmp_path / "text").write_bytes(contents)
    with pytest.raises(corpus.InputError, match=f"{path}.*{message}"):
        corpus.load(path, None, corpus.Bytes(), 16)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_encoding_gives_the_same_tokens(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert corpus.load(path, None, corpus.Bytes(), 16).tokens.tobytes() == TEXT.encode()


def test_a_large_file_is_tokenized_once_and_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAP_FROM_BYTES", 100)
    monkeypatch.setattr(corpus, "CHUNK", 50)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "text").write_text(TEXT, "utf-8")
    corpus.load(path, None, corpus.Bytes(), 16)
    with monkeypatch.context() as patch:
        patch.setattr(corpus.Bytes, "encode", None)
        tokens = corpus.load(path, None, corpus.Bytes(), 16).tokens
    assert isinstance(tokens, np.memmap) and tokens.tobytes() == TEXT.encode()
    path.write_text(2 * TEXT, "utf-8")
    assert len(corpus.load(path, None, corpus.Bytes(), 16).tokens) == 2 * len(tokens)


def test_training_never_sees_the_held_out_text():
    text = corpus.Corpus(np.arange(170), 16)
    assert text.training_batch(0, 1, 2000).max() == 152
    assert np.array_equal(text.validation_batches(2, 5), [[np.arange(153, 170)] * 2])


@pytest.mark.slow
def test_nnx_example_learns():
    assert float(run_python(ROOT / "examples/train_nnx.py").stdout.split()[-1]) > 0.95
