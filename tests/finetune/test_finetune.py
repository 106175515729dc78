"""`python -m jaxoffload finetune` on a tiny model, in this process."""

import shutil
import signal

import jax
import numpy as np
import optax
import pytest

import chat_models
import jaxoffload
from chat_models import chat, jsonl
from command import contents, metrics, run, weights
from jaxoffload import llm
from jaxoffload.finetune import commands, preparing, recipe
from jaxoffload.finetune.data import finding
from jaxoffload.finetune.running import training
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.start import Start
from jaxoffload.llm.hub import loading
from support import assert_close, assert_same_bits

FACTS = {"red?": "Mars", "big?": "Jupiter", "hot?": "Venus", "far?": "Neptune", "we?": "Earth"}
RECIPE = {"steps": 6, "batch_size": 4, "accumulate": 2, "seq_len": 64, "held_out": 0.2}
RECIPE |= {"learning_rate": 0.001}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    pairs = [
        {"prompt": f"{i}:", "completion": "abcdefghijklmnopq"[: 1 + i % 17]} for i in range(80)
    ]
    (folder / "pairs.jsonl").write_text(jsonl(pairs))
    model = chat_models.write_model(folder / "model", None)
    return {"model": str(model), "data": folder / "pairs.jsonl"}


@pytest.fixture(scope="module")
def finetune(files):
    def finetune(output, **changes):
        return run("finetune", **files | RECIPE | changes | {"output": output})

    return finetune


@pytest.fixture(scope="module")
def finished(finetune, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    (output / "README.md").write_text("mine")
    result = finetune(output)
    assert result.status == 0, result.err
    return output, result


@pytest.fixture(scope="module")
def gradient(files):
    return jax.jit(jax.value_and_grad(llm.describe(files["model"]).loss))


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(
        loading, "load_weights", lambda *_, **__: pytest.fail("the weights were loaded")
    )


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0], ids=["defaults", "flags"])
def test_a_run_is_optax_on_whole_batches(files, finished, tmp_path, gradient, clip):
    """So micro-batches weigh as their tokens do, on all four devices."""
    model, settings = (
        llm.describe(files["model"]),
        Settings(files["model"], [files["data"]], **RECIPE),
    )
    split = preparing.prepare(Start(settings)).split
    rates, options = 0.0001 + 0.0009 * (1 + np.cos(np.pi * np.arange(6) / 5)) / 2, {}
    if clip is not None:
        flags = {"schedule": "linear", "warmup": 2, "weight_decay": 3, "clip_norm": clip}
        arguments = ["--adam-betas", "0.5", "0.8", "--eval-every", "4"]
        assert run("finetune", *arguments, **files | RECIPE | flags, output=tmp_path).status == 0
        rates, finished = np.array([500, 1000, 775, 550, 325, 100]) / 1e6, [tmp_path]
        options = {"b1": 0.5, "b2": 0.8, "weight_decay": 3.0}
        assert [x["step"] for x in metrics(tmp_path) if "val_loss" in x] == [4, 6]
    rate_of = lambda step: jax.numpy.array(rates)[step]
    adamw = optax.adamw(rate_of, **{"weight_decay": 0.01} | options, mask=model.decays)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0 if clip is None else 1e9), adamw)

    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = weights(files["model"])
    state, records = optimizer.init(params), metrics(finished[0])
    for record, rate in zip(records, rates, strict=True):
        batch = split.training.batch(split.epochs.rows_of(record["step"] - 1), 8)
        loss, grads = gradient(params, batch)
        params, state = step(params, state, grads)
        assert (record["loss"], record["learning_rate"]) == pytest.approx((float(loss), rate), 1e-5)
    assert_close(weights(finished[0]), params, 1e-4)
    held_out = model.loss(params, split.held_out.batch(range(len(split.held_out)), 8))
    assert records[-1]["val_loss"] == pytest.approx(float(held_out), 1e-5)
    assert records[-1]["val_loss"] < records[0]["initial_val_loss"]


