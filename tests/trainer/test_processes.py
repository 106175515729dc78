"""The Trainer in two real processes, over `jax.distributed` on the loopback interface."""

import contextlib
import errno
import functools
import os
import pickle
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import jaxoffload
import problems
from jaxoffload._cluster import PeerError
from jaxoffload.engine.budget import Budget
from jaxoffload.state.block_file import BlockFile
from problems import batches, state_of, train
from support import assert_close, assert_same_bits, child_environment

DELAY = jaxoffload.Delay(1, lookahead=False)
OPTIONS = {"clip_norm": 0.5, "accumulate": 2, "delay": DELAY}
DATA = batches(14, poisoned=[6])  # Only the last device sees the poisoned row.
ADAMW = optax.adamw(optax.linear_schedule(0.02, 0.005, 10))
HEARTBEAT_SECONDS = 10


@contextlib.contextmanager
def two_processes(command):
    """`command(address, rank)` gives the interpreter's arguments."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = child_environment(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    # On jax 0.12, a CPU collective can hang if only one process has it from the cache.
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        children = []
        for rank in range(2):
            arguments = [sys.executable, "-P", *map(str, command(address, rank))]
            children.append(
                stack.enter_context(subprocess.Popen(arguments, env=environment, **output))
            )
            stack.callback(children[-1].kill)
        yield children


def finish(children):
    for child in children:
        output, _ = child.communicate(timeout=300)
        assert child.returncode == 0, output


def mesh_of(shape):
    return jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("data", "model"))


def on_all_devices(shape=(4, 1), **options):
    specs = dict.fromkeys(problems.SHAPES, jax.P()) | {"layers": jax.P(None, None, "model")}
    return problems.trainer(mesh=mesh_of(shape), param_specs=specs, **OPTIONS | options)


def train_every_way(folder):
    trainers = [
        on_all_devices((2, 2), stream_params=True),
        on_all_devices((2, 2), transfer="callback"),
        on_all_devices((2, 2), transfer="direct", stream_params=True),
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainers.append(on_all_devices(optimizer=ADAMW))
    states = [state_of(train(trainer, DATA)) for trainer in trainers]

    (resumed := trainers[0]).restore(folder / "from one")
    train(resumed, DATA[5:9]).save(folder / "from two")
    train(resumed, DATA[:2]).restore(folder / "from two")
    state = resumed._pipeline.state
    result = {
        "states": [*states, state_of(train(resumed, DATA[9:]))],
        "warnings": [str(warning.message) for warning in caught],
        "elements": sum(piece.size for leaf in state.master for piece in leaf.planes[0].pieces),
        "cores": {core for team in state._cores.teams for core in team.cores},
    }
    (folder / f"result-{jax.process_index()}").write_bytes(pickle.dumps(result))
    return resumed


def fail_on_one(folder):
    """Each fault strikes the second process alone, and both then go on from a checkpoint."""
    raised = []

    @contextlib.contextmanager
    def failing(owner, name, error):
        with pytest.MonkeyPatch.context() as patch:
            if jax.process_index():
                patch.setattr(owner, name, mock.Mock(side_effect=error))
            with pytest.raises(type(error) if jax.process_index() else PeerError) as caught:
                yield
        raised.append(str(error) in str(caught.value))

    broken = functools.partial(OSError, errno.EIO, "the disk is gone")
    with failing(BlockFile, "reserve", broken()):
        on_all_devices(state_dir=folder)
    for options in ({}, {"transfer": "direct", "stream_params": True, "delay": None}):
        trainer = train(on_all_devices(state_dir=folder, **options), DATA[:4])
        with failing(Budget, "admit", MemoryError("over the budget")):
            trainer.step(jax.tree.map(lambda x: x[:4], DATA[0]))
        trainer.save(folder / "saved")
        with failing(BlockFile, "write", broken()):
            train(trainer, DATA)
        trainer.restore(folder / "saved")
        train(trainer, DATA[4:])
        want = problems.optax_loop(ADAMW, DATA, **OPTIONS | {"delay": options.get("delay", DELAY)})
        assert_close(state_of(trainer), want)
    assert raised == [True] * 5
    return trainer


def run_and_kill(scenario, folder, victim):
    """Both train on after the scenario. When one is killed, the other must stop."""
    with two_processes(lambda *job: [__file__, scenario.__name__, folder, *job]) as children:
        lines = []
        for child in children:
            is_ready = (lines.append(line) or line == "training\n" for line in child.stdout)
            assert any(is_ready), "".join(lines)
        children[victim].kill()
        output, _ = children[1 - victim].communicate(timeout=3 * HEARTBEAT_SECONDS)
    assert children[1 - victim].returncode != 0
    assert "PeerError: lost contact" in output or "another task died" in output, output


@pytest.mark.slow
def test_two_processes_train_like_one_device_until_killed_and_swap_checkpoints_with_it(tmp_path):
    train(problems.trainer(**OPTIONS), DATA[:5]).save(tmp_path / "from one")
    run_and_kill(train_every_way, tmp_path, victim=1)
    first, second = (pickle.loads((tmp_path / f"result-{rank}").read_bytes()) for rank in range(2))
    want = problems.optax_loop(ADAMW, DATA, **OPTIONS)
    assert_close(first["states"], [want] * 5)
    assert_same_bits(first["states"], second["states"])
    assert any("only jaxoffload's own optimizers are partitioned" in w for w in first["warnings"])

    size = sum(leaf.size for leaf in problems.weights().values())
    assert size <= 2 * first["elements"] < size + 4 * len(problems.SHAPES)
    if len(os.sched_getaffinity(0)) > 1:
        assert first["cores"] and second["cores"] and not first["cores"] & second["cores"]

    assert len(list(tmp_path.glob("from two/*/params.rank-[01].safetensors"))) == 2
    (alone := problems.trainer(**OPTIONS)).restore(tmp_path / "from two")
    assert_close(state_of(train(alone, DATA[9:])), want)


@pytest.mark.slow
def test_a_fault_of_one_is_raised_on_both_and_a_killed_coordinator_stops_the_other(tmp_path):
    run_and_kill(fail_on_one, tmp_path, victim=0)


@pytest.mark.slow
def test_the_example_joins_a_job(tmp_path):
    """With a model of one block, since compiling takes most of the time."""
    code = """if True:
        import sys, gpt, train_gpt_flax
        gpt.PRESETS["tiny"] = gpt.Config(1, 32, 2, 64, 256, scan=False, remat=False)
        train_gpt_flax.run(sys.argv[1:])
    """
    flags = ["--mesh", "2x2", "--steps", 8, "--seq-len", 8, "--sample-tokens", 2]
    flags += ["--metrics", tmp_path / "metrics", "--export", tmp_path / "model"]
    script = ["-c", code, *flags, "--eval-batches", 1, "--num-processes", 2]
    with two_processes(lambda at, i: [*script, "--coordinator", at, "--process-id", i]) as children:
        finish(children)
    assert len((tmp_path / "metrics").read_text().splitlines()) == 9
    assert (tmp_path / "model/model.safetensors").exists()


if __name__ == "__main__":
    scenario, folder, address, rank = sys.argv[1:]
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=HEARTBEAT_SECONDS,
    )
    trainer = train(globals()[scenario](Path(folder)), DATA[:2])
    print("training", flush=True)
    while True:
        trainer.step(DATA[0])
