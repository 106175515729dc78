import asyncio
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxoffload
from jaxoffload import CheckpointError, Delay
from jaxoffload.checkpoint import local_orbax, manifest, parts, writer
from problems import batches, state_of, train, trainer, weights
from support import assert_close, assert_same_bits, run_code

FIXTURES = Path(__file__).parent / "fixtures"
EVERYTHING = {
    "delay": Delay(1),
    "accumulate": 2,
    "clip_norm": 1.0,
    "compute_dtype": "float16",
    "trainable": lambda params: {name: name != "odd" for name in params},
}


@pytest.mark.parametrize(
    "options",
    [
        EVERYTHING,
        {"delay": Delay(2, lookahead=False), "compute_dtype": "bfloat16", "stream_params": True},
        {"delay": Delay(0), "state_dtype": "bfloat16", "transfer": "callback"},
        {"accumulate": 3, "optimizer": optax.noisy_sgd(0.01, key=jax.random.key(0))},
    ],
)
def test_resuming_anywhere_is_the_uninterrupted_run(options, tmp_path):
    data = batches(9, poisoned=[4])
    describe = lambda r: (float(r.loss), r.grad_norm, r.skipped, r.loss_scale)
    whole, cut = trainer(**options), trainer(**options)
    want = [describe(whole.step(batch)) for batch in data]
    saved = []
    for batch in data:
        saved.append(cut.save(tmp_path, keep=len(data)))
        cut.step(batch)
    assert_same_bits(cut.params, whole.params)

    resumed = trainer(params=weights(5), **options)
    for step, path in enumerate(saved):
        resumed.restore(path)
        assert resumed.steps == step
        np.testing.assert_equal([describe(resumed.step(b)) for b in data[step:]], want[step:])
        assert_same_bits(resumed.params, whole.params)
        assert resumed.skipped_updates == whole.skipped_updates


def test_saving_adds_and_prunes_and_restore_takes_the_last_saved(tmp_path):
    (tmp_path / "notes.partial").mkdir()
    ours = trainer()
    first = ours.save(tmp_path)
    train(ours, batches(2)).save(tmp_path)
    ours.restore(first)
    train(ours, batches(1)).save(tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"checkpoint-000002", "checkpoint-000003", "notes.partial"}
    (other := trainer()).restore(tmp_path)
    assert other.steps == 1


def test_extra_state_travels_along(tmp_path):
    extra = {"epoch": 3, "mean": jnp.arange(3.0), "key": jax.random.key(5), "best": 0.1}
    trainer().save(tmp_path, extra=extra)
    like = {"epoch": 0, "mean": jnp.zeros(3), "key": jax.random.key(0), "best": 0.0}
    restored = trainer().restore(tmp_path, extra=like)
    assert restored.pop("key") == extra.pop("key") and type(restored["epoch"]) is int
    assert_same_bits(restored, extra)
    assert trainer().restore(tmp_path) is None
    with pytest.raises(TypeError, match=r"extra\['name'\]"):
        trainer().save(tmp_path, extra={"name": "text"})


def test_large_leaves_are_cut_into_bounded_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", (200, 200))
    sizes, write = [], parts.write
    record = lambda path, blocks: sizes.append(sum(b.nbytes for b in blocks)) or write(path, blocks)
    monkeypatch.setattr(parts, "write", record)
    ours, other = train(trainer(), batches(2)), trainer()
    other.restore(ours.save(tmp_path))
    assert max(sizes) <= 200
    assert_same_bits(state_of(other), state_of(ours))


def test_other_settings_open_the_same_state(tmp_path):
    ours = train(
        trainer(jaxoffload.cpu_adam(), delay=Delay(0), compute_dtype="float16"), batches(5)
    )
    other = trainer(optax.adam(1e-3), accumulate=2)
    other.restore(ours.save(tmp_path))
    assert_same_bits(state_of(other), state_of(ours))
    assert other.step(batches(1)[0]).loss_scale == 1


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_weight(folder):
    """Leaves a part that Orbax finds nothing wrong with."""
    part = folder / "part-0-00000"
    blocks = parts.read(part, len(manifest.read(folder).parts[part.name]))
    blocks[2].view(np.uint8)[0, 0] ^= 1
    shutil.rmtree(part)
    parts.write(part, blocks)


def edit_manifest(old, new):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(path.read_text().replace(old, new))

    return edit


