"""Saving and resuming a Trainer."""

import os
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxoffload
from checkpoints import flip
from jaxoffload import CheckpointError, Delay
from jaxoffload.checkpoint import files, format2, reader
from problems import batches, state_of, train, trainer, weights
from support import assert_same_bits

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
        {
            "accumulate": 3,
            "optimizer": optax.noisy_sgd(0.01, key=jax.random.key(0)),
            "trainable": {name: name == "head" for name in weights()},
        },
    ],
)
def test_resuming_anywhere_is_the_uninterrupted_run(options, tmp_path):
    data = batches(9, poisoned=[4])
    describe = lambda r: (float(r.loss), r.grad_norm, r.skipped, r.loss_scale)
    whole, saved, want = trainer(**options), [], []
    for batch in data:
        saved.append(whole.save(tmp_path, keep=len(data)))
        want.append(describe(whole.step(batch)))

    # From the first checkpoint on, this one runs without saving. So saving changes nothing either.
    resumed = trainer(params=weights(5), **options)
    for step, path in reversed(list(enumerate(saved))):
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


def test_a_run_prunes_its_own_past_and_no_other(tmp_path):
    def save(run):
        return int(run.save(tmp_path, keep=1)[-6:])

    def left():
        return sorted(int(path.name[-6:]) for path in tmp_path.iterdir())

    first, second, resumed, sibling = (trainer() for _ in range(4))
    assert [save(run) for run in (first, second, first, second)][2:] == left() == [3, 4]
    for run in (resumed, sibling):
        run.restore(tmp_path / "checkpoint-000003")
    assert [save(first), save(resumed), save(sibling)] == [5, 6, 7] and left() == [4, 5, 6, 7]
    assert save(resumed) == 8 and left() == [4, 5, 7, 8]
    (again := trainer()).restore(tmp_path)
    assert save(again) == 9 and left() == [4, 5, 7, 9]
    (tmp_path / "checkpoint-000004/manifest.json").write_text("{")  # Whose was it?
    assert save(again) == 10 and left() == [4, 5, 7, 10]


def test_other_settings_open_the_same_state(tmp_path):
    ours = train(
        trainer(jaxoffload.cpu_adam(), delay=Delay(0), compute_dtype="float16"), batches(5)
    )
    other = trainer(optax.adam(1e-3), accumulate=2)
    other.restore(ours.save(tmp_path))
    assert_same_bits(state_of(other), state_of(ours))
    assert other.step(batches(1)[0]).loss_scale == 1


PARAMS, STATE = "params.rank-0.safetensors", "state.rank-0.safetensors"


@pytest.fixture(scope="module")
def midway(tmp_path_factory):
    """A checkpoint from the middle of a window, after one update."""
    saver = train(trainer(params=weights(3), accumulate=2), batches(3))
    return Path(saver.save(tmp_path_factory.mktemp("run")))


@pytest.fixture(scope="module")
def twins():
    return [trainer(delay=Delay(0), accumulate=2) for _ in range(2)]


def edit_manifest(old, new):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(path.read_text().replace(old, new))

    return edit


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda f: flip(f / PARAMS, -1), PARAMS + r" is damaged: params\['odd'\]"),
        (lambda f: flip(f / STATE, -1), STATE + r" is damaged: accumulated"),
        (lambda f: flip(f / STATE, 20), STATE + ".*header"),
        (lambda f: os.truncate(f / PARAMS, 9), PARAMS + " is damaged.*9 bytes"),
        (lambda f: (f / STATE).unlink(), STATE + ".*missing"),
        (lambda f: (f / "manifest.json").unlink(), r"manifest.json.*missing"),
        (lambda f: os.truncate(f / "manifest.json", 99), r"manifest.json is damaged"),
        (edit_manifest('"steps": 3', '"steps": 9'), r"manifest.json is damaged"),
        (edit_manifest('"format_version": 2', '"format_version": 99'), "format version 99"),
    ],
)
def test_damage_is_refused_by_name_and_changes_nothing(damage, message, midway, twins, tmp_path):
    damage(shutil.copytree(midway, tmp_path / midway.name))
    ours, twin = (train(t, batches(2)) for t in twins)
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
def test_a_mismatch_is_refused_by_name(options, message, midway):
    ours = trainer(**{"accumulate": 2, **options})
    with pytest.raises(CheckpointError, match=message):
        ours.restore(midway)
    assert ours.steps == 0
    assert_same_bits(ours.params["head"], weights()["head"])


