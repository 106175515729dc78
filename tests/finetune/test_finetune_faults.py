"""Signals, kills, damaged files and full disks cost a fine-tune as little as they can."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import weakref

import jax
import pytest

import chat_models
import jaxoffload
from chat_models import chat, jsonl
from checkpoints import flip
from command import metrics, run, terminated_after, weights
from jaxoffload.finetune.running import display, training
from jaxoffload.finetune.running.output import Output
from jaxoffload.llm.hub import exporting
from support import assert_same_bits, child_environment

STOPPED = 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "chats.jsonl").write_text(jsonl(chat(f"{i}?", "A number.") for i in range(40)))
    files = {"model": chat_models.write_model(folder / "model"), "data": folder / "chats.jsonl"}
    saving = {"save_minutes": 0, "keep_checkpoints": 2}
    return files | saving | {"steps": 4, "batch_size": 4, "seq_len": 64, "held_out": 0.2}


@pytest.fixture(scope="module")
def originals(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    assert run("finetune", **flags, output=folder / "finished").status == 0
    with terminated_after(3):
        assert run("finetune", **flags, output=folder / "stopped").status == STOPPED
    return folder


@pytest.fixture
def stopped(originals, tmp_path):
    """With the checkpoints of steps 2 and 3."""
    return shutil.copytree(originals / "stopped", tmp_path / "out")


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "out")


@pytest.fixture
def finish(flags, originals):
    """Runs the command again, to the result of a run that nothing disturbed."""

    def finish(output, **changes):
        result = run("finetune", **flags | changes, output=output)
        assert result.status == 0, result.err
        assert metrics(output) == metrics(originals / "finished")
        assert_same_bits(weights(output), weights(originals / "finished"))
        return result.out + result.err

    return finish


def checkpoints(output):
    return sorted(output.glob("checkpoints/checkpoint-*"))


def largest(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGE = {
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
    "cut manifest": lambda folder: cut(folder / "manifest.json"),
    "cut state": lambda folder: cut(largest(folder)),
    "changed bit": lambda folder: flip(largest(folder), largest(folder).stat().st_size - 9),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_run_goes_on_from_the_newest_whole_checkpoint(stopped, finish, how):
    DAMAGE[how](newest := checkpoints(stopped)[-1])
    said = finish(stopped)
    assert "Resuming after step 2" in said and newest.name in said


def test_a_damaged_older_checkpoint_blocks_nothing(stopped, finish):
    DAMAGE["empty manifest"](checkpoints(stopped)[0])
    assert "model of step 3" in run("export", output=stopped, step=3).out
    assert "Resuming after step 3" in finish(stopped)


def test_a_run_does_not_start_afresh_over_damaged_checkpoints(flags, stopped):
    for folder in checkpoints(stopped):
        DAMAGE["cut manifest"](folder)
    result = run("finetune", **flags, output=stopped)
    assert result.status == 1 and "every checkpoint" in result.err
    assert len(checkpoints(stopped)) == 2


@pytest.mark.parametrize(
    "pattern",
    [
        "finetune.json",
        "metrics.jsonl",
        "checkpoints/tokens-*",
        "checkpoints/description/tok*r.json",
    ],
)
def test_what_a_stopped_run_can_make_again_is_made_again(stopped, finish, pattern):
    cut(path := next(stopped.glob(pattern)))
    size = path.stat().st_size
    assert "Resuming after step 3" in finish(stopped) and path.stat().st_size > size


@pytest.mark.parametrize(
    "name", ["finetune.json", "metrics.jsonl", "model.safetensors", "jaxoffload.sha256"]
)
def test_a_cut_file_of_a_finished_run_is_made_again(finished, finish, monkeypatch, name):
    monkeypatch.setattr(training, "start", lambda *_: pytest.fail("it trained again"))
    whole = (finished / name).read_bytes()
    cut(finished / name)
    assert f"{finished / name} was" in finish(finished)
    assert (finished / name).read_bytes() == whole


def test_a_finished_run_that_lost_its_model_and_its_end_trains_that_again(finished, finish):
    cut(checkpoints(finished)[-1] / "params.rank-0.safetensors")
    (finished / "model.safetensors").unlink()
    assert "Resuming after step 3" in finish(finished)


def test_a_run_whose_identity_is_lost_says_so_and_exports(flags, stopped):
    cut(stopped / "finetune.json")
    (stopped / "checkpoints/finetune.json").unlink()
    result = run("finetune", **flags, output=stopped)
    assert result.status == 1 and "finetune.json" in result.err and "another" not in result.err
    assert "model of step 3" in run("export", output=stopped).out


def limit_disk(monkeypatch, folder, free):
    """The disk has so much free now, and gains or loses what `folder` does."""
    used = lambda: sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    size, usage = used() + free, shutil.disk_usage(folder.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size - used()))


@pytest.mark.parametrize("side", [0, 1], ids=["before it is named", "before one is deleted"])
def test_what_a_killed_save_left_does_not_block_the_resume(
    flags, finish, tmp_path, monkeypatch, side
):
    output, rename = tmp_path / "out", os.rename

    def rename_or_copy(*paths):
        is_third = len(checkpoints(tmp_path / "running")) == 3 and not output.exists()
        if is_third and str(paths[side]).endswith(".partial"):
            shutil.copytree(tmp_path / "running", output)
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_or_copy)
        run("finetune", **flags, output=tmp_path / "running")
    size = sum(path.stat().st_size for path in checkpoints(output)[1].iterdir())
    limit_disk(monkeypatch, output, size * 2 // 3)  # The export is a third of a checkpoint.
    assert "Resuming" in finish(output)


def test_a_run_may_save_only_at_its_end(flags, finish, tmp_path, monkeypatch, originals):
    size = sum(path.stat().st_size for path in checkpoints(originals / "finished")[0].iterdir())
    limit_disk(monkeypatch, tmp_path / "out", size * 3 // 2)
    assert "--save-minutes inf" in run("finetune", **flags, output=tmp_path / "out").err
    finish(tmp_path / "out", save_minutes="inf")
    assert len(checkpoints(tmp_path / "out")) == 1


def test_the_state_has_left_its_disk_when_the_export_begins(flags, tmp_path, monkeypatch):
    """The check of the disk counts on that."""
    start, export, trainers = training.start, exporting.export, []

    def watched(*arguments):
        trainers.append(weakref.ref(trainer := start(*arguments)))
        return trainer

    def checked(*arguments, **options):
        assert [reference() for reference in trainers] == [None]
        export(*arguments, **options)

    monkeypatch.setattr(training, "start", watched)
    monkeypatch.setattr(exporting, "export", checked)
    assert run("finetune", **flags, output=tmp_path).status == 0


def test_a_file_system_without_locks_or_allocation_serves(finish, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def fsync(file, flush=os.fsync):
        if os.path.isdir(f"/proc/self/fd/{file}"):  # noqa: PTH112
            raise OSError(errno.EINVAL, "Invalid argument")
        flush(file)

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    monkeypatch.setattr(os, "fsync", fsync)
    finish(tmp_path / "out")


def test_a_plot_that_fails_costs_a_warning(finish, tmp_path, monkeypatch):
    monkeypatch.setattr(display, "_draw", lambda *_: 1 / 0)
    assert "cannot draw loss.png" in finish(tmp_path / "out")


def test_a_signal_is_followed_by_the_save_and_no_compilation(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(jaxoffload.Trainer, "evaluate", lambda *_: pytest.fail("it evaluated"))
    with terminated_after(1):
        result = run("finetune", **flags | {"held_out": 0}, output=tmp_path)
    assert result.status == STOPPED and [x.step for x in Output(tmp_path).saved()] == [1]


@pytest.mark.parametrize("fault", ["signal", "error"])
def test_a_validation_that_is_cut_short_is_made_up_for(flags, finish, tmp_path, monkeypatch, fault):
    step = training.Loop._step

    def disturbed(loop):
        record = step(loop)
        if loop.step == 2 and fault == "signal":
            signal.raise_signal(signal.SIGTERM)
        elif loop.step == 2:
            loop._evaluate = lambda *_, **__: os.close(-1)
        return record

    with monkeypatch.context() as patch:
        patch.setattr(training.Loop, "_step", disturbed)
        assert run("finetune", **flags | {"save_minutes": 99}, output=tmp_path).status
    assert "val_loss" not in metrics(tmp_path)[-1]
    assert "Resuming after step 2" in finish(tmp_path)


# The command, which waits after its first step until its input is closed.
PAUSED = """
import sys
from jaxoffload.__main__ import main
from jaxoffload.finetune.running.output import Output
sys.modules["torch"] = None
add = Output.add
Output.add = lambda *x: (add(*x), print("paused", flush=True), sys.stdin.read(), print("more"))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["tee", "terminal"])
def test_a_signal_saves_though_it_also_ends_the_reader_of_the_output(flags, tmp_path, number):
    given = flags | {"output": tmp_path, "save_minutes": 99, "held_out": 0}
    arguments = [f"--{name.replace('_', '-')}={x}" for name, x in given.items()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["env", "--default-signal", sys.executable, "-P", "-c", PAUSED, "finetune"]
    with subprocess.Popen([*command, *arguments], env=child_environment(), **pipes) as child:
        assert any(b"paused" in line for line in child.stdout)
        child.stdout.close()
        child.send_signal(number)
        child.stdin.close()
        assert child.wait(120) == 128 + number
    assert [saved.step for saved in Output(tmp_path).saved()] == [1]


@pytest.mark.parametrize(
    "message, advice",
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate", "another program"),
        ("RESOURCE_EXHAUSTED: Out of host memory in xla_gpu_host_bfc", "--transfer direct"),
        (
            "INTERNAL: Failed to allocate 128B (128 bytes) of pinned host memory",
            "--transfer direct",
        ),
    ],
)
def test_a_limit_on_pinned_memory_is_told_from_a_full_card(
    message, advice, flags, tmp_path, monkeypatch
):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(training, "start", fail)
    result = run("finetune", **flags, transfer="pinned", attention="blockwise", output=tmp_path)
    assert result.status == 1 and advice in result.err
