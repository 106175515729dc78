import codecs
import json
import math
import os
import runpy
import shutil
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from matplotlib.figure import Figure

import files
import gpt
import jaxoffload
import problems
import train_gpt_flax
import train_nnx
from jaxoffload.llm import InputError
from support import assert_same_bits, quick_compiles
from train_gpt_flax import OptaxLoop, Watchdog

TEXT = "Où est la bibliothèque? Le garçon a répondu qu'elle était fermée cet été.\n" * 20
ORDER = {"--seq-len": 16, "--data": 2**32 - 1}


@pytest.fixture
def train_gpt(monkeypatch, capsys):
    """Runs the command in this process, and returns what it printed.

    The model has no blocks, which would take most of the time. test_pretrained.py trains those.
    """
    monkeypatch.setitem(gpt.PRESETS, "tiny", gpt.Config(0, 32, 2, 64, 256, scan=False, remat=False))

    def run(*flags):
        small = ["--seq-len", 16, "--batch-size", 4, "--eval-batches", 2, "--sample-tokens", 0]
        train_gpt_flax.run([str(flag) for flag in (*small, *flags)])
        return capsys.readouterr().out

    with quick_compiles(), jax.default_prng_impl("rbg"):
        yield run


def read_metrics(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [{key: value for key, value in r.items() if key != "seconds"} for r in records]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forget_newest(folder):
    max(folder.glob("*-0*")).rename(folder.parent / "as if never saved")


@pytest.mark.slow
def test_the_modes_train_alike(train_gpt, tmp_path):
    metrics, folder, plot = tmp_path / "m.jsonl", tmp_path / "lr=[1,2]", tmp_path / "plot.svg"
    flags = ["--steps", 20, "--dtype", "float32", "--metrics", metrics]
    saving = ["--checkpoint", folder, "--save-every", 11]
    printed = train_gpt("--mode", "optax", *flags, *saving)
    assert printed.index("Compiling") < printed.index("Validation") < printed.index("Training")
    first, *middle, last = read_metrics(metrics)
    assert first == {"step": 0, "val_loss": pytest.approx(math.log(256), abs=0.1)}
    assert [set(record) for record in middle] == [{"step", "loss"}] * 19
    assert last["step"] == 20 and last["val_loss"] < 4
    alike = [pytest.approx(record, rel=1e-4) for record in (first, *middle, last)]

    forget_newest(folder)
    assert "Resuming from step 11" in train_gpt("--mode", "dropin", *flags, *saving, "--plot", plot)
    assert read_metrics(metrics) == alike and "The last steps" not in plot.read_text()

    with pytest.raises(SystemExit, match="holds a checkpoint of --mode optax or dropin"):
        train_gpt("--mode", "offload", *flags, *saving)
    printed = train_gpt("--mode", "offload", *flags, "--sample-tokens", 5)
    assert read_metrics(metrics) == alike
    assert len(printed.partition("Sample:\n")[2]) > len("\n") + 8  # It begins with 8 given bytes.


@pytest.mark.slow
def test_a_delayed_run_resumes_exactly_and_survives_later_mistakes(train_gpt, tmp_path):
    metrics, folder, plot = tmp_path / "m.jsonl", tmp_path / "run", tmp_path / "plot.svg"
    (data := tmp_path / "$x^$ <b>.txt").write_text(TEXT)
    flags = ["--data", data, "--steps", 50, "--save-every", 45, "--checkpoint", folder]
    packed = [*flags, "--state-dtype", "int8", "--state-dir", tmp_path / "state"]
    train_gpt(*packed, "--metrics", metrics)
    whole = read_metrics(metrics)
    assert whole[-1]["val_loss"] < 4 and not list((tmp_path / "state").iterdir())

    forget_newest(folder)
    assert "Resuming from step 45" in train_gpt(*packed, "--metrics", metrics, "--plot", plot)
    assert read_metrics(metrics) == whole
    assert "$x^$ &lt;b&gt;.txt" in plot.read_text() and "The last steps" in plot.read_text()

    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="holds a checkpoint of --mode offload or delayed"):
        train_gpt(*flags, "--metrics", metrics, "--mode", "optax")
    with pytest.raises(SystemExit, match="trained with another --seed"):
        train_gpt(*packed, "--metrics", metrics, "--seed", 1)
    longer = ["--steps", 99, "--save-every", 1, "--export", tmp_path / "model"]
    with pytest.raises(SystemExit, match=r"\Aerror: training diverged by step 51: [^\n]*\Z"):
        train_gpt(*packed, *longer, "--learning-rate", 100)
    assert contents(tmp_path) == before