@pytest.mark.parametrize(
    "damage, message",
    [
        (flip_a_weight, r"part-0-00000 is damaged: params\['head'\]"),
        (lambda f: os.truncate(largest_file(f / "part-0-00000"), 9), r"part-0-00000.*damaged"),
        (lambda f: shutil.rmtree(f / "part-0-00000"), r"part-0-00000.*missing"),
        (lambda f: (f / "manifest.json").unlink(), r"manifest.json.*missing"),
        (lambda f: os.truncate(f / "manifest.json", 99), r"manifest.json is damaged"),
        (edit_manifest('"steps": 0', '"steps": 9'), r"manifest.json is damaged"),
        (edit_manifest('"format_version": 1', '"format_version": 99'), "format version 99"),
    ],
)
def test_damage_is_refused_by_name_and_changes_nothing(damage, message, tmp_path):
    damage(Path(trainer(params=weights(3)).save(tmp_path)))
    ours, twin = (train(trainer(delay=Delay(0)), batches(2)) for _ in range(2))
    with pytest.raises(CheckpointError, match=message):
        ours.restore(tmp_path)
    assert_same_bits(*(state_of(train(t, batches(2))) for t in (ours, twin)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"params": weights() | {"odd": np.ones(6, "f4")}}, r"params\['odd'\] is float32\(5,\)"),
        ({"params": weights() | {"new": np.ones(1, "f4")}}, r"lacks params\['new'\]"),
        ({"params": weights() | {"gain": None}}, r"has params\['gain'\]"),
        ({"optimizer": optax.sgd(1.0)}, r"has opt_state\[0\].count"),
        ({"accumulate": 3}, "accumulate=2.*accumulate=3"),
    ],
)
def test_a_mismatch_is_refused_by_name(options, message, tmp_path):
    train(trainer(accumulate=2), batches(3)).save(tmp_path)
    ours = trainer(**{"accumulate": 2, **options})
    with pytest.raises(CheckpointError, match=message):
        ours.restore(tmp_path)
    assert ours.steps == 0
    assert_same_bits(ours.params["head"], weights()["head"])


def test_no_checkpoint(tmp_path):
    (tmp_path / "checkpoint-000001.partial").mkdir()
    for directory in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=directory.name):
            trainer().restore(directory)


SECOND_SAVE = """
import os, resource, signal, sys
from problems import *
from jaxoffload.checkpoint import folders
ours = train(trainer(), batches(1))
ours.save(sys.argv[1], keep=1)
train(ours, batches(1))
"""


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path):
    kill = """
folders.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
ours.save(sys.argv[1], keep=1)
"""
    assert run_code(SECOND_SAVE + kill, tmp_path, check=False).returncode == -signal.SIGKILL
    (ours := trainer()).restore(tmp_path)
    assert_same_bits(state_of(ours), state_of(train(trainer(), batches(1))))
    ours.save(tmp_path, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000002"]


def test_a_failed_save_leaves_no_write_under_way(tmp_path, monkeypatch):
    begun, ended = [], []

    async def write(self, value, info):
        begun.append(info.name)
        if len(begun) == 1:
            raise OSError("No space left on device")
        await asyncio.sleep(0.2)
        ended.append(info.name)

    monkeypatch.setattr(local_orbax._OwnArrays, "_write", write)
    with pytest.raises(OSError, match="No space left"):
        trainer().save(tmp_path)
    assert ended and sorted(ended) == sorted(begun[1:])
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    fill = """
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    ours.save(sys.argv[1], keep=1)
except OSError as error:
    print(error, train(ours, batches(1)).steps)
"""
    output = run_code(SECOND_SAVE + fill, tmp_path).stdout
    assert f"cannot save to {tmp_path}" in output and output.split()[-1] == "3"
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
    (ours := trainer()).restore(tmp_path)
    assert ours.steps == 1


def test_format_1_still_opens(tmp_path):
    """Never regenerate this fixture. It was saved after 7 of these 10 steps."""
    shutil.unpack_archive(FIXTURES / "format-1.zip", tmp_path)
    want = json.loads((tmp_path / "expected.json").read_text())
    as_lists = lambda tree: [np.asarray(x).tolist() for x in jax.tree.leaves(tree)]
    ours = trainer(params=weights(9), **EVERYTHING)
    assert ours.restore(tmp_path, extra={"epoch": 0}) == {"epoch": 4}
    assert ours.steps == 7 and as_lists(state_of(ours)) == want["state"]
    host = ours._host
    for name, arrays in (
        ("accumulated", host.accumulated),
        ("visible", host.visible.arrays),
        ("latest", host.latest.arrays),
    ):
        assert as_lists([array.pieces for array in arrays]) == want[name]
    assert_close(ours.step(batches(10)[7]).loss, np.float32(want["next_loss"]), 2**-10)
