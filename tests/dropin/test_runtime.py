"""Threads, instruction sets and the limits that the system sets."""

import os
import sys

import pytest

from jaxoffload import _host
from support import run_code

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

DIGEST = """
import hashlib, numpy as np
from jaxoffload import kernel
def digest():
    arrays = np.random.default_rng(0).random((4, 2**20 + 3), np.float32)
    kernel.adam_step(*arrays, step=2, learning_rate=0.1)
    return hashlib.sha256(arrays).hexdigest() + kernel.squared_norm(arrays).hex()
"""


def digest_here():
    exec(DIGEST, names := {})
    return names["digest"]()


def test_environment_sets_threads_and_instruction_set_but_not_the_bits():
    code = DIGEST + "print(kernel.num_threads(), kernel.isa(), digest())"
    result = run_code(code, JAXOFFLOAD_NUM_THREADS="1", JAXOFFLOAD_ISA="scalar")
    assert result.stdout.split() == ["1", "scalar", digest_here()]


@pytest.mark.parametrize(
    "name, value", [("JAXOFFLOAD_ISA", "mmx"), ("JAXOFFLOAD_NUM_THREADS", "0")]
)
def test_bad_setting_is_named(name, value):
    result = run_code("import jaxoffload", check=False, **{name: value})
    assert f"ValueError: {name}='{value}'" in result.stderr


@linux
def test_threads_follow_the_affinity_mask():
    from jaxoffload import kernel

    cores = os.sched_getaffinity(0)
    assert kernel.num_threads() == min(len(cores), _host.cpu_quota() or len(cores))
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert kernel.num_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)


@linux
def test_pool_persists_sleeps_and_survives_a_fork():
    code = """
import os, pathlib, time
def pool():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    stats = [(task / "stat").read_text().split() for task in tasks]
    return {stat[0]: stat[2] for stat in stats if stat[1] == "(jaxoffload)"}
want = digest()
while list(pool().values()) != ["S", "S"]:
    time.sleep(0.01)
threads = set(pool())
digest()
assert set(pool()) == threads
if (child := os.fork()) == 0:
    os._exit(digest() != want)
assert os.waitpid(child, 0)[1] == 0
print(kernel.num_threads(), want)
"""
    result = run_code(DIGEST + code, JAXOFFLOAD_NUM_THREADS="3", timeout=60)
    assert result.stdout.split() == ["3", digest_here()]


@pytest.fixture
def fake_system(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(_host, "ROOT", tmp_path)
    write({"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"})
    return write


@pytest.mark.parametrize("size, spare", [(5000, 3000), (1000, 0)])
def test_the_cache_of_zfs_counts_as_free_down_to_its_minimum(fake_system, size, spare):
    table = f"9 1 0x01 147 39984\nname type data\nc_min 4 2000\nsize 4 {size}\nl2_size 4 77\n"
    fake_system({"proc/spl/kstat/zfs/arcstats": table})
    assert _host.memory_limit()[0] == 8000 * 1024 + spare


def test_limits_of_cgroup_v2_ancestors(fake_system):
    fake_system(
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/memory.max": "5000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
        }
    )
    assert _host.cpu_quota() == 3
    assert _host.memory_limit()[0] == 4000


@pytest.mark.parametrize(
    "high, left, file", [("3000", 1800, "high"), ("max", 3800, "max"), ("1000", 0, "high")]
)
def test_the_lower_of_a_cgroups_two_memory_limits_counts(fake_system, high, left, file):
    fake_system(
        {
            "proc/self/cgroup": "0::/job\n",
            "sys/fs/cgroup/job/memory.max": "5000\n",
            "sys/fs/cgroup/job/memory.high": f"{high}\n",
            "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 700\nshmem 200\n",
        }
    )
    available, cause = _host.memory_limit()
    assert available == left and f"memory.{file}" in cause


def test_limits_of_a_cgroup_v1_container(fake_system):
    fake_system(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
            "sys/fs/cgroup/memory/memory.stat": (
                "cache 900\nrss 100\nshmem 500\ntotal_cache 900\ntotal_rss 300\ntotal_shmem 500\n"
            ),
        }
    )
    assert _host.cpu_quota() == 1
    assert _host.memory_limit()[0] == 7000 - 300 - 500


def test_no_cgroup_limits(fake_system):
    assert _host.cpu_quota() is None
    assert _host.memory_limit() == (8000 * 1024, "the host's available memory")