def test_the_command_speaks_before_it_imports_jax(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="jax"):
        patch.setitem(sys.modules, "jax", None)
        runpy.run_path(train_gpt_flax.__file__, run_name="__main__")
    assert capsys.readouterr().out.startswith("Importing")


@pytest.mark.parametrize("held_out", [math.nan, math.inf, 3.01 * math.log(256)])
@pytest.mark.parametrize("loss, will_be_kept", [(5.0, True), (math.nan, False)])
def test_bad_weights_are_noticed_at_a_save_or_a_bad_loss(held_out, loss, will_be_kept):
    watchdog = Watchdog(iter([5.0, held_out]).__next__, 256)
    watchdog.check(1, 5.0, skipped=False, will_be_kept=False)
    with pytest.raises(InputError, match="diverged by step 2: the held-out loss is"):
        watchdog.check(2, loss, skipped=False, will_be_kept=will_be_kept)


def test_bad_batches_are_divergence_only_if_they_last():
    watchdog = Watchdog(lambda: 5.0, 256)
    for step in range(1, 100):
        watchdog.check(step, math.nan, skipped=step != 50, will_be_kept=True)
    with pytest.raises(InputError, match="last 50 gradients"):
        watchdog.check(100, 5.0, skipped=True, will_be_kept=False)
    with pytest.raises(InputError, match="starts from give a loss of nan"):
        Watchdog(lambda: math.nan, 256)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--data", "absent.txt"], "cannot read absent.txt: No such file or directory"),
        (["--metrics", "a.svg", "--plot", "./a.svg"], "--plot would overwrite --metrics"),
        (["--checkpoint", "gs://a/b"], "needs a local or mounted folder"),
        (["--process-id", 0], "--coordinator, --num-processes and --process-id go together"),
        (["--init-from", "openai-community/gpt2"], "cannot reach the Hugging Face hub"),
    ],
)
def test_bad_input_gets_one_line(train_gpt, flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SystemExit) as stop:
        train_gpt(*flags)
    (line,) = (capsys.readouterr().err or stop.value.code).splitlines()
    assert line.startswith("error: ") and message in line
    assert stop.value.code and not any(tmp_path.iterdir())


def loop(adamw=optax.adamw, params=None):
    params = params or problems.weights()
    return OptaxLoop(problems.loss, params, adamw(0.02), compute_dtype="float32", clip_norm=1.0)


