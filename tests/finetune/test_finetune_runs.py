"""A fine-tune keeps its good weights, knows which run it is, and opens what 0.2.0 left."""

import datetime
import json
import os
import re
import shlex
import shutil
import signal
import time
from importlib import metadata

import huggingface_hub
import jax
import numpy as np
import pytest

import chat_models
import jaxoffload
import llm_models
from chat_models import chat, jsonl
from command import contents, metrics, run, terminated_after, weights
from fixtures import finetune_caches, finetune_runs
from jaxoffload import llm
from jaxoffload.engine import memory
from jaxoffload.finetune import preparing
from jaxoffload.finetune.running import display, hints, training
from jaxoffload.finetune.running.output import Output
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import drives, estimate
from jaxoffload.finetune.start import Start
from jaxoffload.state.block_file import BlockFile
from support import ROOT, assert_close, assert_same_bits

SMALL = {"batch_size": 4, "seq_len": 64, "held_out": 0.2}
STOPPED = 128 + signal.SIGTERM


def saved_steps(output):
    return [saved.step for saved in Output(output).saved()]


def checkpoint_weights(output, model):
    params = jaxoffload.read_params(output / "checkpoints", llm.describe(model).shapes())
    return jax.tree.map(np.asarray, params)


def embedding_of(params):
    return next(x for path, x in jax.tree.leaves_with_path(params) if "embed" in str(path))


def rewritten(source, target, change=None, template=None):
    model, _, tokenizer = llm.load(source)
    params = jax.tree.map(np.array, weights(source))
    if change:
        change(params, tokenizer)
    if template:
        tokenizer.settings["chat_template"] = template + tokenizer.chat_template
    llm.export(target, model, params, tokenizer)
    return target


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    records = [chat(f"{i}?", "It is a number, I think.") for i in range(40)]
    (folder / "chats.jsonl").write_text(jsonl(records))
    model = chat_models.write_model(folder / "model", "llama3")
    return SMALL | {"model": model, "data": folder / "chats.jsonl"}


@pytest.fixture(scope="module")
def pretrained(base, tmp_path_factory):
    """A model whose loss is far below that of guessing, as a real one's is."""
    output = tmp_path_factory.mktemp("pretrained")
    result = run("finetune", **base, output=output, steps=40, learning_rate=0.01)
    assert "Finished" in result.out and "too few" not in result.out, result.err
    assert metrics(output)[-1]["val_loss"] < 1
    return base | {"model": output}


@pytest.mark.parametrize("overflows_at", [0, 3])
def test_a_skipped_update_neither_blocks_the_export_nor_moves_the_schedule(
    base, tmp_path, overflows_at
):
    def overflow(params, tokenizer):
        embedding_of(params)[tokenizer.id_of("Z")] = np.inf

    flags = {"model": str(rewritten(base["model"], tmp_path / "model", overflow)), "batch_size": 1}
    flags |= {"data": tmp_path / "texts.jsonl", "epochs": 1}
    flags["data"].write_text(jsonl([{"text": "a" + "bc" * 20}] * 4))
    split = preparing.prepare(Start(Settings(**flags | {"data": [flags["data"]]}))).split
    bad = split.training.sequences[split.epochs.rows_of(overflows_at)[0]]
    flags["data"].write_text(jsonl({"text": "aZ"[int(i == bad)] + "bc" * 20} for i in range(4)))

    result = run("finetune", **flags, output=tmp_path / "out")
    records = metrics(tmp_path / "out")
    assert [x["grad_norm"] is None for x in records] == [i == overflows_at for i in range(4)]
    assert result.status == 0 and "1 of the updates skipped" in result.out, result.err
    rates = [x["learning_rate"] for x in records if x["grad_norm"]]
    assert rates == pytest.approx([2e-5, 1.55e-5, 0.65e-5])
    assert_same_bits(weights(tmp_path / "out"), checkpoint_weights(tmp_path / "out", base["model"]))


@pytest.mark.parametrize("steps", [1, 4], ids=["in its last update", "all along"])
def test_a_run_that_wrecks_the_model_fails_and_its_advice_works(pretrained, tmp_path, steps):
    flags = pretrained | {"steps": steps, "held_out": 0, "output": tmp_path / "it's out"}
    for _ in range(2):  # Asking again does not make it a success.
        result = run("finetune", **flags, learning_rate=0.1)
        assert result.status == 1 and "has risen from" in result.err, result.out
        assert "Finished" not in result.out and not (flags["output"] / "config.json").exists()

    exported = run(*shlex.split(result.err.rpartition("-m jaxoffload ")[2]))
    assert exported.status == 0 and "far worse" in exported.out
    assert_same_bits(weights(flags["output"]), checkpoint_weights(flags["output"], flags["model"]))
    rate = re.search(r"another --output and --learning-rate ([\d.]+)", result.err)[1]
    assert float(rate) == 0.01


