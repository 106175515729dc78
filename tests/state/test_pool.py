"""The model of XLA's pinned pool."""

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpt
from jaxoffload.engine import pool

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(autouse=True, scope="module")
def default_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(pool.SETTING, raising=False)
        patch.delenv(pool.PREALLOCATE_SETTING, raising=False)
        yield


@pytest.mark.parametrize(
    "setting, preallocate, gib",
    [
        ("", "", 64),
        ("", "True", 16),
        ("", "0", 64),
        ("10", "1", 10),
        ("200", "", 200),
        ("1.5", "", 64),
    ],
)
def test_the_limit_follows_the_environment(setting, preallocate, gib, monkeypatch):
    monkeypatch.setenv(pool.SETTING, setting)
    monkeypatch.setenv(pool.PREALLOCATE_SETTING, preallocate)
    assert pool.limit() == gib * GIB


@pytest.mark.parametrize(
    "allocations, reserved",
    [
        ([], 0),
        ([0], 0),
        ([MIB, MIB], 2),
        ([MIB, MIB, 1], 2 + 4),
        ([5 * MIB, 1], 8 + 8),  # A block is not split for less than half of it,
        ([600 * MIB, 400 * MIB], 1024),  # unless that is 128 MiB or more.
        ([5 * MIB] * 3, 8 + 8 + 16),  # A region that had to grow is not doubled again.
        ([700 * MIB, 500 * MIB, 300 * MIB, 500 * MIB], 2048),  # Each takes the best fit.
    ],
)
def test_regions_double(allocations, reserved):
    assert pool.reserved_bytes(allocations) == reserved * MIB


def test_the_1b_preset_with_two_copies_of_weights_and_gradients():
    leaves = jax.tree.leaves(gpt.GPT(gpt.PRESETS["1b"]).shapes())
    allocations = 4 * [2 * leaf.size for leaf in leaves]
    assert sum(allocations) / GIB == pytest.approx(8.29, abs=0.005)
    assert pool.reserved_bytes(allocations) / GIB == pytest.approx(16.25, abs=0.005)
    assert pool.tightest_limit_gib(allocations) == 9


def test_preallocation_pins_the_limit_twice(monkeypatch):
    monkeypatch.setenv(pool.PREALLOCATE_SETTING, "true")
    assert pool.reserved_bytes([3 * GIB] * 3, 10 * GIB) == 20 * GIB
    with pytest.raises(MemoryError, match=r"12\.0 GiB .* 10\.0 GiB"):
        pool.reserved_bytes([3 * GIB] * 4, 10 * GIB)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 4096).map(lambda n: n * MIB - 1), min_size=1, max_size=20))
def test_the_tightest_limit_works_and_one_less_does_not(allocations):
    gib = pool.tightest_limit_gib(allocations)
    capped = pool.reserved_bytes(allocations, gib * GIB)
    assert sum(allocations) <= capped <= min(gib * GIB, pool.reserved_bytes(allocations))
    with pytest.raises(MemoryError):
        pool.reserved_bytes(allocations, (gib - 1) * GIB)
