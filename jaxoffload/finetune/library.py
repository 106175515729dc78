"""`finetune` from Python, and its batches for a loop of your own."""

import argparse
import contextlib
import datetime
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxoffload.finetune import commands, settings, synonyms
from jaxoffload.finetune.data import dataset, packing
from jaxoffload.finetune.data.dataset import Dataset
from jaxoffload.finetune.data.finding import Selection
from jaxoffload.finetune.data.text_files import Record
from jaxoffload.finetune.data.tokenizing import Encoder
from jaxoffload.finetune.running.output import Output
from jaxoffload.llm import InputError, Tokenizer

# `transformers` would spend seconds on importing PyTorch.
CHILD = (
    f"import sys; sys.modules['torch'] = None; import {__name__} as own; own._serve(sys.argv[1])"
)


def run(**flags: Any) -> dict[str, Any]:
    """Does what `python -m jaxoffload finetune` does, and returns the last record of its metrics.

        finetune.run(model="gpt2", data="notes.txt", output="tuned", learning_rate=1e-5)

    The run has a process of its own, so it sets XLA's limits for itself and gives all its memory
    back. An interrupt stops it with a checkpoint, and the same call resumes from there.

    Args:
        **flags: With underscores, and `continue_` for --continue. None leaves a flag out.

    Raises:
        TypeError: For an unknown flag.
        ValueError: For a bad value. It is an `llm.InputError` if a model or a file is at fault.
    """
    chosen = settings.resolve(_given(flags))
    with tempfile.TemporaryDirectory() as folder:
        (letter := Path(folder, "letter")).write_bytes(pickle.dumps(chosen))
        status, was_interrupted = _relay([sys.executable, "-c", CHILD, str(letter)])
        if isinstance(reply := pickle.loads(letter.read_bytes()), BaseException):
            raise reply
    if was_interrupted:
        raise KeyboardInterrupt
    if status:
        raise RuntimeError(f"finetune was stopped with status {status}. The same call resumes it")
    if chosen.preview or not chosen.output:
        return {}
    return next(reversed(Output(chosen.output).read_metrics(sys.maxsize)), {})


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """As the parser would return them."""
    known, given = settings.add_flags(argparse.ArgumentParser()), {}
    for name, value in flags.items():
        if (key := name.removesuffix("_")) not in known:
            raise TypeError(f"unknown flag {name!r}. {synonyms.explain(name, known)}")
        try:
            given[key] = None if value is None else _converted(value, known[key])
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{name}: {error}") from None
    return {key: value for key, value in given.items() if value not in (None, [])}


def _converted(value: Any, flag: argparse.Action) -> Any:
    def one(value: Any) -> Any:
        value = flag.type(str(value)) if callable(flag.type) else str(value)
        if flag.choices and value not in flag.choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(flag.choices)}")
        return value

    if flag.nargs == 0:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"must be True or False, not {value!r}")
        return value
    if isinstance(value, Mapping) and flag.dest == "columns":
        return [f"{key}={column or ''}" for key, column in value.items()]
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_list else [value]
    if flag.nargs is None and not is_list:
        return one(value)
    if flag.nargs not in ("+", "*", len(items)):
        raise argparse.ArgumentTypeError(
            f"takes {flag.nargs or 'a single'} value(s), not {value!r}"
        )
    return list(map(one, items))


def _relay(command: list[str]) -> tuple[int, bool]:
    """Prints what it does, where a notebook shows it. Returns its status, and any interrupt."""
    paths = os.pathsep.join(os.path.abspath(x) for x in sys.path)  # noqa: PTH100
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8"}
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    pipes["stderr"] = subprocess.STDOUT
    was_interrupted = False
    with subprocess.Popen(
        command, env=environment, encoding="utf-8", errors="replace", **pipes
    ) as child:
        assert child.stdout
        while True:
            try:
                for line in child.stdout:
                    with contextlib.suppress(OSError, ValueError):
                        print(line, end="", flush=True)
                return child.wait(), was_interrupted
            except KeyboardInterrupt:
                was_interrupted = True
                child.send_signal(signal.SIGINT)


def _serve(letter: str) -> None:
    """In the child: runs the settings in that file, and leaves any exception in their place."""
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        status = commands.finetune(pickle.loads(Path(letter).read_bytes()))
    except (Exception, KeyboardInterrupt) as error:
        if not isinstance(error, (*commands.EXPECTED, KeyboardInterrupt)):
            error = RuntimeError(traceback.format_exc())
        Path(letter).write_bytes(pickle.dumps(error))
        status = 1
    sys.exit(status)


def _stop_with_parent() -> None:
    """Else a run would keep the GPU and its folder after a notebook's kernel has gone."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def tokenize(
    records: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    *,
    seq_len: int = settings.LONGEST_DEFAULT,
    chat_template: bool = True,
) -> Dataset:
    """Examples as `finetune` teaches them. The result's `notes` say what was cut or left out.

    Args:
        records: In the forms of docs/data.md. Or what --data takes, such as a file.
        seq_len: The most tokens of one example.
        chat_template: Whether "prompt" and "completion" go through the tokenizer's template.

    Raises:
        InputError: With the place of a bad record.
    """
    encoder = Encoder(tokenizer, "the model", seq_len, datetime.date.today(), chat_template)
    if isinstance(records, str | os.PathLike):
        return dataset.load(Selection([Path(records).expanduser()]), encoder)
    numbered = (Record(Path("records"), f"index {i}", x) for i, x in enumerate(records))
    return dataset.of_records(numbered, encoder, "the records")


def batches(
    examples: Dataset, rows: int, seq_len: int, *, epochs: int = 1, seed: int = 0
) -> Iterator[dict[str, np.ndarray]]:
    """Packed for `model.loss`, each of shape [rows, seq_len]. An epoch has every example once."""
    longest = examples.lengths.max()
    if rows < 1 or seq_len < longest:
        raise InputError(f"a batch needs a row, of at least the longest example's {longest} tokens")
    trained, _ = packing.hold_out(examples, 0, seed)
    packed = packing.Rows(examples, trained, seq_len)
    order = packing.Epochs(len(packed), rows, seed)
    return (packed.batch(order.rows_of(step), rows) for step in range(epochs * order.steps))
