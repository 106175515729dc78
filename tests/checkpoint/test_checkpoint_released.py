"""What earlier releases stored opens whole and resumes. Never write these fixtures again."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.flax
import tensorstore

import jaxoffload
import problems
from checkpoints import alone, flip, names, save
from fixtures import runs
from jaxoffload import CheckpointError, Delay
from jaxoffload.checkpoint import directory
from support import assert_close, assert_same_bits

FIXTURES = Path(runs.__file__).parent
FORMAT_1_RUNS = [run for run in runs.RUNS if run != "packed"]
FORMAT_2_RUNS = ["delayed", "lookahead", "bfloat16", "float16", "packed"]


def unpack(archive, folder):
    shutil.unpack_archive(FIXTURES / archive, folder)
    return folder


@pytest.mark.parametrize(
    "version, run", [*((1, run) for run in FORMAT_1_RUNS), *((2, run) for run in FORMAT_2_RUNS)]
)
@pytest.mark.filterwarnings("ignore:.*micro-batches reached no update")
def test_a_stored_run_resumes_bit_for_bit(version, run, tmp_path):
    want = dict(np.load(unpack(f"format-{version}-runs.zip", tmp_path) / f"{run}.npz"))
    for name, leaf in jaxoffload.read_params(tmp_path / run).items():
        np.testing.assert_array_equal(np.asarray(leaf), want[f"""start["['params']{name}"]"""])

    with runs.trainer(run, seed=1) as ours:
        like = {"epoch": 0, "best": 0.0, "mean": np.zeros(3, np.float32)}
        assert_same_bits(ours.restore(tmp_path / run, extra=like), runs.EXTRA)
        got = runs.finish(ours)
    assert got.keys() == want.keys()

    # Version 0.1.0 made another forecast, and ran a chain outside the kernel, which rounds
    # differently. What it stored is exact all the same: the state, and the weights in flight.
    stored = {"lookahead": ("start", "weights 7", "weights 8"), "chain": ("start", "weights 7")}
    exact = stored.get(run, "") if version == 1 else ""
    for name in want:
        if name.startswith("weights") and "frozen" in name:  # Those releases rounded it.
            np.testing.assert_array_equal(got[name], want["""start["['params']['frozen']"]"""])
        elif name.startswith(exact):
            np.testing.assert_array_equal(got[name], want[name], name)
        elif run == "chain" and name.startswith("end"):
            assert_close(got[name], want[name])


def test_format_1_opens_with_every_option_at_once(tmp_path):
    """It was saved after 7 of these 10 steps."""
    want = json.loads((unpack("format-1.zip", tmp_path) / "expected.json").read_text())
    ours = problems.trainer(
        params=problems.weights(9),
        delay=Delay(1),
        accumulate=2,
        clip_norm=1.0,
        compute_dtype="float16",
        trainable=lambda params: {name: name != "odd" for name in params},
    )
    assert ours.restore(tmp_path, extra={"epoch": 0}) == {"epoch": 4}
    state = [np.asarray(x).tolist() for x in jax.tree.leaves(problems.state_of(ours))]
    assert ours.steps == 7 and state == want["state"]

    # The open window and the weights in flight show in the next checkpoint.
    stored = safetensors.flax.load_file(Path(ours.save(tmp_path), "state.rank-0.safetensors"))
    for group in ("accumulated", "visible", "latest"):
        leaves = [stored[name].tolist() for name in sorted(stored) if name.startswith(group)]
        assert leaves == want[group]
    assert_close(ours.step(problems.batches(10)[7]).loss, np.float32(want["next_loss"]), 2**-10)


def test_format_1_is_pruned_but_for_a_users_file(tmp_path):
    old = unpack("format-1.zip", tmp_path) / "checkpoint-000001"
    shutil.copytree(old, tmp_path / "checkpoint-000002")
    (killed := shutil.copytree(old, tmp_path / "checkpoint-000003.partial")).joinpath(
        "manifest.json"
    ).unlink()
    (killed / "part-0-00000").rename(killed / "part-0-00000.orbax-checkpoint-tmp")
    (notes := old / "part-0-00000/d/notes.txt").touch()
    (lineage := directory.Lineage()).resume(directory.open_newest(tmp_path, alone()))
    save(tmp_path, keep=2, lineage=lineage)
    assert names(tmp_path) == [f"checkpoint-00000{n}" for n in (1, 2, 3)] + ["expected.json"]
    assert [path for path in old.rglob("*") if path.is_file()] == [notes]
    save(tmp_path, keep=2, lineage=lineage)
    assert not (tmp_path / "checkpoint-000002").exists()


def test_only_a_run_that_resumed_from_them_prunes_released_checkpoints(tmp_path):
    folder = unpack("format-2-runs.zip", tmp_path) / "bfloat16"
    for number in (3, 4):
        shutil.copytree(folder / "checkpoint-000001", folder / f"checkpoint-00000{number}")
    other_model = unpack("format-1.zip", tmp_path) / "checkpoint-000001"
    other_model.rename(folder / "checkpoint-000002")
    left = lambda: [int(name[-6:]) for name in names(folder)]
    runs.trainer("bfloat16").save(folder, keep=1)
    assert left() == [1, 2, 3, 4, 5]
    (resumed := runs.trainer("bfloat16")).restore(folder / "checkpoint-000003")
    resumed.save(folder, keep=1)
    assert left() == [2, 4, 5, 6]


@pytest.mark.parametrize("name", ["a/../b", "100% ?#*\\ é", os.fsdecode(b"caf\xe9"), "x.__lock"])
def test_format_1_opens_wherever_it_was_moved(name, tmp_path):
    (tmp_path / "a").mkdir()
    want = json.loads((unpack("format-1.zip", tmp_path / name) / "expected.json").read_text())
    assert jaxoffload.read_params(tmp_path / name)["['bias']"][1].tolist() == want["state"][0][1]


@pytest.mark.parametrize("damage", [lambda f: flip(f, 9), lambda f: os.truncate(f, 9), Path.unlink])
def test_damage_to_format_1_is_refused_by_name(damage, tmp_path):
    files = unpack("format-1.zip", tmp_path).glob("*/*/ocdbt.process_0/d/*")
    damage(max(files, key=lambda file: file.stat().st_size))
    with pytest.raises(CheckpointError, match=r"part-0-00000.*params\['\w+'\]"):
        list(map(np.asarray, jaxoffload.read_params(tmp_path).values()))


def test_a_changed_weight_that_tensorstore_accepts_is_refused(tmp_path):
    (database,) = unpack("format-1.zip", tmp_path).glob("*/*/ocdbt.process_0")
    store = {"driver": "ocdbt", "base": f"file://{database}/", "path": "0/"}
    tensorstore.open({"driver": "zarr", "kvstore": store}).result()[0, 0] = 7
    with pytest.raises(CheckpointError, match=r"params\['bias'\] fails its checksum"):
        np.asarray(jaxoffload.read_params(tmp_path)["['bias']"])