def test_a_bad_stretch_never_costs_the_last_good_checkpoint(pretrained, tmp_path, monkeypatch):
    """Two good updates, one that harms, and then divergence."""
    rates = np.array([1e-4, 1e-4, 0.1, 30, *[1e-4] * 16], "f4")
    monkeypatch.setattr(
        training.recipe, "schedule", lambda *_: lambda step: jax.numpy.asarray(rates)[step]
    )
    flags = pretrained | {"steps": 20, "save_minutes": 0, "output": tmp_path}
    for step, keep, kept in [(5, 2, [1, 2, 3, 4, 5]), (6, 1, [2, 4, 6])]:
        with terminated_after(step):
            assert run("finetune", **flags, keep_checkpoints=keep).status == STOPPED
        assert saved_steps(tmp_path) == kept
    result = run("finetune", **flags)
    assert "diverged by step" in result.err and result.err.endswith("--step 2\n")

    assert run("export", output=tmp_path, step=2).status == 0
    assert_close(weights(tmp_path), weights(pretrained["model"]), 1e-2)
    assert "only of [2, 4, 6]" in run("export", output=tmp_path, step=3).err


def test_an_overfitted_run_exports_but_does_not_say_finished(pretrained, tmp_path):
    flags = pretrained | {"data": tmp_path / "two.jsonl", "held_out": 0.5}
    records = [chat("1?", "zzzzzzzzzzzz"), chat("1?", "It is a number, I think.")]
    held_out = np.random.default_rng(0).permutation(2)[0]
    flags["data"].write_text(jsonl(records if held_out else records[::-1]))
    result = run("finetune", **flags, steps=8, learning_rate=0.01, output=tmp_path / "out")
    assert result.status == 0 and "Overfitted" in result.out and "Finished" not in result.out
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_short_run_is_warned_of_before_it_starts(base, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "start", lambda *_: signal.raise_signal(signal.SIGINT))
    said = run("finetune", **base, output=tmp_path).out
    epochs = re.search(r"too few updates \(\d+\).* --epochs (\d+) and --learning-rate", said)[1]
    assert "too few" not in run("finetune", **base, output=tmp_path, epochs=epochs).out


