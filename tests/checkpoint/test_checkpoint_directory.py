"""We delete only what we wrote, and a save that returned can be restored."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

import pytest

from checkpoints import alone, flip, names, restore, save
from jaxoffload import CheckpointError
from jaxoffload.checkpoint import directory, manifest
from support import run_code

PARAMS = "params.rank-0.safetensors"


def numbers(*values):
    return [f"checkpoint-{value:06d}" for value in values]


def test_what_others_wrote_is_left_alone_and_passed_over(tmp_path):
    theirs = [
        "checkpoint-500/model.safetensors",
        "checkpoint-000002/manifest.json",
        "checkpoint-000004",
        "checkpoint-000001.partial/manifest.json",
        "checkpoint-7.partial/model.safetensors",
        "manifest.json",
    ]
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"format_version": 1}')
    (tmp_path / "checkpoint-900").mkdir()
    with pytest.raises(FileNotFoundError, match="did not write checkpoint-900"):
        restore(tmp_path)

    before = names(tmp_path)
    for value in range(3):
        last = save(tmp_path, value, keep=1)
        assert restore(tmp_path) == value
    assert all((tmp_path / name).exists() for name in theirs)
    assert names(tmp_path) == sorted([*before, last.name])


def test_links_copies_and_a_users_files_outlive_pruning(tmp_path):
    run, archive = tmp_path / "run", tmp_path / "archive"
    first, second, third = (save(run, value, keep=9) for value in (1, 2, 3))
    first.symlink_to(first.rename(archive))
    (run / "checkpoint-000009.partial").symlink_to(archive)
    shutil.copytree(second, run / "checkpoint-2")
    (third / "eval").mkdir()
    (third / "eval/manifest.json").write_text("mine")

    for value in (4, 5):
        save(run, value, keep=1)
    assert (restore(first), restore(run / "checkpoint-2"), restore(run)) == (1, 2, 5)
    assert not second.exists()
    assert names(third) == ["eval"] and (third / "eval/manifest.json").read_text() == "mine"


DAMAGES = {
    "data": lambda folder: flip(folder / PARAMS, -1),
    "file": lambda folder: (folder / PARAMS).unlink(),
    "manifest": lambda folder: (folder / "manifest.json").write_text("{"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "only a manifest": lambda folder: [file.unlink() for file in folder.glob("*.safetensors")],
    "emptied": lambda folder: [file.unlink() for file in folder.iterdir()],
    "broken link": lambda folder: (shutil.rmtree(folder), folder.symlink_to("unmounted")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_one_is_neither_stepped_past_nor_counted_as_kept(damage, tmp_path):
    good, bad = save(tmp_path, 1), save(tmp_path, 2)
    DAMAGES[damage](bad)
    with pytest.raises(CheckpointError, match=bad.name):
        restore(tmp_path)
    save(tmp_path, 3)
    assert (restore(good), restore(tmp_path)) == (1, 3)
    save(tmp_path, 4)
    assert not good.exists() and not list(bad.glob("*"))


def test_a_newer_format_is_never_pruned(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 99)
        save(tmp_path)
    save(tmp_path, keep=1)
    assert names(tmp_path) == numbers(1, 2)


def test_what_cannot_be_deleted_is_reported_and_tried_again(tmp_path, monkeypatch, caplog):
    def busy(path, unlink=Path.unlink):
        if path.name == PARAMS:
            raise OSError(errno.EBUSY, "Device or resource busy")
        unlink(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", busy)
        for value in range(3):
            save(tmp_path, value, keep=1)
    assert restore(tmp_path) == 2 and f"{PARAMS}: Device or resource busy" in caplog.text
    save(tmp_path, keep=1)
    assert names(tmp_path) == numbers(4)


@pytest.mark.parametrize(
    "name",
    ["lr=[1e-3,2]", "*?{a}", "50% #1\\\n", os.fsdecode(b"caf\xe9"), "~draft", "checkpoint-500"],
)
def test_any_path_that_the_file_system_takes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in range(3):
        save(name, value)
    assert restore(name) == 2 and names(tmp_path / name) == numbers(2, 3)


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("gs://bucket/run"), "file:///run"])
def test_a_url_is_refused_before_anything_is_made(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for action in (save, restore):
        with pytest.raises(ValueError, match="local or mounted"):
            action(url)
    assert not names(tmp_path)


def test_a_checkpoints_own_path_is_refused(tmp_path):
    pruned, last = save(tmp_path), save(tmp_path, keep=1)
    (tmp_path / "best").symlink_to(last)
    for path in (pruned, last, tmp_path / "best"):
        with pytest.raises(ValueError, match=f"save to the directory of them all, {tmp_path}$"):
            save(path)
    assert names(tmp_path) == ["best", last.name] and len(names(last)) == 3


def test_a_second_save_at_the_same_time_is_refused(tmp_path, monkeypatch):
    write = manifest.write

    def meanwhile(*arguments):
        monkeypatch.undo()
        for _ in range(2):  # The first refusal must not have freed the lock.
            with pytest.raises(OSError, match="another run is saving"):
                save(tmp_path, 2)
        write(*arguments)

    monkeypatch.setattr(manifest, "write", meanwhile)
    save(tmp_path, 1)
    assert restore(tmp_path) == 1 and names(tmp_path) == numbers(1)


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert restore(save(tmp_path, 1)) == 1 and "without locks" in caplog.text


def test_ctrl_c_at_any_call_of_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    last, kept, tried = 0, [], set()
    save(tmp_path, last, keep=1)

    def interrupt(frame, event, _):
        # Python drops an exception that is raised while it collects a generator.
        is_generator = frame.f_code.co_flags & 0x20
        if event == "call" and "checkpoint/" in frame.f_code.co_filename and not is_generator:
            stack = tuple((f.f_code, f.f_lasti) for f, _ in traceback.walk_stack(frame.f_back))
            if (place := stack[:2]) not in tried:  # Not each turn of a loop.
                tried.add(place)
                raise KeyboardInterrupt

    for point in itertools.count(1):
        sys.setprofile(interrupt)
        try:
            save(tmp_path, -1, keep=1)
        except KeyboardInterrupt as error:
            kept.append(error)  # As a notebook does, with all that its frames hold.
        finally:
            sys.setprofile(None)
        assert restore(tmp_path) in (last, -1)
        path = save(tmp_path, last := point, keep=1)
        assert names(tmp_path) == [path.name]
        if len(tried) < point:
            break
    assert len(kept) == point - 1 > 50
    for thread in threading.enumerate():
        if thread.name.startswith("jaxoffload-checkpoint"):
            thread.join(5)
            assert not thread.is_alive()


def test_a_full_disk_and_a_kill_leave_the_previous_checkpoint(tmp_path):
    code = """
        import atexit, os, resource, signal, sys, traceback
        from checkpoints import *
        from jaxoffload.checkpoint import manifest
        save(sys.argv[1], 1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4100, limits[1]))
        try:
            save(sys.argv[1], 2, keep=1)
        except OSError as error:
            print(traceback.format_exc(), error.errno, *os.listdir(sys.argv[1]), flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        manifest.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        atexit.register(save, sys.argv[1], 3, keep=1)  # When executors take no more work.
    """
    result = run_code(code, tmp_path, check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert result.stdout.count("Traceback") == 1 and f"cannot save to {tmp_path}" in result.stdout
    assert result.stdout.endswith(f" {errno.EFBIG} checkpoint-000001\n")
    assert restore(tmp_path) == 1 and len(names(tmp_path)) == 3
    (resumed := directory.Lineage()).resume(directory.open_newest(tmp_path, alone()))
    save(tmp_path, keep=1, lineage=resumed)
    assert names(tmp_path) == numbers(2)