def used_state(optimizer):
    """A state as updates leave it, with no need to compile one."""
    return jax.tree.map(lambda x: np.asarray(np.asarray(x) + 2), optimizer.init(weights()))


ADAM, ADAGRAD = jaxoffload.cpu_adam(), jaxoffload.cpu_adagrad(0.1)  # Adagrad's start above zero.
INJECTED = optax.inject_hyperparams(jaxoffload.cpu_adam)(learning_rate=0.1)


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}, {"state_dir": "."}])
def test_a_new_trainer_reads_its_moments_once(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 100)  # Blocks end in the middle of rows.
    saver = trainer(ADAM, params=weights(3), opt_state=used_state(ADAM), **options)
    path, ours, counts = saver.save("run"), trainer(ADAM, **options), []
    read = files.File.read_into

    def counting(file, buffer, offset):
        counts.append(len(buffer) if offset else 0)  # The header aside.
        read(file, buffer, offset)

    monkeypatch.setattr(files.File, "read_into", counting)

    def restore():
        counts.clear()
        ours.restore(path)
        assert_same_bits(state_of(ours), state_of(saver))
        return sum(counts)

    new, used = restore(), restore()
    moments = sum(x.size for x in weights().values()) * (2 if "state_dtype" in options else 8)
    assert used - new == moments


@pytest.mark.parametrize("file", [PARAMS, STATE])
@pytest.mark.parametrize(
    "optimizer, options, prepare",
    [
        (ADAGRAD, {}, None),
        (ADAM, {"state_dtype": "int8"}, None),
        (ADAM, {"state_dtype": "bfloat16", "state_dir": "."}, None),
        (ADAM, {"opt_state": used_state(ADAM)}, None),
        (ADAM, {}, lambda ours, path: ours.restore(path)),
        (INJECTED, {}, lambda ours, _: ours.set_hyperparams(learning_rate=0.5)),
        (optax.inject_hyperparams(optax.adam)(0.1), {}, lambda t, _: t.set_hyperparams(b1=0.5)),
    ],
)
def test_damage_leaves_a_trainer_that_has_not_stepped_as_it_was(
    file, optimizer, options, prepare, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    saved = options | {"params": weights(3), "opt_state": used_state(optimizer)}
    path, ours = trainer(optimizer, **saved).save("run"), trainer(optimizer, **options)
    if prepare:
        prepare(ours, path)
    before = state_of(ours)
    flip(Path(path, file), -1)
    with pytest.raises(CheckpointError, match=file):
        ours.restore(path)
    assert_same_bits(state_of(ours), before)


def test_ctrl_c_changes_nothing_while_checking_and_needs_a_restore_later(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    path = trainer(ADAM, opt_state=used_state(ADAM)).save(tmp_path)
    before = state_of(ours := trainer(ADAM))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(format2.Format2, "verify", interrupt)
        ours.restore(path)
    assert_same_bits(state_of(ours), before)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(np, "copyto", interrupt)
        ours.set_params(weights(1))
    flip(Path(path, STATE), -1)
    with pytest.raises(CheckpointError):
        ours.restore(path)
    with pytest.raises(RuntimeError, match="cut short"):  # A failed restore has not mended it.
        state_of(ours)


def test_no_checkpoint(tmp_path):
    (tmp_path / "checkpoint-000001.partial").mkdir()
    for directory in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=directory.name):
            trainer().restore(directory)