def test_a_run_reports_and_leaves_other_files_alone(finished):
    output, result = finished
    assert "80 examples" in result.out and "16 held out" in result.out
    assert "state_dtype float32, transfer pinned, streaming off" in result.out
    assert f"{jax.device_count()} x {jax.devices()[0].device_kind}" in result.out
    lines = [line for line in result.out.splitlines() if line.startswith("Step ")]
    for line, record in zip(lines, metrics(output), strict=True):
        assert line.startswith(f"Step {record['step']} of 6: loss {record['loss']:.4f}, ")
        assert f"val_loss {record['val_loss']:.4f}" in line and "tokens/s" in line
    assert "Before training: val_loss " in result.out and "rated for" not in result.out
    assert (output / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (output / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, {0: 0.4, 1: 0.8, 4: 2, 23: 1.1 + 0.9 * np.cos(np.pi / 5), 99: 0.2}),
        ({"schedule": "linear", "warmup": 10}, {0: 0.2, 9: 2, 19: 1.8, 99: 0.2}),
        ({"schedule": "constant", "warmup": 0}, {0: 2, 50: 2, 99: 2}),
        ({"warmup": 200}, {0: 0.01, 99: 1}),
    ],
)
def test_the_schedule_reaches_the_peak_and_wastes_no_step(flags, expected):
    rates = recipe.schedule(Settings("", learning_rate=2.0, **flags), 100)(np.arange(100))
    np.testing.assert_allclose(np.asarray(rates)[list(expected)], list(expected.values()), 1e-5)
    assert recipe.schedule(Settings("", learning_rate=2.0), 1)(0) == 2.0


