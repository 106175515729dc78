"""--report-to: each update's metrics, sent to TensorBoard and to Weights & Biases."""

import contextlib
import importlib.util
import itertools
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jaxoffload._errors import InputError
from jaxoffload.finetune.running.output import METRICS, Output, Record

Log: TypeAlias = Callable[[int, Record], object]

EVENTS = "tensorboard"  # A folder in --output.
SAMPLES, TEXTS = "samples", ["prompt", "completion"]  # The one value that is a table.
FAILED, STOPPED = 1, 255  # As W&B takes them.
PATIENCE_SECONDS = 60  # For W&B's login, and for its uploads at the end.


def require_installed(names: Sequence[str]) -> None:
    """Each tracker, its package and its extra have one name."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):  # A folder of logs with that name has no origin.
            raise InputError(f'--report-to {name} needs: pip install "jaxoffload[{name}]"')


class Tracking:
    """The trackers of one start of a run. One that fails is dropped, with a warning.

    Attributes:
        status: How the run has ended, as an exit status.
    """

    def __init__(self) -> None:
        self.status = 0
        self.logs: dict[str, Log] = {}

    def report(self, record: Record) -> None:
        values = {key: x for key, x in record.items() if x is not None and key != "step"}
        initial = {x: values.pop(x) for x in list(values) if x.startswith("initial_")}
        for name, log in list(self.logs.items()):
            with self.guarded(name):
                if initial:
                    log(0, {key.removeprefix("initial_"): x for key, x in initial.items()})
                log(record["step"], values)

    def report_samples(self, samples: list[Record]) -> None:
        for name, log in list(self.logs.items()) if samples else ():
            with self.guarded(name):
                log(samples[0]["step"], {SAMPLES: [[x[key] for key in TEXTS] for x in samples]})

    @contextlib.contextmanager
    def guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.logs.pop(name, None)
            print(
                f"Warning: {name} has failed ({error}). The run goes on without it, and {METRICS} "
                "has all the metrics.",
                file=sys.stderr,
            )


@contextlib.contextmanager
def reporting(names: Sequence[str], output: Output) -> Iterator[Tracking]:
    """Goes on from `output.records`."""
    tracking = Tracking()

    def close(name: str, tracker: contextlib.AbstractContextManager[Log]) -> None:
        with tracking.guarded(name):
            tracker.__exit__(None, None, None)

    with contextlib.ExitStack() as stack:
        for name in dict.fromkeys(names):
            with tracking.guarded(name):
                tracker = _wandb(output, tracking) if name == "wandb" else _tensorboard(output)
                tracking.logs[name] = tracker.__enter__()
                stack.callback(close, name, tracker)
        try:
            yield tracking
        except BaseException as error:
            tracking.status = STOPPED if isinstance(error, KeyboardInterrupt) else FAILED
            raise


@contextlib.contextmanager
def _tensorboard(output: Output) -> Iterator[Log]:
    """TensorBoard's own EventFileWriter would put the host's name into the file's."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    (output.folder / EVENTS).mkdir(exist_ok=True)
    with (output.folder / EVENTS / f"events.out.tfevents.{time.time_ns()}").open("xb") as file:

        def write(**fields: Any) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        write(file_version="brain.Event:2")
        # Readers drop the points from this step on, which a killed run made past its checkpoint.
        first = output.records[-1]["step"] + 1 if output.records else 0
        write(step=first, session_log={"status": SessionLog.START})
        yield lambda step, values: write(
            step=step, summary={"value": list(itertools.starmap(_summary, values.items()))}
        )


def _summary(tag: str, value: Any) -> Record:
    if tag != SAMPLES:
        return {"tag": tag, "simple_value": value}
    # It would render Markdown and HTML, but not in a block of code.
    cells = [textwrap.indent(x, "    ", lambda _: True).encode() for row in value for x in row]
    shape = {"dim": [{"size": len(value)}, {"size": len(TEXTS)}]}
    tensor = {"dtype": "DT_STRING", "string_val": cells, "tensor_shape": shape}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


@contextlib.contextmanager
def _wandb(output: Output, tracking: Tracking) -> Iterator[Log]:
    """Sends the metrics and the recipe. By default, W&B adds the console, git and paths."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not (output.records and "wandb" in output.run):
        output.write_run(wandb=os.getenv("WANDB_RUN_ID") or os.urandom(8).hex())
    settings = wandb.Settings(
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        host="jaxoffload",
        login_timeout=PATIENCE_SECONDS,
        finish_timeout=PATIENCE_SECONDS,
    )
    run = wandb.init(
        project=os.getenv("WANDB_PROJECT", "jaxoffload"),
        id=output.run["wandb"],
        resume="allow",
        allow_val_change=True,  # As --continue does.
        config={flag[2:].replace("-", "_"): x for flag, x in output.run["recipe"].items()},
        settings=settings,
    )
    # W&B drops a step below its own count, as those are that a killed run makes again. So the
    # curves have our step for their axis.
    run.define_metric("*", step_metric="step")

    def log(step: int, values: Record) -> None:
        if SAMPLES in values:
            values = {SAMPLES: wandb.Table([*TEXTS], values[SAMPLES])}
        run.log(values | {"step": step}, max(step, run.step), commit=True)

    yield log
    run.finish(exit_code=tracking.status)