def test_the_loop_prunes_only_its_own_checkpoints(tmp_path):
    for name in ("1/notes", "2/default/_METADATA", "900/weights", "optax-000000.safetensors"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("theirs")
    theirs, first = contents(tmp_path), loop()
    for step in range(1, 5):
        first.steps = step
        first.save(tmp_path, extra=ORDER)
    assert theirs.items() <= contents(tmp_path).items()
    ours = sorted(path.stem for path in contents(tmp_path).keys() - theirs)
    assert ours == ["optax-000003", "optax-000004"]
    with pytest.raises(FileExistsError, match="another run"):
        first.save(tmp_path, extra=ORDER)

    with pytest.raises(jaxoffload.CheckpointError, match=r"odd is \(5,\) there, but \(1,\) here"):
        loop(params=problems.weights() | {"odd": np.ones(1)}).restore(tmp_path, extra=ORDER)
    (tmp_path / "optax-000004.safetensors").write_text("cut")
    with pytest.raises(jaxoffload.CheckpointError, match=r"000004\.safetensors is damaged"):
        first.restore(tmp_path, extra=ORDER)


@pytest.mark.filterwarnings("error:jaxoffload")
def test_the_drop_in_resumes_what_optax_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOFFLOAD_PINNED", "1")
    first, second = problems.train(loop(), problems.batches(2)), loop(jaxoffload.cpu_adamw)
    first.save(tmp_path / "ours", extra=ORDER)
    with ocp.CheckpointManager(tmp_path / "orbax") as manager:  # The example's first format.
        manager.save(2, args=ocp.args.StandardSave((*problems.state_of(first), ORDER)))
    shutil.copytree(tmp_path / "orbax", tmp_path / "orbax[1]")
    for name in ("ours", "orbax", "orbax[1]"):
        train_gpt_flax.resume(second, tmp_path / name, ORDER)
        assert second.steps == 2
        assert_same_bits(problems.state_of(second), problems.state_of(first))
        assert jax.typeof(second.opt_state[1][0].nu["head"]).memory_space == jax.memory.Space.Host
        assert np.isfinite(second.step(problems.batches(1)[0]).loss)


def report_steps(metrics, steps, plot=None):
    report = files.Report(metrics, plot)
    report.start(resumed_at=steps[0])
    if not report.records:
        report.add(steps[0], val_loss=5.5)
    for step in steps[1:]:
        report.add(step, loss=math.nan if step == 1 else 1e-7, val_loss=step % 2 or None, seconds=1)
    report.plot("title")


def test_an_earlier_runs_metrics_are_continued_or_kept(tmp_path):
    (path := tmp_path / "m.jsonl").touch()
    report_steps(path, range(3))
    report_steps(path, range(2, 5))
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(killed := path.read_bytes() + b'{"step": 5, "lo')
    report_steps(path, range(3, 6))
    assert [record["step"] for record in read_metrics(path)] == list(range(6))
    second = path.read_bytes()
    report_steps(path, range(2))
    assert len(read_metrics(path)) == 2
    assert [(tmp_path / f"m.{n}.jsonl").read_bytes() for n in (1, 2)] == [killed, second]


@pytest.mark.parametrize("text", [b"notes", b'{"step": 1, "loss": 2.0}\n', b"[1]\n", b"\xff\n"])
def test_someone_elses_file_is_not_taken_for_metrics(train_gpt, text, tmp_path):
    (path := tmp_path / "m").write_bytes(text)
    with pytest.raises(SystemExit, match="--metrics would overwrite"):
        train_gpt("--metrics", path, "--steps", 0)
    assert path.read_bytes() == text


@pytest.mark.parametrize("suffix", ["png", "JPG", "svg", "pdf"])
def test_a_plot_replaces_only_an_earlier_one(suffix, tmp_path):
    (path := tmp_path / f"loss.{suffix}").touch()
    report_steps(None, range(3), path)
    earlier = path.read_bytes()
    report_steps(None, range(4), path)
    assert (tmp_path / f"loss.1.{suffix}").read_bytes() == earlier != path.read_bytes()
    Figure().savefig(path)
    with pytest.raises(InputError, match="--plot would overwrite"):
        files.Report(None, path)


def tokens_of(path, encoding=None):
    return files.read_corpus(path, encoding, files.Bytes(), 16).tokens


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b"short", "too short"),
        (np.random.default_rng(0).bytes(4000), "pass --encoding"),
        ("plain words".encode("utf-16-le") * 20, "pass --encoding"),
    ],
    ids=["empty", "only a mark", "short", "binary", "UTF-16 that is valid UTF-8"],
)
def test_unusable_text_is_named(contents, message, tmp_path):
    (path := tmp_path / "text").write_bytes(contents)
    with pytest.raises(InputError, match=f"{path}.*{message}"):
        tokens_of(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_utf8_is_read_unnamed_and_all_give_the_same_tokens(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert tokens_of(path, encoding).tobytes() == TEXT.encode()
    if encoding.startswith("utf-8"):
        assert tokens_of(path).tobytes() == TEXT.encode()
    else:
        with pytest.raises(InputError, match="pass --encoding"):
            tokens_of(path)


def test_bad_bytes_in_a_named_encoding_are_replaced_and_counted(tmp_path, capsys):
    (path := tmp_path / "text").write_bytes(TEXT.encode().join([b"", b"\xa0", b"\xe2\x80"]))
    assert tokens_of(path, "utf-8").tobytes().decode() == 2 * (TEXT + "\ufffd")
    assert "Replaced 3 bytes" in capsys.readouterr().err


def test_text_may_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode())
    os.close(writer)
    with os.fdopen(reader):
        assert tokens_of(Path(f"/dev/fd/{reader}")).tobytes() == TEXT.encode()


def test_a_large_file_is_tokenized_once_and_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAP_FROM_BYTES", 100)
    monkeypatch.setattr(files, "CHUNK", 50)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "text").write_text(TEXT, "utf-8")
    tokens_of(path)
    with monkeypatch.context() as patch:
        patch.setattr(files.Bytes, "encode", None)
        tokens = tokens_of(path)
    assert isinstance(tokens, np.memmap) and tokens.tobytes() == TEXT.encode()
    path.write_text(2 * TEXT, "utf-8")
    assert len(tokens_of(path)) == 2 * len(tokens)


def test_training_never_sees_the_held_out_text():
    text = files.Corpus(np.arange(170), 16)
    assert text.training_batch(0, 1, 2000).max() == 152
    assert np.array_equal(text.validation_batches(2, 5), [[np.arange(153, 170)] * 2])


@pytest.mark.slow
def test_nnx_example_learns(capsys):
    with quick_compiles(), jax.default_prng_impl("rbg"):  # It compiles quicker than the default.
        train_nnx.main(steps=100)
    assert float(capsys.readouterr().out.split()[-1]) > 0.95