def test_the_same_command_resumes_exactly(finetune, finished, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def kill():
        raise Killed

    events = {1: lambda: signal.raise_signal(signal.SIGTERM), 4: kill}
    events[5] = lambda: signal.raise_signal(signal.SIGINT)
    calls, add = iter(range(1, 99)), commands.Output.add

    def add_then_disturb(self, record):
        add(self, record)
        events.get(next(calls), list)()

    monkeypatch.setattr(commands.Output, "add", add_then_disturb)
    assert finetune(tmp_path).status == 128 + signal.SIGTERM
    assert not (tmp_path / "config.json").exists()
    with pytest.raises(Killed):
        finetune(tmp_path, save_minutes=0)
    result = finetune(tmp_path)
    assert result.status == 128 + signal.SIGINT and "Resuming after step 3" in result.out
    assert finetune(tmp_path).status == 0
    assert metrics(tmp_path) == metrics(finished[0])
    assert_same_bits(weights(tmp_path), weights(finished[0]))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_finished_run_is_left_as_it_is(finetune, finished, no_weights):
    before = contents(finished[0])
    assert finetune(finished[0]).status == 0
    assert contents(finished[0]) == before


def test_the_settings_that_a_run_leaves_name_that_run(files, finished, no_weights):
    config = finished[0] / "finetune.yaml"
    assert "add --model, --data, --output." in config.read_text()
    assert "already" in run("finetune", config=config, **files, output=finished[0]).out


def test_a_lost_file_is_exported_again(finetune, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "start", lambda *_: pytest.fail("it trained again"))
    output = shutil.copytree(finished[0], tmp_path / "copy")
    (output / "model.safetensors").unlink()
    (output / "README.md").unlink()
    assert finetune(output).status == 0
    text, last = (output / "README.md").read_text(), metrics(output)[-1]
    assert f"`val_loss` | {last['val_loss']:.4f} | 6" in text and "learning_rate: 0.001" in text
    (output / "README.md").write_text(text + "Edited.")
    assert "is yours" in run("export", output=output).out
    assert (output / "README.md").read_text() == text + "Edited."
    assert_same_bits(weights(output), weights(finished[0]))


def test_a_run_that_goes_on_does_not_tokenize_again(finetune, finished, monkeypatch):
    monkeypatch.setattr(finding, "read", lambda *_, **__: pytest.fail("the data was read"))
    result = finetune(finished[0])
    assert result.status == 0 and result.out.splitlines()[0] in finished[1].out


def test_another_run_in_the_same_folder_is_refused(finetune, files, finished, tmp_path, no_weights):
    before, other = contents(finished[0]), tmp_path / "other.jsonl"
    other.write_text(files["data"].read_text().replace("39:", "93:"))
    assert "--data gives other tokens" in finetune(finished[0], data=other).err
    result = finetune(finished[0], learning_rate=0.02)
    assert result.status == 1 and "--learning-rate was 0.001 and is now 0.02" in result.err
    assert "--warmup was 0.05 and is now 3" in finetune(finished[0], warmup=3).err
    assert contents(finished[0]) == before
    with commands.Output(tmp_path / "busy").held():
        assert "another finetune is running" in finetune(tmp_path / "busy").err


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "metrics.jsonl", "loss.png", "finetune.json"]
)
def test_a_file_of_the_user_is_never_overwritten(finetune, tmp_path, name, no_weights):
    (tmp_path / name).write_text("{}")
    result = finetune(tmp_path)
    assert result.status == 1 and f"would overwrite {tmp_path / name}" in result.err
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"steps": 0}, "--steps: must be a whole number"),
        ({"epochs": 1}, "not allowed with"),
        ({"learning_rate": "nan"}, "--learning-rate: must be a positive number"),
        ({"held_out": 1}, "--held-out: must be at least 0 and below 1"),
        ({"host_memory": "lots"}, 'a size like "64GiB"'),
        ({"encoding": "hex"}, "no text encoding"),
        ({"state_dir": "s3://bucket"}, "local or mounted file system"),
        ({"data": "absent.jsonl"}, "cannot read absent.jsonl"),
        ({"data": "bad.jsonl"}, "bad.jsonl, line 2: it is not valid JSON"),
        ({"output": "bad.jsonl/tuned"}, "cannot write to --output"),
        ({"state_dir": "bad.jsonl"}, "cannot write to --state-dir"),
        ({"host_memory": "1MiB"}, "of host memory, but has"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(
    finetune, tmp_path, monkeypatch, no_weights, changes, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text"}\n')
    result = finetune(**{"output": "tuned"} | changes)
    assert result.status in (1, 2) and message in result.err


def test_a_disk_without_room_for_checkpoints_is_refused(
    finetune, tmp_path, monkeypatch, no_weights
):
    usage = shutil.disk_usage(tmp_path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "for two checkpoints of" in finetune(tmp_path).err


def test_a_diverged_run_fails_and_exports_nothing(finetune, tmp_path):
    result = finetune(tmp_path, learning_rate=1000, steps=50)
    assert result.status == 1 and "diverged" in result.err
    assert len(metrics(tmp_path)) < 50 and not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_a_handful_of_chats_is_learned_and_the_model_stops(finetune, tmp_path):
    (tmp_path / "chats.jsonl").write_text(jsonl(chat(*fact) for fact in FACTS.items()))
    flags = dict.fromkeys(RECIPE) | {"steps": 60, "learning_rate": 0.01, "state_dtype": "int8"}
    flags |= {"data": tmp_path / "chats.jsonl", "state_dir": tmp_path / "state"}
    flags |= {"model": chat_models.write_model(tmp_path / "model", "llama3")}
    result = finetune(tmp_path / "tuned", **flags)
    assert result.status == 0 and "state_dtype int8" in result.out, result.err

    model, params, tokenizer = llm.load(tmp_path / "tuned")
    params = jax.tree.map(np.asarray, params)
    asked = [tokenizer.encode(tokenizer.render_chat(chat(x)["messages"], True)) for x in FACTS]
    rows, ends = np.array([np.pad(x, (0, 64 - len(x))) for x in asked]), list(map(len, asked))
    for step in range(8):
        likeliest = np.asarray(model.logits(params, rows)).argmax(-1)
        for row, end in enumerate(ends):
            rows[row, end + step] = likeliest[row, end + step - 1]
    for row, end, answer in zip(rows, ends, FACTS.values(), strict=True):
        assert tokenizer.decode(row[end:]).startswith(answer + "<|end|>")
    assert tokenizer.id_of("<|end|>") in tokenizer.generation["eos_token_id"]
    checkpoint = jaxoffload.read_params(tmp_path / "tuned/checkpoints", model.shapes())
    assert_same_bits(params, jax.tree.map(np.asarray, checkpoint))
