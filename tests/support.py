import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np

import jaxoffload

ROOT = Path(__file__).parent.parent
PACKAGE = Path(jaxoffload.__file__).parent
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"


def run_python(*arguments, timeout=300, check=True, **environment):
    """Runs a fresh interpreter that can import the tests' and the examples' modules."""
    result = subprocess.run(
        [sys.executable, "-P", *map(str, arguments)],
        env=child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


def child_environment(**environment):
    folders = [
        ROOT / "tests",
        *ROOT.glob("tests/*/"),
        ROOT / "examples",
        ROOT,
        os.environ.get("PYTHONPATH"),
    ]
    path = os.pathsep.join(map(str, filter(None, folders)))
    return {**os.environ, "PYTHONPATH": path, **environment}


@contextlib.contextmanager
def quick_compiles():
    """For a test that compiles a whole model and hardly runs it. A GPU gets what users get."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def _paired_leaves(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, g), w in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        g, w, where = np.asarray(g), np.asarray(w), jax.tree_util.keystr(path)
        assert (g.shape, g.dtype) == (w.shape, w.dtype), where
        yield g, w, where


def assert_close(got, want, tolerance=1e-5):
    """Each element may be off by `tolerance` of itself plus that of its leaf's largest (up to 1).

    A fixed absolute tolerance would pass anything for a small leaf, such as a second moment.
    """
    for g, w, where in _paired_leaves(got, want):
        g, w = g.astype(complex), w.astype(complex)
        scale = min(np.abs(w).max(initial=0, where=np.isfinite(w)), 1)
        np.testing.assert_allclose(g, w, tolerance, tolerance * scale, False, err_msg=where)


def assert_same_bits(got, want):
    for g, w, where in _paired_leaves(got, want):
        assert g.tobytes() == w.tobytes(), where