def test_the_advice_for_a_short_run_does_not_raise_a_large_models_rate(base, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "start", lambda *_: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(hints, "SMALL_MODEL", 1000)
    said = run("finetune", **base, output=tmp_path).out
    assert "too few updates" in said and "--learning-rate" not in said


def test_a_token_with_an_embedding_of_zeros_starts_from_the_others(base, tmp_path):
    """Base models leave the template's tokens so. Each norm then multiplies the gradient."""
    sizes = {"num_hidden_layers": 24, "hidden_size": 16, "rms_norm_eps": 1e-5}
    model, tokenizer = llm.describe(llm_models.LLAMA | sizes), chat_models.tokenizer("qwen2")
    scale = lambda x: x * (12 if x.std() else 1)
    params = jax.tree.map(scale, jax.tree.map(np.array, model.random_params()))
    embedding_of(params)[[tokenizer.id_of("<|start|>"), tokenizer.id_of("[INST]")]] = 0
    llm.export(tmp_path / "model", model, params, tokenizer)
    result = run("finetune", **base | {"model": tmp_path / "model"}, steps=2, output=tmp_path / "o")
    assert result.status == 0 and "mean of the others: <|start|>\n" in result.out, result.err
    assert all(x["grad_norm"] for x in metrics(tmp_path / "o"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_export_scores_what_the_last_validation_did(base, tmp_path, objective, dtype):
    """The model comes in bfloat16, which is coarser than these steps."""
    llm.export(tmp_path / "model", *llm.load(base["model"]), dtype="bfloat16")
    flags = base | {"model": tmp_path / "model", "objective": objective, "learning_rate": 2e-5}
    if objective == "dpo":
        pairs = [{"prompt": f"{i}?", "chosen": "Yes.", "rejected": "No."} for i in range(40)]
        flags["data"] = tmp_path / "pairs.jsonl"
        flags["data"].write_text(jsonl(pairs))
    assert run("finetune", **flags, dtype=dtype, steps=3, output=tmp_path / "out").status == 0
    key = "val_chosen_loss" if objective == "dpo" else "val_loss"
    first, *_, last = metrics(tmp_path / "out")

    # A run from the export begins with a validation of it, in the same arithmetic.
    flags["model"] = tmp_path / "out"
    assert run("finetune", **flags, dtype=dtype, steps=1, output=tmp_path / "next").status == 0
    assert metrics(tmp_path / "next")[0][f"initial_{key}"] == last[key] != first[f"initial_{key}"]


def test_export_needs_only_the_folder_and_leaves_the_run_resumable(base, tmp_path):
    """The template prints the date, and the run goes on a day later."""
    model = rewritten(base["model"], tmp_path / "model", template="{{ strftime_now('%d') }}")
    flags = base | {"model": model, "steps": 3}
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert "holds no checkpoint" in run("export", output=cut).err and not cut.exists()
    before = os.environ.get("TZ")
    try:
        os.environ["TZ"] = "WEST+12"
        time.tzset()
        assert run("finetune", **flags, output=whole).status == 0
        with terminated_after(1):
            assert run("finetune", **flags, output=cut).status == STOPPED
        os.environ["TZ"] = "EAST-12"
        time.tzset()

        moved = model.rename(tmp_path / "moved")
        assert "step 1 " in run("export", output=cut).out
        assert_same_bits(weights(cut), checkpoint_weights(cut, moved))
        assert "Resuming" in run("finetune", **flags | {"model": moved}, output=cut).out
    finally:
        os.environ.pop("TZ") if before is None else os.environ.update(TZ=before)
        time.tzset()
    assert (cut / "jaxoffload.sha256").read_text() == (whole / "jaxoffload.sha256").read_text()
    assert not any(tmp_path.name.encode() in data for data in contents(cut).values())


def test_the_plot_names_no_path(tmp_path):
    for name, model in [("a", "/home/me/tiny/"), ("b", "tiny")]:
        (tmp_path / name).mkdir()
        display.plot(Output(tmp_path / name), model, "token")
    assert (tmp_path / "a/loss.png").read_bytes() == (tmp_path / "b/loss.png").read_bytes()


def test_other_weights_at_the_same_path_are_another_run(base, tmp_path):
    """As when the first stage of two is trained again."""
    flags = base | {"model": rewritten(base["model"], tmp_path / "model"), "steps": 1}
    assert run("finetune", **flags, output=tmp_path / "out").status == 0
    rewritten(base["model"], flags["model"], lambda params, _: jax.tree.leaves(params)[0].fill(2))
    result = run("finetune", **flags, output=tmp_path / "out")
    assert result.status == 1 and "--model has other weights" in result.err


def test_a_run_stays_with_its_commit_on_the_hub(base, tmp_path, monkeypatch):
    commits = [shutil.copytree(base["model"], tmp_path / ("a" * 40))]

    def download(name, revision=None, **_):
        return str(tmp_path / revision if revision else commits[-1])

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    flags = base | {"model": "someone/tiny", "steps": 2, "output": tmp_path / "out"}
    with terminated_after(1):
        assert run("finetune", **flags).status == STOPPED
    commits.append(rewritten(base["model"], tmp_path / ("b" * 40), template="Newer."))
    result = run("finetune", **flags)
    assert result.status == 0, result.err
    assert "base_model: someone/tiny" in (tmp_path / "out/README.md").read_text()
    assert "Newer." not in llm.load_tokenizer(tmp_path / "out").chat_template


def test_a_start_that_saved_nothing_does_not_change_the_layout(base, tmp_path, monkeypatch):
    flags = base | {"steps": 3, "output": tmp_path}
    with terminated_after(1):
        assert run("finetune", **flags).status == STOPPED
    with monkeypatch.context() as patch:
        patch.setattr(training, "start", lambda *_: signal.raise_signal(signal.SIGINT))
        assert "state_dtype int8" in run("finetune", **flags, state_dtype="int8").out
    assert Output(tmp_path).layout.state_dtype == "float32"


@pytest.mark.parametrize("spills", [False, True])
def test_the_headline_layout_trains_as_the_plain_one_and_resumes(
    base, tmp_path, spills, monkeypatch
):
    """bfloat16, streamed, on the direct route, with packed state and accumulation."""
    flags = base | {"steps": 6, "learning_rate": 0.003, "accumulate": 2}
    assert run("finetune", **flags, output=tmp_path / "plain").status == 0
    flags |= {"dtype": "bfloat16", "transfer": "direct", "state_dtype": "int8"}
    flags |= {"attention": "blockwise", "state_dir": tmp_path / "state" if spills else None}
    # Whatever the budget leaves, RAM keeps nothing that can lie on the disk.
    monkeypatch.setattr(memory, "room", lambda blueprint, _: dict.fromkeys(blueprint.spillable, 0))
    written, write = [], BlockFile.write
    monkeypatch.setattr(BlockFile, "write", lambda *x: written.append(x[1].nbytes) or write(*x))
    monkeypatch.setattr(drives, "measure", lambda *_: None)
    result = run("finetune", "--stream-params", **flags, output=tmp_path / "whole")
    size = estimate.parameters(llm.describe(base["model"]))
    assert (sum(written) >= flags["steps"] * 6 * size) == spills
    assert "bfloat16 compute, state_dtype int8, transfer direct, streaming on" in result.out
    losses = [[x["loss"] for x in metrics(tmp_path / name)] for name in ("whole", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert losses[1][-1] < 0.95 * losses[1][0], "so standing still would not pass"

    with terminated_after(3):
        run("finetune", "--stream-params", **flags, output=tmp_path / "cut")
    assert "Resuming" in run("finetune", "--stream-params", **flags, output=tmp_path / "cut").out
    assert_same_bits(weights(tmp_path / "cut"), weights(tmp_path / "whole"))


@pytest.fixture
def released(tmp_path):
    """Runs a command in the folders that version 0.2.0 left."""
    shutil.unpack_archive(ROOT / "tests/fixtures/finetune-0.2.0.zip", tmp_path)
    noon = datetime.datetime.fromisoformat(json.loads((tmp_path / "date.json").read_text()) + "T12")
    for path in tmp_path.glob("*/finetune.json"):
        path.write_text(path.read_text().replace("FOLDER", str(tmp_path.resolve())))
        os.utime(path, (noon.timestamp(),) * 2)

    def finetune(name, *flags):
        files = {"model": tmp_path / "model", "data": tmp_path / f"{name.split('-')[0]}.jsonl"}
        return run("finetune", *finetune_runs.FLAGS, *flags, **files, output=tmp_path / name)

    return finetune


@pytest.mark.parametrize("name, flags", [("chats", []), ("pairs", ["--no-chat-template"])])
def test_a_released_run_resumes_where_its_tokens_are_unchanged(released, tmp_path, name, flags):
    before = contents(tmp_path / f"{name}-finished")
    assert "already" in released(f"{name}-finished", *flags).out
    assert contents(tmp_path / f"{name}-finished") == before

    result = released(name, *flags)
    assert result.status == 0 and "Resuming after step 2" in result.out, result.err
    assert_close(weights(tmp_path / name), weights(tmp_path / f"{name}-finished"), 1e-4)
    assert str(tmp_path) not in (tmp_path / name / "finetune.json").read_text()


def test_a_released_run_whose_tokens_changed_says_so_and_exports(released, tmp_path):
    result = released("pairs")
    assert result.status == 1 and "0.2.0" in result.err and "--no-chat-template" in result.err
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert run("export", output=tmp_path / "pairs", model=moved).status == 0
    text = (tmp_path / "pairs/README.md").read_text()
    assert "model of step 2" in text and "seed: 0" in text and tmp_path.name not in text
    assert_same_bits(weights(tmp_path / "pairs"), checkpoint_weights(tmp_path / "pairs", moved))
    stops = [llm.load_tokenizer(tmp_path / x).eos_ids for x in ("pairs", "chats-finished")]
    assert stops[0] == stops[1] and len(stops[0]) == 2


@pytest.mark.parametrize("name", finetune_caches.RUNS)
def test_a_released_run_goes_on_with_its_own_tokens_and_reference(name, tmp_path, monkeypatch):
    """Today's rules would read its data differently, and validate on less of it."""
    shutil.unpack_archive(ROOT / "tests/fixtures/finetune-0.2.0-caches.zip", tmp_path)
    versions, version = json.loads((tmp_path / "versions.json").read_text()), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or version(name))
    files = {"model": tmp_path / "model", "data": tmp_path / f"{name}.jsonl"}
    output, finished = tmp_path / name, tmp_path / f"{name}-finished"
    result = run("finetune", **files, config=output / "finetune.yaml", output=output)
    assert result.status == 0 and "Resuming after step 2" in result.out, result.err
    assert_close(weights(output), weights(finished), 1e-4)
    for ours, theirs in zip(metrics(output), metrics(finished), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
