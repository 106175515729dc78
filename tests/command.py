"""`python -m jaxoffload` in this process, and what it leaves behind."""

import contextlib
import io
import json
import os
import signal
from collections import namedtuple
from unittest import mock

import jax
import numpy as np

from jaxoffload import __main__, llm
from jaxoffload.finetune.running.output import Output

Result = namedtuple("Result", "status out err")


def run(command, *arguments, **flags):
    """A flag that is None is left out."""
    given = [f"--{name.replace('_', '-')}={x}" for name, x in flags.items() if x is not None]
    out, err = io.StringIO(), io.StringIO()
    # A run sets XLA's limits, which the next would take for the user's.
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ),
    ):
        try:
            status = __main__.main([command, *given, *arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


@contextlib.contextmanager
def terminated_after(step):
    add = Output.add

    def add_then_signal(self, record):
        add(self, record)
        if record["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    Output.add = add_then_signal
    try:
        yield
    finally:
        Output.add = add


def weights(folder):
    return jax.tree.map(np.asarray, llm.load(folder)[1])


def metrics(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in r.items() if key != "tokens_per_second"} for r in records]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
