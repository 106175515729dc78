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
    folders = os.pathsep.join(str(ROOT / name) for name in ("tests", "examples"))
    return {**os.environ, "PYTHONPATH": folders, **environment}


def _paired_leaves(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, g), w in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        g, w, where = np.asarray(g), np.asarray(w), jax.tree_util.keystr(path)
        assert (g.shape, g.dtype) == (w.shape, w.dtype), where
        yield g, w, where


def assert_close(got, want, tolerance=1e-5):
    for g, w, where in _paired_leaves(got, want):
        np.testing.assert_allclose(
            g.astype(complex), w.astype(complex), tolerance, tolerance, False, err_msg=where
        )


def assert_same_bits(got, want):
    for g, w, where in _paired_leaves(got, want):
        assert g.tobytes() == w.tobytes(), where
